"""Ops that do nothing."""

import numpy as np
import pytest

from circlefuse import ops
from circlefuse.ir import Const
from circlefuse.ops import vector
from circlefuse.rewrite import Greedy, Legalize, Pipeline, rule
from circlefuse.rules.simplify import SIMPLIFY
from circlefuse.testing import applies, declines, tensor
from tests.rules.simplify.support import COARSE, image, int8, zeros

# What a rule could take for its case, and the reason that it gives, if any.
TRAPS = {
    "a zero that widens": (lambda: ops.Add(tensor(4, 1), zeros(4, 3)), "widens its input"),
    "a zero that may widen": (lambda: ops.Add(tensor(-1, 3), zeros(4, 3)), "widens its input"),
    "zero minus x": (lambda: ops.Sub(zeros(2), image()), None),
    "a strided 1x1 pool": (lambda: ops.MaxPool2D(image(), (1, 1), (2, 2)), None),
    "a nearest resize that shifts": (
        lambda: ops.ResizeNearestNeighbor(ops.Tanh(image()), vector((4, 6)), True, True),
        None,
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_near_miss_is_left_alone(trap):
    make, reason = TRAPS[trap]
    declines(SIMPLIFY, make(), because=reason)


def test_a_new_bound_counts_as_the_file_will_hold_it():
    @rule
    def with_bound(op: ops.Abs, m):
        m.take(m.peek(op.x, ops.Relu6), may_stay=True)
        return ops.Minimum(op.x, Const(6 - 1e-9))

    bounding = Legalize("bound", [with_bound], unwanted=lambda op: isinstance(op, ops.Abs))
    applies(Pipeline((bounding, Greedy("simplify", SIMPLIFY))), ops.Abs(ops.Relu6(image())), leaving=[ops.Relu6])


def test_adding_zero_stays_if_it_changes_the_scale():
    x = int8(4, 4)
    zero = Const.quantized(np.zeros(4), x.type.quant, x.type.dtype)
    declines(SIMPLIFY, ops.Add(x, zero).typed(x.type.with_quant(COARSE)), because="changes scale")
