import json

import numpy as np
import pytest

from circlefuse import Accelerator, Delegate, UsageError, diff, load, optimize
from circlefuse.ir import Opaque
from circlefuse.ops import Add, Mul, Sqrt, Tanh
from circlefuse.testing import model_of, tensor
from tests.runtimes.test_accelerators import needs_gpu


def first_parted(differences):
    values = differences["values"]
    assert values["status"] == "part", values
    return values["layers"][values["first_parted"]]["b"]


@pytest.mark.needs("cc")
class TestDelegate:
    @pytest.mark.parametrize("kind", ["MUL", "ADD"])
    def test_the_first_faulty_op_is_named(self, batch_norms, library, kind):
        faulty = next(op for op in load(batch_norms).ops() if op.kind == kind)
        assert first_parted(diff(batch_norms, on=Delegate(library, {"fault": kind})))["name"] == faulty.name

    def test_half_precision_agrees_unless_the_tolerance_is_tight(self, batch_norms, library):
        delegate = Delegate(library, {"bits": "10"})
        assert diff(batch_norms, on=delegate)["values"]["status"] == "agree"
        assert first_parted(diff(batch_norms, on=delegate, tolerance=1e-5))["op"] == "MUL"

    def test_of_two_models_it_runs_the_second(self, batch_norms, library):
        result = optimize(batch_norms, only=["mul_add_to_depthwise"], verify=False).model
        delegate = Delegate(library, {"fault": "DEPTHWISE_CONV_2D"})
        assert first_parted(diff(batch_norms, result, on=delegate))["op"] == "DEPTHWISE_CONV_2D"

    def test_taking_no_op_is_an_error_and_a_crash_proves_nothing(self, batch_norms, library):
        with pytest.raises(UsageError, match="took no op"):
            diff(batch_norms, on=Delegate(library, {"ops": "none"}))
        reason = diff(batch_norms, on=Delegate(library, {"crash": "MUL"}))["values"]["reason"]
        assert reason.startswith("B does not run on libtest.so: it crashed")

    def test_the_command(self, batch_norms, library, cli):
        arguments = "diff", batch_norms, "--layers", "--delegate", library, "--delegate-option", "fault=ADD"
        assert "first diverge at ADD" in cli(*arguments).stdout
        assert json.loads(cli(*arguments, "--json").stdout)["runtime"] == "libtest.so"
        assert "only one of" in cli(*arguments, "--target", "tflm", status=2).stderr


@pytest.mark.needs("tflite_micro")
@pytest.mark.parametrize("name", ["convnet.tflite", "convnet_int8.tflite"])
def test_tflite_micro_agrees_at_every_layer(testdata, name):
    differences = diff(testdata / name, on="tflm")
    assert (differences["runtime"], differences["values"]["status"]) == ("TFLite Micro", "agree")
    assert len(differences["values"]["layers"]) == differences["a"]["compute_ops"]


def test_the_side_that_does_not_run_is_named():
    x = tensor(1, 4)
    sound, custom = model_of(Tanh(x)), model_of(Opaque((x,), "CUSTOM:Unknown", True).typed(x.type))
    assert diff(custom, sound)["values"]["reason"].startswith("A does not run")
    assert diff(sound, custom)["values"]["reason"].startswith("B does not run")


@needs_gpu
def test_the_gpu_parts_where_half_precision_overflows():
    x = tensor(1, 4, 8)
    model, large = model_of([Tanh(x), Sqrt(Mul(x, x))]), np.full((1, 4, 8), 300, np.float32)
    assert first_parted(diff(model, on=Accelerator("gpu"), inputs=large))["op"] == "MUL"
    assert diff(model, on=Accelerator("gpu", {"precision": "float32"}), inputs=large)["values"]["status"] == "agree"


@needs_gpu
def test_underflow_counts_only_where_it_shows():
    x = tensor(1, 4, 8)
    small = np.full((1, 4, 8), 1e-4, np.float32)
    assert diff(model_of(Add(Tanh(Mul(x, x)), x)), on=Accelerator("gpu"), inputs=small)["values"]["status"] == "agree"
    assert first_parted(diff(model_of(Sqrt(Mul(x, x))), on=Accelerator("gpu"), inputs=small))["op"] == "SQRT"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "give a second model"),
        ({"on": "portable"}, "no runtime"),
        ({"on": Delegate("a.so"), "values": False}, "a.so"),
        ({"on": Delegate("missing.so")}, "missing.so, since it cannot be loaded"),
    ],
)
def test_requests_that_would_compare_nothing(batch_norms, options, words):
    with pytest.raises(UsageError, match=words):
        diff(batch_norms, **options)
