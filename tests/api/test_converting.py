"""Keras files and SavedModels through `optimize`, with the real TensorFlow."""

import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import circlefuse
from circlefuse import UsageError, VerificationError
from circlefuse.api import converting
from circlefuse.driver.finishing import held_against_framework
from circlefuse.importers import framework
from circlefuse.ir import FLOAT16, FLOAT32, INT8, Const
from circlefuse.ir.sealed import assign
from circlefuse.runtimes.worker import RunError, Worker

HERE = Path(__file__).parent
CONVNET = HERE.parent.parent / "testdata" / "convnet.tflite"
with_tensorflow = pytest.mark.needs("tensorflow")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Made in a process of its own, so that the tests show that this one never imports TensorFlow."""
    folder = tmp_path_factory.mktemp("framework")
    done = subprocess.run([sys.executable, HERE / "framework_models.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def keras_file(tmp_path):
    """Enough of one to be told from other files."""
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("metadata.json", "{}")
    return tmp_path / "model.keras"


def against_framework(result):
    return {check.subject: check for check in result.verification.model if " against " in check.subject}


def stored_types(model):
    return {t.storage.type.dtype for op in model.ops() for t in op.inputs if isinstance(t, Const)}


@with_tensorflow
def test_the_command_converts_fuses_and_checks_quietly(cli, models, tmp_path):
    done = cli("optimize", models / "convnet.keras", "-o", "out.tflite")
    assert "Verified: the result against Keras on builtin kernels" in done.stdout
    assert done.stderr == ""
    model = circlefuse.load(tmp_path / "out.tflite")
    assert not {"MUL", "ADD"} & {op.kind for op in model.ops()}
    assert [port.name for port in model.signatures[0].inputs] == ["image"]


@with_tensorflow
@pytest.mark.parametrize("precision", ["dynamic", "int8"])
def test_what_quantization_loses_is_measured(models, precision):
    images = np.random.default_rng(1).standard_normal((16, 12, 12, 3))
    result = circlefuse.optimize(models / "convnet.keras", precision=precision, inputs={"image": images})
    checks = against_framework(result)
    assert {check.status for check in result.verification.model} == {"passed"}
    assert checks["the float32 conversion against Keras"].error < 1e-5 < checks["the result against Keras"].error < 0.1
    assert INT8 in stored_types(result.model)
    assert any(op.type.quant for op in result.model.compute_ops()) == (precision == "int8")
    assert result.model.graphs[0].inputs[0].type.dtype is FLOAT32
    assert "tensorflow" not in sys.modules


@with_tensorflow
def test_a_model_that_quantization_ruins_is_not_written(cli, models, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(1).standard_normal((16, 4)))
    arguments = models / "offset.keras", "--precision", "int8", "--inputs", "x.npy", "-o", "out.tflite"
    assert "quantization (int8) changes the outputs by" in cli("optimize", *arguments, status=1).stderr
    assert not (tmp_path / "out.tflite").exists()


@with_tensorflow
def test_several_inputs_go_by_name_and_a_wrong_result_is_caught(models, tmp_path):
    renamed = tmp_path / "model.bin"
    renamed.write_bytes((models / "two_inputs.keras").read_bytes())
    converted = converting.convert(renamed, None, None, verify=True)
    (signature,) = converted.model.signatures
    assert {port.name for port in signature.inputs} == {"zeta", "alpha_1"}
    assert {port.name for port in signature.outputs} == {"difference", "label"}
    result = circlefuse.optimize(converted.model)
    assert against_framework(held_against_framework(result, converted))["the result against Keras"].status == "passed"

    first, second = signature.inputs
    swapped = converted.model._copy()
    assign(
        swapped,
        signatures=[signature._replace(inputs=(first._replace(name=second.name), second._replace(name=first.name)))],
    )
    with pytest.raises(VerificationError, match="the result against Keras: outputs differ"):
        held_against_framework(replace(result, model=swapped), converted)


@with_tensorflow
def test_a_recurrent_model_gets_a_fixed_batch_and_float16_weights(models):
    result = circlefuse.optimize(models / "lstm.keras", precision="float16")
    assert FLOAT16 in stored_types(result.model)
    assert against_framework(result)["the result against Keras"].status == "passed"
    assert result.model.graphs[0].inputs[0].type.shape == (1, 5, 4)
    assert any("batch size was set to 1" in note for note in result.notes)


@with_tensorflow
def test_a_saved_model_keeps_its_signatures_and_its_state(models):
    result = circlefuse.optimize(models / "counter")
    assert {signature.key for signature in result.model.signatures} == {"add", "scaled"}
    assert against_framework(result)["the result against TensorFlow"].status == "passed"


@with_tensorflow
def test_code_in_a_keras_file_is_not_run_and_missing_ops_are_named(models):
    with Worker(300) as worker:  # one for both, since TensorFlow is slow to start
        with pytest.raises(RunError, match="needs Python code"):
            worker.call(framework.export_keras, str(models / "lambda.keras"), str(models / "exported"))
        assert not (models / "ran").exists()
        with pytest.raises(RunError, match=r"^TFLite has no builtin op for MatrixDeterminant$"):
            worker.call(framework.convert, str(models / "determinant"), "float32")


def test_without_tensorflow_the_install_command_is_given(keras_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UsageError, match=r"tensorflow extra is not installed; run: pip install 'tensorflow>="):
        circlefuse.optimize(keras_file)


def test_wrong_arguments_are_refused_before_any_work(keras_file):
    with pytest.raises(UsageError, match="--inputs"):
        circlefuse.optimize(keras_file, precision="int8")
    with pytest.raises(UsageError, match="no precision 'int4'"):
        circlefuse.optimize(keras_file, precision="int4")
    with pytest.raises(UsageError, match="already converted"):
        circlefuse.optimize(CONVNET, precision="float16")


def test_framework_models_are_told_by_content(keras_file, tmp_path):
    with_tail = tmp_path / "tail.keras"
    with_tail.write_bytes(CONVNET.read_bytes() + keras_file.read_bytes())
    truncated = tmp_path / "truncated.keras"
    truncated.write_bytes(keras_file.read_bytes()[:40])
    assert converting.is_framework_model(keras_file)
    assert not any(map(converting.is_framework_model, (with_tail, truncated, tmp_path, tmp_path / "missing.keras")))
    (tmp_path / "saved_model.pb").touch()
    assert converting.is_framework_model(tmp_path)
