"""Masks, pads, and operands in other forms."""

import numpy as np
import pytest

from circlefuse.ir import BOOL, INT32, Const, Opaque
from circlefuse.ops import (
    BroadcastTo,
    Cast,
    Concatenation,
    Equal,
    ExpandDims,
    Fill,
    Gather,
    Greater,
    Logistic,
    MirrorPad,
    MirrorPadMode,
    Mul,
    OneHot,
    Pad,
    Pow,
    ReduceMax,
    Reshape,
    ResizeNearestNeighbor,
    Select,
    SelectV2,
    Slice,
    Squeeze,
    StridedSlice,
    Sub,
    Tanh,
    vector,
)
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rules.expansions import pads
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import applies, declines, model_of, randn, tensor
from tests.edit.support import opaque
from tests.rules.expansions.support import EXPAND, expands, run, stays

EVERYTHING = PIPELINE.select()


def test_a_computed_scalar_becomes_a_vector():
    x = tensor(2, 8)
    largest = ReduceMax(x, vector((0, 1)))
    result = applies(EVERYTHING, [Mul(x, largest), Sub(largest, Const(2.0))], target="gpu")
    assert all(op.a.type.rank and op.b.type.rank for op in result.ops() if isinstance(op, Mul | Sub))


def test_a_tensor_on_both_sides_is_copied_once_and_for_all():
    x = Logistic(tensor(2, 8))
    applies(EVERYTHING, Pow(x, x), leaving=[Logistic, Reshape, Pow], target="gpu")
    declines(EVERYTHING, Sub(Tanh(x), Tanh(x)), because="same tensor on both sides", target="gpu")


def test_a_matrix_is_padded_at_rank_3():
    applies(EVERYTHING, Pad(tensor(-1, 8), Const([[0, 0], [1, 2]])), leaving=[Reshape, Pad, Reshape], target="gpu")


def test_wide_bounds_are_narrowed():
    y = Slice(tensor(1, 4, 8), Const(np.array([0, 1, 2])), Const(np.array([1, -1, 3])))
    applies(EXPAND, y, leaving=[Slice], target="gpu")


def test_other_reshapes_become_a_plain_one():
    x = tensor(1, 4, 8)
    old_style = opaque("RESHAPE", [x], x.type.with_shape((4, 8)), options="ReshapeOptions", new_shape=(4, 8))
    expands(old_style, [Reshape], target="circle")
    expands(Squeeze(x, (0,)), [Reshape])
    expands(ExpandDims(x, Const(1)), [Reshape])


def test_a_mask_is_moved_as_numbers():
    target = GENERIC.refusing(lambda op: "no" if op.inputs[0].type.dtype is BOOL and op.kind != "CAST" else None)
    y = BroadcastTo(tensor(1, 8, dtype=BOOL), vector((3, 8)))
    applies(EXPAND, y, leaving=[Cast, BroadcastTo, Greater], target=target)


@pytest.mark.parametrize(("kind", "count"), [("LOGICAL_AND", 2), ("LOGICAL_OR", 2), ("LOGICAL_NOT", 1)])
def test_logic_becomes_arithmetic(kind, count):
    operands = tuple(tensor(4, 8, dtype=BOOL) for _ in range(count))
    expands(Opaque(operands, kind).typed(operands[0].type))


def test_a_select_of_rows():
    expands(Select(tensor(8, dtype=BOOL), tensor(8, 8), tensor(8, 8)), [Reshape, SelectV2])


def test_one_hot():
    expands(OneHot(tensor(2, 3, dtype=INT32), Const(5), Const(2.0), Const(-1.0), 1), [Reshape, Equal, SelectV2])


def test_a_fill_and_a_lookup():
    expands(Fill(vector((2, 3)), tensor()), [BroadcastTo])
    table = randn(10, 4)
    expands(Opaque((tensor(3, dtype=INT32), table), "EMBEDDING_LOOKUP").typed(table.type.with_shape((3, 4))), [Gather])


def mirrored(width, mode=MirrorPadMode.REFLECT, height=12):
    return MirrorPad(tensor(1, height, 12, 4), Const([[0, 0], [width, 1], [0, 2], [0, 0]]), mode)


@pytest.mark.parametrize("mode", MirrorPadMode)
def test_a_mirror_pad(mode):
    expands(mirrored(2, mode), [Slice, Slice, Concatenation, Slice, Slice, Slice, Concatenation], encoding="int8")
    expands(mirrored(11, mode), [Gather, Gather])


def test_mirror_pads_that_are_not_sliced():
    stays(pads.mirror_pad_to_concatenation, mirrored(9), "more than 8 wide")
    stays(pads.mirror_pad_to_gather, mirrored(1, height=-1), "dynamic")


def test_a_reversal():
    x = tensor(3, 4)
    expands(Opaque((x, vector((-1,))), "REVERSE_V2").typed(x.type), [StridedSlice])


@pytest.mark.parametrize("half_pixel_centers", [False, True])
def test_a_resize_by_whole_factors(half_pixel_centers):
    x = tensor(1, 7, 5, 2)
    expands(ResizeNearestNeighbor(x, vector((21, 10)), half_pixel_centers=half_pixel_centers), [Gather, Gather])
    stays(pads.resize_to_gather, ResizeNearestNeighbor(x, vector((10, 10))), "their own ways")


def test_a_resize_whose_kernel_misses_the_start_of_a_block_stays():
    y = ResizeNearestNeighbor(tensor(1, 2, 1, 1), vector((82, 1)))
    assert run(model_of(y), np.float32([0, 1]).reshape(1, 2, 1, 1)).sum() == 40
    stays(pads.resize_to_gather, y, "their own ways")
