"""Int64 as int32."""

import numpy as np
import pytest

from circlefuse import ops
from circlefuse.analysis.integer_ranges import integer_ranges
from circlefuse.ir import BOOL, FLOAT32, INT32, INT64, Const
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.testing import applies, declines, randn, tensor
from circlefuse.testing.graphs import model_of
from tests.rules.simplify.support import cast

NARROW = PIPELINE.select(only=["narrow_to_int32", "merge_casts"])


def wide(values):
    return Const(np.array(values, np.int64))


def ids():
    return tensor(6, dtype=INT64)


def best():
    return ops.ArgMax(tensor(6, 10), Const(1), INT64)


def looked_up(indices):
    return ops.Gather(randn(50, 4), indices)


def wrapped_by_mask(x):
    return ops.Add(x, ops.Mul(cast(ops.Less(x, wide(0)), INT64), wide(50)))


def wrapped_by_select(x):
    return ops.SelectV2(ops.Less(x, wide(0)), ops.Add(x, wide(50)), x)


def positions(mask):
    return ops.Cumsum(cast(mask, INT64), Const(0))


def wide_ops(model):
    return [op.kind for op in model.ops() if any(t.type.dtype is INT64 for t in (*op.input_tensors, *op.outputs))]


# Each with the number of casts that must stay, at the inputs and outputs.
NARROWED = {
    "arg-max as an index": (lambda: looked_up(cast(best(), INT32)), 0),
    "arithmetic on it": (lambda: cast(ops.Sub(ops.Mul(best(), wide(1000)), wide(7)), FLOAT32), 0),
    "arg-max as an output": (best, 1),
    "ids": (lambda: looked_up(ops.reshape(ids(), (2, 3))), 1),
    "ids wrapped by a mask": (lambda: looked_up(wrapped_by_mask(ids())), 1),
    "ids wrapped by a select": (lambda: looked_up(wrapped_by_select(ids())), 1),
    "widened ids": (lambda: looked_up(wrapped_by_select(cast(tensor(6, dtype=INT32), INT64))), 0),
    "positions from a mask": (lambda: cast(positions(tensor(6, dtype=BOOL)), FLOAT32), 0),
}


@pytest.mark.parametrize("name", NARROWED)
def test_what_fits_is_narrowed(name):
    make, casts = NARROWED[name]
    assert wide_ops(applies(NARROW, make(), target="gpu")) == ["CAST"] * casts


def test_int64_constants_that_size_a_result_are_narrowed():
    applies(NARROW, ops.Pad(tensor(1, 3, 4), wide([[0, 0], [1, 2], [0, 1]])), leaving=[ops.Pad], target="tflm")


KEPT = {
    "an input of any size": lambda: ops.Add(ids(), wide(1)),
    "a product beyond int32": lambda: cast(ops.Mul(cast(tensor(6, dtype=INT32), INT64), wide(3)), FLOAT32),
    "a hash of an input": lambda: looked_up(cast(ops.FloorMod(ids(), wide(50)), INT32)),
    "an input that is clamped": lambda: looked_up(cast(ops.Add(ids(), wide(1), ops.Activation.RELU6), INT32)),
    "an input of which a part indexes": lambda: looked_up(cast(ops.Slice(ids(), Const([0]), Const([2])), INT32)),
    "the difference of two inputs": lambda: looked_up(cast(ops.Sub(ids(), ids()), INT32)),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_may_not_fit_stays(name):
    declines(NARROW, KEPT[name](), target="gpu")


def test_an_index_bounds_only_what_it_determines():
    graph = model_of([looked_up(wrapped_by_mask(ids())), looked_up(ops.Minimum(ids(), wide(49)))]).graphs[0]
    wrapped, clamped = map(integer_ranges(graph), graph.inputs)
    assert -51 < wrapped.low <= -50
    assert 49 <= wrapped.high < 51
    assert clamped.high > INT32.limits[1]


def test_a_target_with_int64_keeps_it():
    declines(NARROW, looked_up(best()), target="xnnpack")
