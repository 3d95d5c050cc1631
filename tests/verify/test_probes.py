"""Faults that show only on some inputs, and sound results that some inputs upset."""

from itertools import product

import numpy as np
import pytest

import circlefuse
from circlefuse import ops, optimize
from circlefuse.ir import INT32, Const, Opaque, TensorType
from circlefuse.ops import Activation, Add, Cast, Conv2D, Div, Exp, FullyConnected, Gather, Log, Mul, Sub, Tanh
from circlefuse.rewrite import Match, rule
from circlefuse.testing import model_of, positive, randn, tensor
from circlefuse.verify.domains import standardization
from tests.verify.support import compare


def failing_probe(a, b):
    [probe] = compare(a, b).failure.probes
    return probe


def scaled_pixels(activation):
    return Conv2D(
        Mul(tensor(1, 8, 8, 3), Const(1 / 255)), Const(np.ones((2, 3, 3, 3))), Const(np.zeros(2)), activation=activation
    )


def test_a_clamp_that_only_pixels_reach():
    assert failing_probe(scaled_pixels(Activation.RELU6), scaled_pixels(Activation.RELU)) == "0..255"


@pytest.mark.parametrize(("probe", "distance"), [("zeros", ops.Abs), ("ones", lambda x: ops.Abs(Sub(Const(1.0), x)))])
def test_a_lost_epsilon(probe, distance):
    x = tensor(1, 8)
    a, b = (Log(Add(distance(x), Const(epsilon))) for epsilon in (1e-12, 0.0))
    assert failing_probe(a, b) == probe


def test_a_fault_that_shows_only_around_a_shift():
    x = Div(Sub(tensor(1, 32), Const(np.linspace(1e4, 2e4, 32))), Const(3.0))
    a, b = (Tanh(Mul(x, Const(gain))) for gain in (1.0, 1.1))
    assert failing_probe(a, b) == "values around its own shifts"


def test_shifts_are_followed_through_a_change_of_layout():
    x = tensor(1, 2, 2, 3)
    mean = np.array([10.0, 20.0, 30.0])
    nchw = ops.Transpose(Mul(x, Const(0.5)), ops.vector([0, 3, 1, 2]))
    graph = model_of(Add(Mul(Sub(Const(mean.reshape(3, 1, 1)), nchw), Const(4.0)), Const(8.0))).graphs[0]
    means, deviations = standardization(graph, graph.inputs[0], (1, 2, 2, 3))
    np.testing.assert_allclose(means[0, 1, 0], 2 * (mean + 2))
    np.testing.assert_allclose(deviations, 0.5)


@pytest.mark.filterwarnings("error")
def test_a_scale_of_zero_gives_no_standardization_and_no_warning():
    graph = model_of(Add(Mul(tensor(2), Const(np.array([0.0, 2.0]))), Const(4.0))).graphs[0]
    means, deviations = standardization(graph, graph.inputs[0], (2,))
    assert (means.tolist(), deviations.tolist()) == ([0, -2], [1, 0.5])


LOOKUPS = {
    "gather": lambda table: Gather(table, tensor(1, 8, dtype=INT32)),
    "float ids": lambda table: Gather(table, Cast(tensor(1, 8)).typed(TensorType((1, 8), INT32))),
    "lookup": lambda table: Opaque((ops.reshape(tensor(1, 8, dtype=INT32), (8,)), table), "EMBEDDING_LOOKUP").typed(
        TensorType((8, 4))
    ),
    "one hot": lambda table: FullyConnected(
        ops.OneHot(tensor(8, dtype=INT32), Const(500), Const(1.0), Const(0.0), -1), table.transposed((1, 0))
    ),
}


@pytest.mark.parametrize("row", [2, 317, 499])
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_one_wrong_row_of_a_table(lookup, row):
    table = randn(500, 4)
    wrong = table.values.copy()
    wrong[row] = 0
    assert compare(lookup(table), lookup(table)).status == "passed"
    assert compare(lookup(table), lookup(Const(wrong))).status == "failed"


def needing_multiples_of(step, weights):
    y = Conv2D(tensor(1, -1, -1, 2), weights, Const(np.zeros(2)))
    coarse = ops.AveragePool2D(y, kernel=(step, step), stride=(step, step))
    size = Mul(ops.Slice(ops.ShapeOf(coarse), ops.vector([1]), ops.vector([2])), Const(step))
    return Add(ops.ResizeBilinear(coarse, size), y)


@pytest.mark.parametrize("step", [2, 64])
def test_sizes_are_tried_until_a_larger_one_runs(step):
    weights = randn(2, 3, 3, 2)
    centre = Const(weights.values * np.pad([[1]], 1)[None, :, :, None])
    failure = compare(needing_multiples_of(step, weights), needing_multiples_of(step, centre)).failure
    assert failure.subject == "the model at other sizes"


def test_other_sizes_are_not_claimed_if_none_ran():
    pinned = Tanh(ops.reshape(tensor(-1, 4), (2, 2)))
    checks = compare(pinned, pinned).model
    assert not [check for check in checks if "other sizes" in check.subject]
    assert (checks[-1].subject, checks[-1].status) == ("its dynamic dimensions", "inconclusive")


def normalized(y):
    centred = Sub(y, ops.Mean(y, ops.vector([1]), keep_dims=True))
    variance = ops.Mean(ops.Square(centred), ops.vector([1]), keep_dims=True)
    return Mul(centred, ops.Rsqrt(Add(variance, Const(1e-12))))


def saturating(y):
    return ops.Softmax(Mul(y, y))


def overflowing(y):
    return Div(Exp(y), Add(Exp(y), Const(1.0)))


def nan_on_zeros(y):
    return Div(y, ops.Sqrt(ops.Sum(ops.Square(y), ops.vector([1]), keep_dims=True)))


@pytest.mark.parametrize(
    ("tail", "encoding"),
    [*product([saturating, overflowing, nan_on_zeros], ["float32", "dynamic"]), (saturating, "float16")],
)
def test_a_probe_that_upsets_the_source_raises_no_alarm(tail, encoding):
    y = Mul(FullyConnected(tensor(16, 32), Const(randn(32, 32).values / 16)), positive(32))
    source = model_of(tail(y), encoding)
    result = optimize(source, only=["fold_affine"])
    assert result.journal.patches
    assert compare(source, circlefuse.to_bytes(result.model)).status == "passed"


def test_rounding_that_is_all_there_is_to_normalize_raises_no_alarm():
    x, scale = tensor(4, 7), Const(np.full(7, 0.3))
    a, b = (model_of(normalized(y)) for y in (Mul(Add(x, Const(0.1)), scale), Add(Mul(x, scale), Const(0.03))))
    verification = compare(a, b)
    assert verification.status == "passed"
    assert "0..255" in verification.model[0].probes


def test_a_rule_that_goes_wrong_on_pixels_is_left_out_and_named():
    @rule
    def lose_bound(op: ops.Relu6, m: Match):
        return ops.Abs(m.absorb(op.x, ops.Abs).x)

    result = optimize(model_of(ops.Relu6(ops.Abs(tensor(4, 4)))), rules=[lose_bound], only=["lose_bound"])
    assert not result.journal.patches
    [check] = result.verification.model
    assert "lose_bound" in check.subject
    assert "0..255" in check.detail
