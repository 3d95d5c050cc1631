import pytest

import circlefuse
from circlefuse import UsageError


def test_a_star_import_and_dir_give_the_public_names_alone():
    imported = {}
    exec("from circlefuse import *", imported)
    assert set(imported) - {"__builtins__"} == set(dir(circlefuse)) - {"__version__"}
    assert {"optimize", "Result", "CirclefuseError", "UsageError"} <= set(imported)
    assert not {"find_spec", "errors", "api"} & set(imported)


def test_one_path_is_one_model(testdata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circlefuse.save(testdata / "convnet.tflite", "model")
    (outcome,) = circlefuse.optimize_many("model", "out", verify=False, only="fold_affine_forward")
    assert {rewrite["rule"] for rewrite in outcome.report["rewrites"]} == {"fold_affine_forward"}


def test_names_may_come_from_an_iterator(testdata):
    result = circlefuse.optimize(testdata / "convnet.tflite", only=iter(["fold_affine_forward"]), verify=False)
    assert result.report()["rewrites"]
    assert len(repr(result)) < 200


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rules": "missing.py"}, "the rules in missing.py"),
        ({"target": None}, "a target is"),
        ({"runtimes": "gpu"}, "a runtime is"),
        ({"verify": False, "verify_each": True}, "not both"),
        ({"max_memory": "3K", "tune": True}, "number of bytes"),
        ({"format": "onnx"}, "format"),
        ({"without_ops": "GELLU"}, "did you mean GELU"),
        ({"runtime_version": "new"}, "a runtime version is"),
        ({"inputs": "x.npz", "labels": "missing.txt"}, "cannot read the labels"),
    ],
)
def test_a_wrong_option_is_one_typed_error_for_one_model_or_many(testdata, tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        circlefuse.optimize(testdata / "convnet.tflite", **options)
    with pytest.raises(UsageError, match=cause):
        circlefuse.optimize_many([testdata], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "is_noted"), [("convnet_int8", True), ("convnet", False)])
def test_requantizing_without_verification_is_noted(testdata, name, is_noted):
    result = circlefuse.optimize(testdata / f"{name}.tflite", requantize=True, verify=False)
    assert any("saturation" in note for note in result.notes) == is_noted


def test_counts_have_a_floor(testdata, tmp_path):
    with pytest.raises(UsageError, match="0 or more"):
        circlefuse.optimize(testdata / "convnet.tflite", max_rewrites=-1)
    with pytest.raises(UsageError, match="1 or more"):
        circlefuse.optimize_many([testdata], tmp_path, jobs=0)
