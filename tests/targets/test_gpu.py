"""The gpu target: what it mends, and how it validates."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from circlefuse import load, ops, optimize
from circlefuse.errors import UsageError, VerificationError
from circlefuse.ir import FLOAT32, INT8, INT32, Const, Opaque, Quantization, Tensor, TensorType
from circlefuse.ir.build import build_graph
from circlefuse.limits import exceeded
from circlefuse.ops import Add, BatchMatMul, FullyConnected, Mul, SelectV2, Tanh, reshape, vector
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rules.expansions.operands import cast
from circlefuse.rules.simplify.identities import remove_neutral_operand
from circlefuse.runtimes.accelerators import GPU_IF_PRESENT
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.placement import Placement
from circlefuse.runtimes.runnable import stage
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.targets.gpu import GPU
from circlefuse.testing import applies, declines, model_of, randn, tensor
from circlefuse.testing.worker import shared_worker
from circlefuse.verify import probes
from tests.targets.test_portability import needs_gpu


def mask(*shape, above=0.0):
    return ops.Greater(tensor(*shape), Const(above))


def ids(*shape):
    return tensor(*shape, dtype=INT32)


def half(*shape):
    return Const.from_raw(randn(*shape).raw.astype(np.float16)).decoded()


def int8(*shape):
    return Const.quantized(randn(*shape).values, Quantization.of(0.03), INT8)


def lookup(table):
    return Tanh(Opaque((ids(3), table), "EMBEDDING_LOOKUP").typed(TensorType((3, 4))))


def composite():
    body = build_graph([Tanh(Mul(tensor(1, 4, 8), tensor(8)))])
    body._decomposes = "odml.rms_norm"
    return ops.Composite((tensor(1, 4, 8), randn(8)), body._decomposes, body)


def rolled():
    halves = ops.Split(Const(3), Tanh(tensor(1, 2, 3, 8)), 2)
    return ops.Concatenation((halves.result(1), halves.result(0)), 3)


def numbers(*shape):
    return cast(ops.Floor(Mul(tensor(*shape), Const(4.0))), INT32)


def counting(size):
    return Const(np.arange(size, dtype=np.int32)[None] - size // 2)


def pointwise(depth, stride):
    return ops.Conv2D(tensor(1, 4, 4, 8), randn(8, 1, 1, depth), randn(8), stride)


def doubled(size):
    return ops.TransposeConv(
        vector((1, 2 * size, 2 * size, 4)), randn(4, 3, 3, 2), tensor(1, size, size, 2), None, (2, 2)
    )


def greatest():
    negative = ops.Sub(Tanh(tensor(2, 7)), Const(2.0))
    return Opaque((negative, Const(3)), "TOPK_V2").typed(TensorType((2, 3)), TensorType((2, 3), INT32)).result(0)


def updated(block, starts):
    return Opaque((tensor(5, 6), block, starts), "DYNAMIC_UPDATE_SLICE").typed(TensorType((5, 6)))


def third_row():
    return ops.Concatenation((ops.Maximum(ops.Minimum(ids(1), Const(2)), Const(2)), vector((0,))), 0)


MARGINS = Const(np.int32([[0, 0], [0, 0], [1, 2], [0, 0]]))

# Forms that ML Drift refuses, fails on or gets wrong, each with a word of the reason and the encoding that shows it.
FAULTS = {
    "multiplier with decoded weights": (
        lambda: ops.DepthwiseConv2D(Tanh(tensor(1, 6, 6, 4)), int8(1, 3, 3, 8).decoded(), randn(8)),
        "depth multiplier",
        "float32",
    ),
    "constant matrix": (lambda: Add(tensor(5, 6), randn(5, 6)), "varies along", "float32"),
    "constant vector": (lambda: Mul(tensor(6), randn(6)), "varies along", "float32"),
    "constant of higher rank": (lambda: Mul(tensor(5, 6), randn(1, 1, 6)), "another first axis", "float32"),
    "constant with a batch": (lambda: ops.Sub(randn(2, 3, 5, 6), tensor(1, 3, 5, 6)), "another first", "float32"),
    "integer vector": (lambda: Add(ids(1, 3), vector((1, 2, 3))), "vector of integers", "float32"),
    "quantized ranks": (lambda: Add(tensor(1, 5, 6), tensor(5, 6)), "differ in rank", "int8"),
    "softmax of a vector": (lambda: ops.Softmax(tensor(6)), "vector", "float32"),
    "pad of rank 3": (lambda: ops.Pad(tensor(4, 5, 6), Const(np.int32([[0, 0], [1, 2], [0, 0]]))), "first", "float32"),
    "shared keys": (lambda: BatchMatMul(tensor(2, 4, 3, 8), tensor(2, 1, 8, 5)), "along the batch", "float32"),
    "shared queries": (lambda: BatchMatMul(tensor(1, 1, 3, 8), tensor(1, 4, 8, 5)), "along the batch", "float32"),
    "matrix squared": (lambda: BatchMatMul(x := tensor(1, 4, 4), x), "both sides", "float32"),
    "lower condition": (lambda: SelectV2(mask(5, 6), tensor(1, 5, 6), tensor(1, 5, 6)), "condition", "float32"),
    "broadcast branch": (lambda: SelectV2(mask(1, 5, 6), tensor(1, 5, 1), randn(1, 1)), "branch", "float32"),
    "rejoined split": (rolled, "for the whole", "float32"),
    "float16 branch": (lambda: SelectV2(mask(1, 6), tensor(1, 6), half(1, 6)), "float16", "float32"),
    "float16 table": (lambda: Tanh(ops.Gather(half(9, 4), ids(3))), "float16", "float32"),
    "int8 table": (lambda: lookup(int8(9, 4)), "not by row", "float32"),
    "dequantized weights": (lambda: FullyConnected(tensor(1, 16), int8(8, 16).decoded(), None), "DEQUANT", "float32"),
    "first of equal ids": (lambda: ops.ArgMax(cast(mask(8, 1000, above=1.0), INT32), Const(1)), "first", "float32"),
    "one-hot rows": (lambda: Tanh(ops.OneHot(ids(1, 4), Const(3), Const(1.0), Const(0.0), 1)), "last", "float32"),
    "uint8 weights": (lambda: FullyConnected(tensor(1, 16), randn(8, 16), randn(8)), "uint8", "uint8"),
    "strided shortcut": (lambda: pointwise(8, (2, 2)), "stride", "int8"),
    "hybrid strided shortcut": (lambda: pointwise(8, (2, 2)), "stride", "dynamic"),
    "pointwise groups": (lambda: pointwise(4, (1, 1)), "groups", "int8"),
    "odd image doubled": (lambda: doubled(5), "SAME padding", "float32"),
    "computed weights": (lambda: FullyConnected(tensor(1, 6), tensor(7, 6), randn(7)), "has a bias", "float32"),
    "computed bias": (lambda: ops.Conv2D(tensor(1, 4, 4, 2), randn(4, 3, 3, 2), tensor(4)), "bias", "float32"),
    "constant rows": (lambda: FullyConnected(randn(5, 6), tensor(7, 6)), "first operand", "float32"),
    "gram matrix": (lambda: FullyConnected(x := tensor(5, 6), x), "both sides", "float32"),
    "packed twice": (lambda: ops.Pack((x := tensor(1, 6), tensor(1, 6), x), 0), "twice", "float32"),
    "fourth power": (lambda: ops.Pow(tensor(1, 30), Const(4.0)), "negative base", "float32"),
    "power of two": (lambda: ops.Pow(Const(2.0), tensor(1, 30)), "base is constant", "float32"),
    "positions before": (lambda: cast(ops.Less(counting(30), numbers(1, 30)), FLOAT32), "first operand", "float32"),
    "positions less": (lambda: ops.Sub(counting(30), numbers(1, 30)), "first operand", "float32"),
    "padded ids": (lambda: ops.Pad(numbers(1, 1, 5, 6), MARGINS), "integers", "float32"),
    "ids padded with one": (lambda: ops.PadV2(numbers(1, 1, 5, 6), MARGINS, Const(1)), "integers", "float32"),
    "one-hot image": (lambda: Tanh(ops.OneHot(ids(1, 2, 2), Const(9), Const(1.0), Const(0.0), -1)), "3 dim", "float32"),
    "running count": (lambda: ops.Cumsum(numbers(1, 6), Const(1)), "int32", "float32"),
    "running sum of rows": (lambda: ops.Cumsum(tensor(5, 6), Const(0)), "its axis", "float32"),
    "running sum from the end": (lambda: ops.Cumsum(tensor(1, 6), Const(1), reverse=True), "ignored", "float32"),
    "greatest of seven": (greatest, "multiple of 4", "float32"),
    "columns assigned": (lambda: updated(tensor(5, 2), vector((0, 3))), "constant", "float32"),
    "rows of a cache": (lambda: updated(tensor(2, 6), third_row()), "first of fewer", "float32"),
}
faults = pytest.mark.parametrize("name", FAULTS)


def faulty(name):
    build, _, encoding = FAULTS[name]
    return model_of(build(), encoding)


def run_on_gpu(model):
    """Where its ops run, and whether its outputs are right."""
    worker, calls = shared_worker(), probes.probe_calls(model, probes.STORED_SHAPES[0])[:1]
    path = stage(model, "tflite", "on-gpu", worker)
    placement = worker.call(GPU_IF_PRESENT.place, path, calls[0])
    [wanted], [found] = (worker.call(runtime.run, path, calls) for runtime in (BUILTIN, GPU_IF_PRESENT))
    pairs = ((want.astype(float), got) for want, got in zip(wanted, found, strict=True))
    return placement, all(np.linalg.norm(got - want) <= 0.02 * np.linalg.norm(want) for want, got in pairs)


def runs_whole_and_right(model):
    try:
        placement, is_right = run_on_gpu(model)
    except RunError:
        return False
    return is_right and not placement.fallbacks and not placement.partitions > 1


@faults
def test_each_fault_has_its_reason_and_an_equal_form(name):
    source = faulty(name)
    assert any(FAULTS[name][1] in (GPU.why_unsupported(op) or "") for op in source.ops())
    assert all(map(GPU.supports, applies(PIPELINE, source, target=GPU, requantize=True).ops()))


@needs_gpu
@faults
def test_ml_drift_has_the_fault_and_takes_the_equal_form(name):
    source = faulty(name)
    assert name == "float16 table" or not runs_whole_and_right(source)  # it refuses only that one's DEQUANTIZE
    assert runs_whole_and_right(optimize(source, target=GPU, requantize=True, verify=False).model)


def test_an_even_image_is_doubled_as_it_is():
    assert all(map(GPU.supports, model_of(doubled(4)).ops()))


@needs_gpu
def test_a_reshape_to_a_scalar_keeps_its_size_known():
    source = model_of(ops.Neg(reshape(Mul(tensor(1), Const(1.0)), ())))
    assert runs_whole_and_right(optimize(source, target=GPU, verify=False).model)


@pytest.mark.parametrize("target", ["portable", "xnnpack"])
def test_no_rewrite_joins_the_parts_of_a_split_in_another_order(target):
    halves = ops.Split(Const(3), tensor(1, 2, 3, 8), 2)
    y = ops.Concatenation((Mul(halves.result(1), Const(1.0)), halves.result(0)), 3)
    declines(remove_neutral_operand, y, because="for the whole", target=target)


def test_an_op_that_loses_its_fifth_axis_loses_the_version_that_it_needed():
    x, y = (reshape(tensor(1, size), shape) for size, shape in [(32, (2, 2, 2, 2, 2)), (4, (2, 1, 1, 1, 2))])
    result = applies(PIPELINE, reshape(ops.Sub(x, y), (1, 32)), target=GPU)
    assert [op.version for op in result.ops() if isinstance(op, ops.Sub)] == [1]


def test_a_bias_that_is_quantized_along_its_filters_axis_is_mended():
    [conv] = model_of(ops.DepthwiseConv2D(tensor(1, 4, 4, 3), randn(1, 3, 3, 3), randn(3)), "int8").compute_ops()
    old = Const.from_raw(conv.bias.raw, conv.bias.type.quant._replace(axis=3))
    source = model_of(conv.with_inputs([Tensor(conv.x.type, "x"), conv.weights, old]).typed(conv.type))
    assert not all(map(GPU.supports, source.ops()))
    [mended] = optimize(source, target=GPU, verify=False).model.compute_ops()
    assert GPU.supports(mended)
    assert np.array_equal(mended.bias.raw, old.raw)


def with_stale_bias_scale():
    [conv] = model_of(ops.Conv2D(tensor(1, 4, 4, 3), randn(4, 3, 3, 3), Const([3.0, -3, 2, 4])), "int8").compute_ops()
    stale = Const.from_raw(conv.bias.raw, Quantization.of(np.multiply(conv.bias.type.quant.scales, 0.3)))
    return model_of(conv.with_inputs([Tensor(conv.x.type, "x"), conv.weights, stale]).typed(conv.type))


def test_a_stale_bias_scale_is_corrected():
    source = with_stale_bias_scale()
    [old], [new] = source.compute_ops(), applies(PIPELINE, source, target=GPU).compute_ops()
    assert "scale of its bias" in GPU.why_unsupported(old)
    assert np.array_equal(new.bias.raw, old.bias.raw)


@needs_gpu
def test_ml_drift_reads_the_scale_of_a_bias():
    source = with_stale_bias_scale()
    assert not runs_whole_and_right(source)
    assert runs_whole_and_right(optimize(source, target=GPU, verify=False).model)


def test_mediapipes_pools_with_indices_need_no_cure():
    pool = Opaque((tensor(1, 4, 4, 4),), "CUSTOM:MaxPoolingWithArgmax2D", True).typed(*[TensorType((1, 2, 2, 4))] * 2)
    unpool = Opaque((pool.result(0), pool.result(1)), "CUSTOM:MaxUnpooling2D", True).typed(TensorType((1, 4, 4, 4)))
    assert all(map(GPU.supports, model_of(unpool).ops()))


def test_composites_are_inlined():
    applies(PIPELINE, composite(), leaving=[Mul, Tanh], target=GPU)


def test_a_form_that_both_back_ends_take_is_cheaper():
    [both], [drift] = (model_of(Add(tensor(1, 4, 4), tensor(*shape))).compute_ops() for shape in [(1, 4, 4), (4, 4)])
    assert GPU.supports(drift)
    assert "classic delegate" in GPU.why_fallback(drift)
    assert GPU.cost(drift) > GPU.cost(both)


def windows():
    split = reshape(Tanh(tensor(1, 4, 6, 4)), (1, 2, 2, 3, 2, 4))
    return Tanh(reshape(ops.Transpose(split, vector((0, 1, 3, 2, 4, 5))), (1, 24, 4)))


def device_check(result):
    [check] = [check for check in result.verification.model if "GPU" in check.runtime and check.subject == "the model"]
    return check


@needs_gpu
def test_the_result_is_validated_on_a_gpu_that_is_present():
    result = optimize(model_of(windows()), target="gpu")
    [delegation] = result.verification.delegates
    assert device_check(result).status == "passed"
    assert delegation.before.fallbacks
    assert not delegation.after.fallbacks


@needs_gpu
def test_the_job_goes_on_without_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    result = optimize(model_of(windows()), target="gpu")
    assert (result.verification.status, device_check(result).status) == ("passed", "inconclusive")
    assert "no GPU" in device_check(result).detail


@dataclass(frozen=True)
class FakeGpu(Runtime):
    """The CPU, with a fault on models that hold or lack a RESHAPE of rank 6, as the source of `windows` does."""

    on_source: str = ""
    on_result: str = ""

    name = "a fake GPU"
    is_optional_device = is_static = True

    def fault(self, path):
        return self.on_source if any(op.type.rank == 6 for op in load(path).ops()) else self.on_result

    def open(self, path):
        return BUILTIN.open(path)

    def place(self, path, call):
        if self.fault(path) == "refuses":
            raise RuntimeError("refused")
        return Placement(int(self.fault(path) != "idles"), 1, ())

    def run(self, path, calls):
        factor = 2 if self.fault(path) == "miscomputes" else 1
        return [[factor * output for output in outputs] for outputs in super().run(path, calls)]


def on_fake(**faults):
    return optimize(model_of(windows()), target=replace(GPU, runtime=FakeGpu(**faults)))


@pytest.mark.parametrize("fault", ["refuses", "miscomputes"])
def test_a_source_that_fails_there_does_not_stop_its_cure(fault):
    result = on_fake(on_source=fault)
    assert device_check(result).status == "passed"
    assert not result.unsupported


@pytest.mark.parametrize("fault", ["refuses", "miscomputes"])
def test_a_rule_that_breaks_the_model_there_is_left_out(fault):
    result = on_fake(on_result=fault)
    assert "lower_rank" in [check.subject for check in result.verification.model if "left out" in check.detail]
    assert result.unsupported


def test_a_result_that_is_as_wrong_as_its_source_is_written_with_a_warning():
    result = on_fake(on_source="miscomputes", on_result="miscomputes")
    assert device_check(result).status == "inconclusive"
    assert "Do not use the model on a fake GPU" in result.verification.warnings[0]


class NamedGpu(FakeGpu):
    name = "a named GPU"
    is_requested, is_optional_device = True, False


@pytest.mark.parametrize(("fault", "error"), [("refuses", UsageError), ("miscomputes", VerificationError)])
def test_a_named_runtime_must_pass_on_the_result_and_need_not_on_the_source(fault, error):
    options = {"target": replace(GPU, runtime=FakeGpu())}
    assert (
        optimize(model_of(windows()), runtimes=[NamedGpu(on_source=fault)], **options).verification.status == "passed"
    )
    with pytest.raises(error, match="neither the source nor the result"):
        optimize(model_of(windows()), runtimes=[NamedGpu(fault, fault)], **options)


def test_a_device_that_takes_no_op_verifies_nothing():
    assert device_check(on_fake(on_result="idles")).status == "inconclusive"


def test_a_slow_device_is_left_out(monkeypatch):
    def call(worker, function, *arguments, call=Worker.call):
        if isinstance(getattr(function, "__self__", None), FakeGpu):
            raise exceeded("time", "a run of the model took too much time")
        return call(worker, function, *arguments)

    monkeypatch.setattr(Worker, "call", call)
    check = device_check(on_fake())
    assert check.status == "inconclusive"
    assert "--limit time" in check.detail
