"""Faulty ops that the source keeps on the CPU must not reach ML Drift."""

from dataclasses import replace

import pytest

from circlefuse import explain, ops, optimize
from circlefuse.ir import Const
from circlefuse.targets import TARGETS
from circlefuse.testing import model_of, randn, tensor
from tests.targets.test_drift_partition import applied, conv, image, is_right, refused, scaled, tanh
from tests.targets.test_portability import needs_gpu


def steep(x):
    return ops.LeakyRelu(x, alpha=2.0)


def swapped_halves(x):
    halves = ops.Split(Const(2), x, num_splits=2)
    return ops.Concatenation((halves.result(1), halves.result(0)), 2)


def gated(x):
    halves = ops.Split(Const(2), x, num_splits=2)
    return ops.Mul(ops.Logistic(halves.result(0)), halves.result(1))


def pooled_ones(x):
    amounts = Const([[0, 0], [1, 1], [1, 1], [0, 0]])
    padded = ops.PadV2(ops.reshape(x, (1, 6, 6, 4)), amounts, Const(1.0))
    return ops.AveragePool2D(padded, kernel=(3, 3), stride=(1, 1), padding=ops.Padding.VALID)


def dense_on_decoded_weights():
    """While their DEQUANTIZE is in another partition, the GPU takes the weights for an input."""
    y = ops.Squeeze(tanh(tensor(1, 1, 6, 4)), (1,))
    return model_of(tanh(ops.FullyConnected(y, randn(4, 4), keep_num_dims=True), 4), encoding="weight-only")


def dense_after_the_longer_partition():
    """Folds shorten the second partition, and the GPU then gets the first, with the DEQUANTIZE."""
    y = ops.FullyConnected(refused(image()), randn(4, 4), keep_num_dims=True)
    return model_of(ops.Relu(scaled(scaled(y))), encoding="weight-only")


def behind_a_squeeze(fault):
    """ML Drift has no SQUEEZE, and takes the RESHAPE that it becomes."""
    return model_of(fault(ops.Tanh(ops.Squeeze(scaled(conv(tanh(tensor(1, 1, 36, 4), 6))), (1,)))))


def in_the_shorter_partition():
    """Folds shorten the first partition, and the GPU then gets the second."""
    y = image()
    for _ in range(4):
        y = scaled(conv(ops.Tanh(y)))
    return model_of(steep(tanh(refused(y), 11)))


HIDDEN = {
    "an op": lambda: behind_a_squeeze(steep),
    "a split and its join": lambda: behind_a_squeeze(swapped_halves),
    "a split and its gate": lambda: behind_a_squeeze(gated),
    "a pad and its pool": lambda: behind_a_squeeze(pooled_ones),
    "another partition": in_the_shorter_partition,
}
hidden = pytest.mark.parametrize("name", HIDDEN)


def rewritten(model, target="portable"):
    return optimize(model, target=target, verify=False)


def careless(name):
    return replace(TARGETS[name], gpu_faults=())


def is_held_back(model, target):
    return any("accelerator would then" in entry.reason for entry in explain(model, target=target))


@pytest.mark.parametrize(("name", "target"), [*((name, "portable") for name in HIDDEN), ("an op", "xnnpack")])
def test_only_the_rewrites_that_expose_a_fault_are_declined(name, target):
    source = HIDDEN[name]()
    assert is_held_back(source, target)
    assert "fold_affine" in applied(rewritten(source, target))
    assert len(applied(rewritten(source, target))) < len(applied(rewritten(source, careless(target))))


@needs_gpu
@hidden
def test_ml_drift_is_wrong_only_without_the_second_try(name):
    source = HIDDEN[name]()
    assert is_right(source)
    assert is_right(rewritten(source).model)
    assert not is_right(rewritten(source, careless("portable")).model)


fatal = pytest.mark.parametrize("build", [dense_on_decoded_weights, dense_after_the_longer_partition])


@fatal
def test_only_portable_keeps_a_model_loading(build):
    source = build()
    assert is_held_back(source, "portable")
    assert not is_held_back(source, "xnnpack")


@needs_gpu
@fatal
def test_ml_drift_fails_only_without_the_second_try(build):
    source = build()
    assert is_right(source)
    assert is_right(rewritten(source).model)
    assert not is_right(rewritten(source, careless("portable")).model)


@pytest.mark.parametrize(
    "source",
    [
        lambda: behind_a_squeeze(ops.Tanh),
        lambda: model_of(steep(ops.Squeeze(steep(tanh(tensor(1, 1, 6, 4), 3)), (1,)))),
    ],
    ids=["no fault", "a fault that is on the GPU already"],
)
def test_partitions_are_joined_where_that_loses_nothing(source):
    assert "SQUEEZE" not in {op.kind for op in rewritten(source()).model.ops()}
