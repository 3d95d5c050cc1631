"""Shape arithmetic, and broadcasts that are not needed."""

import pytest

from circlefuse import ops
from circlefuse.ir import Const
from circlefuse.ops import vector
from circlefuse.rules.simplify import SIMPLIFY
from circlefuse.testing import applies, declines, tensor
from tests.rules.simplify.support import image, sharing, size_of, with_integers


# What a rule could take for its case, and the reason that it gives, if any.
def twice(x, axis):
    return ops.Concatenation((x, x), axis)


TRAPS = {
    "a dynamic dimension": (lambda: with_integers(size_of(image(-1), 0)), None),
    "two dynamic sizes": (
        lambda: sharing(
            lambda x: ops.Reshape(x, ops.Gather(ops.ShapeOf(x), vector((1, 0, 2)))).typed(x.type), tensor(-1, -1, 2)
        ),
        "more than one size",
    ),
    "a tile that repeats an axis": (lambda: ops.Mul(image(), ops.Tile(tensor(1, 2, 6, 2), vector((1, 2, 1, 1)))), None),
    "a concatenation that repeats an axis": (lambda: ops.Mul(image(), twice(tensor(1, 2, 6, 2), 1)), None),
    "a concatenation that gives the shape": (lambda: ops.Mul(tensor(1, 2), twice(tensor(1, 2), 0)), "smaller result"),
    "a tile that gives the shape": (
        lambda: ops.Mul(tensor(1, 2), ops.Tile(tensor(1, 2), vector((4, 1)))),
        "smaller result",
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_near_miss_is_left_alone(trap):
    make, reason = TRAPS[trap]
    declines(SIMPLIFY, make(), because=reason)


def test_a_mask_is_not_repeated_for_each_query_of_a_group():
    applies(SIMPLIFY, ops.Add(tensor(1, 3, 2, 8), twice(tensor(1, 1, 1, 8), 2)), leaving=[ops.Add])


def test_static_sizes_of_a_dynamic_batch_fold():
    x = image(-1)
    size = ops.Pack(tuple(ops.Mul(size_of(x, axis), Const(2)) for axis in (1, 2)))
    applies(SIMPLIFY, ops.ResizeNearestNeighbor(x, size), leaving=[ops.ResizeNearestNeighbor])
