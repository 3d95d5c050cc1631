"""ML Drift runs the elementwise ops after a split's first part inside the split, before the others are written."""

from dataclasses import replace

import pytest

from circlefuse import explain, ops, optimize
from circlefuse.ir import Const
from circlefuse.ops import Add, Gelu, Logistic, Mul, Tanh
from circlefuse.targets import TARGETS
from circlefuse.targets.gates import COMMON_GATES
from circlefuse.targets.gates.hidden_faults import Faults
from circlefuse.testing import model_of, randn, tensor
from tests.targets.test_drift_partition import applied, conv, image, is_right
from tests.targets.test_portability import needs_gpu

WRONG = {
    "sum": Add,
    "gate": lambda a, b: Mul(Gelu(a), b),
    "sum of three": lambda a, b: Add(Add(a, tensor(1, 6, 6, 4)), b),
    "spelled-out gate": lambda a, b: Mul(Mul(Mul(a, Const(0.5)), Add(Tanh(a), Const(1.0))), b),
    "three branches": lambda a, b: Mul(Tanh(Add(Add(Tanh(a), Logistic(a)), Gelu(a))), b),
}
RIGHT = {
    "gate on the second part": lambda a, b: Mul(a, Logistic(b)),
    "first part read twice": lambda a, b: Mul(Mul(a, Logistic(a)), b),
    "branches that do not meet": lambda a, b: [Mul(Tanh(a), b), Logistic(a)],
    "a branch that is read again": lambda a, b: [Mul(Add(t := Tanh(a), Logistic(a)), b), conv(t)],
    "an op on each": lambda a, b: Add(Tanh(a), Logistic(b)),
    "a layer between": lambda a, b: Add(conv(a), b),
}


def of_halves(join, encoding="float32"):
    halves = ops.Split(Const(3), image(8), num_splits=2)
    return model_of(join(halves.result(0), halves.result(1)), encoding=encoding)


MODELS = {name: lambda join=join: of_halves(join) for name, join in (WRONG | RIGHT).items()}
MODELS["quantized"] = lambda: of_halves(Add, "int8")


@pytest.mark.parametrize("name", MODELS)
def test_a_part_is_read_early_by_the_chain_after_the_first(name):
    assert bool(Faults(()).on_the_gpu(MODELS[name]().graphs[0])) == (name in WRONG)


@needs_gpu
@pytest.mark.parametrize("name", MODELS)
def test_ml_drift_is_wrong_on_just_those(name):
    assert is_right(MODELS[name]()) == (name not in WRONG)


def gated_siblings(activation=Gelu):
    x = Tanh(tensor(1, 1, 1, 64))
    gate, values = (ops.FullyConnected(x, randn(8, 64), randn(8), keep_num_dims=True) for _ in range(2))
    return model_of(Mul(activation(gate), values))


def merged(target, activation=Gelu):
    return optimize(gated_siblings(activation), target=target, only=["merge_sibling_convs"], verify=False)


UNGATED = replace(TARGETS["xnnpack"], gates=COMMON_GATES, gpu_faults=())


@pytest.mark.parametrize("activation", [Gelu, lambda x: Mul(Tanh(x), Logistic(x))])
def test_a_gate_and_its_values_stay_two_layers(activation):
    assert applied(merged(UNGATED, activation))
    assert not applied(merged("xnnpack", activation))
    declined = explain(gated_siblings(activation), target="xnnpack")
    assert any("before it is written" in entry.reason for entry in declined)


@needs_gpu
def test_ml_drift_is_wrong_on_them_as_one():
    assert is_right(gated_siblings())
    assert not is_right(merged(UNGATED).model)
