"""Half precision is simulated op by op, with subnormal numbers flushed. One test holds that to a real accelerator."""

import json

import numpy as np
import pytest

from circlefuse import Accelerator, diff, optimize, save
from circlefuse.analysis.evaluation import evaluate
from circlefuse.ir import BOOL, Const, Model
from circlefuse.ir.sealed import assign
from circlefuse.ops import (
    Abs,
    Add,
    Div,
    Exp,
    Greater,
    Log,
    Maximum,
    Mean,
    Mul,
    ReduceMax,
    Rsqrt,
    SelectV2,
    Softmax,
    Sqrt,
    Square,
    SquaredDifference,
    Sub,
    Sum,
    Tanh,
    reshape,
    vector,
)  # fmt: skip
from circlefuse.rewrite import Legalize
from circlefuse.rules import half_precision
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.runtime import Call
from circlefuse.testing import applies, declines, model_of, randn, tensor
from circlefuse.testing.worker import shared_worker
from tests.runtimes.test_accelerators import needs_gpu

MENDING = Legalize("half", (*half_precision.NORMS, *half_precision.OTHERS), unwanted=lambda _: True)
SHAPE = 1, 8, 64
LAST = vector((2,))


def mean(x, axes=LAST):
    return Mean(x, axes, keep_dims=True)


def total(x, axes=LAST):
    return Sum(x, axes, keep_dims=True)


def rms_norm(x, epsilon=1e-6):
    return Mul(Mul(x, Rsqrt(Add(mean(Mul(x, x)), Const(epsilon)))), randn(64))


def layer_norm(x, epsilon=1e-12, axes=LAST):
    centre = mean(x, axes)
    scale = Mul(Rsqrt(Add(mean(SquaredDifference(x, centre), axes), Const(epsilon))), randn(64))
    return Add(Mul(x, scale), Sub(randn(64), Mul(centre, scale)))


def deviation_plus_epsilon(x):
    centred = Sub(x, mean(x))
    return Div(centred, Add(Sqrt(mean(Square(centred))), Const(1e-6)))


NORMS = {
    "rms": rms_norm,
    "rms with a tiny epsilon": lambda x: rms_norm(x, 1e-30),
    "layer": layer_norm,
    "instance": lambda x: layer_norm(x, 1e-3, vector((1,))),
    "two in a row": lambda x: rms_norm(Add(x, rms_norm(x))),
    "epsilon after the root": deviation_plus_epsilon,
    "tensorflow's l2": lambda x: Mul(x, Rsqrt(Maximum(total(Square(x)), Const(1e-12)))),
    "pytorch's l2": lambda x: Div(x, Maximum(reshape(Sqrt(Sum(Square(Abs(x)), LAST)), (1, 8, 1)), Const(1e-12))),
}


def rows(*sizes):
    """Rows of zeros, of these sizes, and with an outlier of these sizes."""
    x = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float32)
    x[0, 0] = 0
    x[0, 1:5] *= np.array(sizes, np.float32)[:, None]
    x[0, 5:, 7] = sizes[1:]
    return x


def in_float(model, *inputs):
    call = Call(None, {str(i): value for i, value in enumerate(inputs)})
    return Runnable(model, "half", shared_worker()).run(BUILTIN, [call])[0][0]


def rounded(array):
    return np.where(abs(array) < 2**-14, 0, array).astype(np.float16).astype(np.float32)


def in_half(model, *inputs):
    graph = model.graphs[0]
    values = dict(zip(graph.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        for op in graph.nodes():
            data = [v.values if isinstance(v, Const) else values[v] for v in op.data_operands]
            data = [rounded(array) if array.dtype.kind == "f" else array for array in data]
            if isinstance(op, Softmax):
                powers = np.exp(data[0] - data[0].max(-1, keepdims=True))
                values[op.outputs[0]] = powers / powers.sum(-1, keepdims=True)
            elif isinstance(op, Div):  # `evaluate` declines to divide by zero
                values[op.outputs[0]] = data[0] / data[1]
            else:
                values[op.outputs[0]] = evaluate(op, data)
        return rounded(values[graph.outputs[0]])


def is_close(got, wanted, tolerance):
    return bool((abs(got - wanted) <= tolerance * abs(wanted).max(-1, keepdims=True) + 1e-30).all())


def mended(y, *inputs):
    """Asserts that only the result is right in half precision, and that a second run leaves it so."""
    source = model_of(y)
    applies(MENDING, source, target="gpu")
    result = optimize(source, target="gpu", verify=False)
    assert not result.unsupported
    assert not result.half_precision["tensors"]
    assert not optimize(result.model, target="gpu", verify=False).journal.patches
    wanted = in_float(source, *inputs)
    assert not is_close(in_half(source, *inputs), wanted, 0.1)
    assert is_close(in_half(result.model, *inputs), wanted, 1e-2)
    return source, result.model


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_right_at_every_size(name):
    source, result = mended(NORMS[name](tensor(*SHAPE)), rows(0.03, 300, 5000, 30000))
    for x in rows(1e-14, 1e-9, 1e-6, 1e-3), rows(1, 1e3, 1e6, 1e12):
        assert is_close(in_float(result, x), in_float(source, x), 2e-5)


def test_a_norm_without_an_epsilon_is_rescaled_once():
    x = tensor(*SHAPE)
    mended(Div(x, Sqrt(total(Mul(x, x)))), rows(0.03, 300, 5000, 30000) + 0.01)


def test_an_epsilon_may_restore_the_axis_that_the_sum_dropped():
    x = tensor(1, 64)
    mended(Div(x, Maximum(Sqrt(Sum(Square(x), vector((1,)))), Const([[1e-12]]))), rows(1, 1, 1, 300)[:, -1])


def test_what_only_looks_like_a_norm_is_left():
    x, other = tensor(*SHAPE), tensor(*SHAPE)
    declines(MENDING, Div(x, Maximum(Sqrt(total(Square(other))), Const(1e-3))))
    declines(MENDING, Div(x, Maximum(Sqrt(total(Mul(x, other))), Const(1e-3))))
    declines(MENDING, Mul(x, Maximum(Sqrt(total(Square(x))), Const(1e-3))))
    square = tensor(1, 8, 8)  # the sums broadcast along the other axis
    declines(MENDING, Div(square, Maximum(Sqrt(Sum(Square(square), LAST)), Const(1e-3))))


def test_other_targets_are_not_mended_unless_asked():
    model = model_of(rms_norm(tensor(*SHAPE)))
    plain = optimize(model, target="xnnpack", verify=False)
    assert not any(isinstance(op, ReduceMax) for op in plain.model.ops())
    assert plain.report()["half_precision"] is None
    asked = optimize(model, target="xnnpack", enable="rescale_norm", verify=False)
    assert any(isinstance(op, ReduceMax) for op in asked.model.ops())


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: Log(Add(Abs(x), Const(1e-10))),
        lambda x: Div(x, Maximum(total(Abs(x)), Const(1e-9))),
        lambda x: Mul(x, Rsqrt(Add(Abs(x), Const(1e-12)))),
    ],
)
def test_an_epsilon_outside_a_norm_survives(formula):
    source, result = mended(formula(tensor(*SHAPE)), rows(0.5, 3, 30, 300))
    tiny = rows(1e-14, 1e-11, 1e-9, 1e-6)
    assert is_close(in_float(result, tiny), in_float(source, tiny), 2e-5)


def test_an_epsilon_that_float16_holds_is_left():
    declines(MENDING, Log(Add(Abs(tensor(4, 8)), Const(1e-4))))


def softmax_by_hand(x):
    powers = Exp(x)
    return Div(powers, total(powers, vector((1,))))


@pytest.mark.parametrize(
    "formula",
    [softmax_by_hand, lambda x: Log(Sum(Exp(x), LAST))],
)
def test_exponentials_do_not_overflow(formula):
    mended(formula(tensor(*SHAPE)), rows(1, 12, 20, 40))


def test_the_log_sum_exp_of_a_masked_row_is_no_nan():
    result = applies(MENDING, Log(Sum(Exp(tensor(2, 4)), vector((1,)))))
    masked, plain = in_float(result, np.float32([[-np.inf] * 4, [0] * 4]))
    assert masked < -1e38
    assert plain == pytest.approx(np.log(4))


KEPT = np.tri(8, 64, -1, np.float32)[None]  # nothing of the first row
PADDING = np.ones((1, 8, 64), np.float32) * (np.arange(64) > 2)


def penalty(kept, constant):
    return Mul(Sub(Const(1.0), kept), Const(constant))


MASKS = {
    "product": lambda x, kept: Add(x, penalty(kept, -1e9)),
    "subtracted": lambda x, kept: Sub(x, penalty(kept, 1e9)),
    "reshaped": lambda x, kept: reshape(Add(reshape(penalty(kept, -3.4e38), SHAPE), x), (8, 64)),
    "with a bias": lambda x, kept: Add(Add(x, penalty(kept, -1e9)), randn(8, 64)),
    "two masks": lambda x, kept: Add(Add(x, penalty(kept, -1e9)), Const((1 - PADDING) * -1e9)),
    "added select": lambda x, kept: Add(x, SelectV2(Greater(kept, Const(0.5)), Const(0.0), Const(-3.4e38))),
    "select": lambda x, kept: SelectV2(Greater(kept, Const(0.5)), x, Const(-1e9)),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_hides_logits_of_any_size(name):
    source, result = mended(Softmax(MASKS[name](tensor(*SHAPE), tensor(*SHAPE))), rows(1, 2, 3, 4), KEPT)
    large = rows(1, 2, 3, 4)
    large[0, 4:] *= 1e6
    assert is_close(in_float(result, large, KEPT), in_float(source, large, KEPT), 2e-5)


@pytest.mark.parametrize("slope", [0, -0.1])
def test_a_constant_mask_may_hold_a_bias(slope):
    mended(Softmax(Add(tensor(*SHAPE), Const(np.where(KEPT, slope * np.arange(64), -1e30)))), rows(1, 2, 3, 4))


@pytest.mark.parametrize(
    ("masked", "because"),
    [
        (lambda x, t: Add(x, Mul(t, Const(-1e5))), "too small to hide"),
        (lambda x, t: Add(Add(x, Mul(t, Const(-1e9))), Mul(Abs(t), Const(-1e12))), "different constants"),
        (lambda x, t: Add(Add(Tanh(x), t), Const((1 - KEPT) * -1e9)), "another mask"),
        (lambda x, _: SelectV2(tensor(*SHAPE, dtype=BOOL), Add(x, Const(KEPT * -1e9)), Const(-1e9)), "another mask"),
        (lambda x, _: Add(x, Const(np.where(KEPT, 0, -np.inf))), None),
    ],
)
def test_masks_that_are_left(masked, because):
    declines(MENDING, Softmax(masked(tensor(*SHAPE), tensor(*SHAPE))), because=because)


@pytest.mark.parametrize("is_constant", [False, True])
def test_an_infinite_mask_stays_so_only_in_rows_that_it_masks_whole(is_constant):
    kept = KEPT * PADDING
    selected = SelectV2(Greater(tensor(*SHAPE), Const(0.5)), Const(0.0), Const(-np.inf))
    mask = Const(np.where(kept, 0, -np.inf)) if is_constant else selected
    result = applies(MENDING, Softmax(Add(Tanh(tensor(*SHAPE)), mask)), target="gpu")
    logits = result._copy()
    assign(logits.graphs[0], outputs=(logits.graphs[0].nodes()[-1].x,))
    is_infinite = in_float(Model(logits.graphs), *[kept] * len(result.graphs[0].inputs)) < -65504
    assert (is_infinite == ~kept.any(-1, keepdims=True)).all()


@needs_gpu
def test_the_gpu_agrees():
    x, kept = tensor(*SHAPE), tensor(*SHAPE)
    source = model_of([*(norm(x) for norm in NORMS.values()), Softmax(MASKS["product"](Tanh(x), kept))])
    inputs = {"arr_0": rows(0.03, 300, 5000, 30000), "arr_1": KEPT}

    def outputs_agree(model):
        layers = diff(source, model, on=Accelerator("gpu"), inputs=inputs)["values"]["layers"]
        return [layer["agrees"] for layer in layers if layer["a"]["is_output"]]

    assert outputs_agree(source) == [False] * 9
    assert outputs_agree(optimize(source, target="gpu", verify=False).model) == [True] * 9


class TestWhatRemains:
    @pytest.fixture
    def model(self):
        x = tensor(*SHAPE)
        return model_of([rms_norm(x), Sqrt(Add(Square(Mul(Mul(x, Const(2.0)), Const(3.0))), Const(1e-12)))])

    def test_samples_show_what_probes_do_not(self, model):
        def found(**options):
            beyond = optimize(model, target="gpu", **options).half_precision
            return beyond["inputs"], [(each["is_constant"], each["peak"]) for each in beyond["tensors"]]

        epsilon, square = (True, pytest.approx(1e-12)), (False, pytest.approx(1800**2))
        assert found() == ("probes", [epsilon])
        assert found(verify=False) == (None, [epsilon])
        assert found(inputs=rows(1, 1, 1, 300)) == ("samples", [square, epsilon, square])

    def test_they_are_named_in_the_terminal_the_report_and_the_page(self, model, cli, tmp_path):
        save(model, tmp_path / "model.tflite")
        np.save(tmp_path / "x.npy", rows(1, 1, 1, 300))
        command = "optimize", "model.tflite", "-o", "out.tflite", "--target", "gpu", "--inputs", "x.npy"
        text = cli(*command, "--report", "report.json", "--report", "page.html").stdout
        [source] = json.loads((tmp_path / "report.json").read_text())["half_precision"]["tensors"][0]["sources"]
        assert source["type"] == "SQUARE"
        for shown in text, (tmp_path / "page.html").read_text():
            assert "3 tensors leave the range of float16 on the samples" in shown
            assert f"0:{source['index']} SQUARE" in shown
