"""Blocks that are read, written, or moved to the batch."""

import numpy as np
import pytest

from circlefuse.ir import INT32, Const, Opaque, TensorType
from circlefuse.ops import BatchToSpace, Concatenation, Gather, Greater, Mean, Slice, SpaceToBatch, reshape, vector
from circlefuse.rules.expansions import updates
from circlefuse.rules.expansions.operands import cast
from circlefuse.targets.gpu import GPU
from circlefuse.targets.limits import constant_parameters
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import applies, declines, randn, tensor
from tests.rules.expansions.support import EXPAND, expands, lacking, run

MOVES = {
    "image": lambda: SpaceToBatch(tensor(2, 4, 7, 3), vector((2, 3)), Const(np.int32([[1, 1], [2, 0]]))),
    "sequence": lambda: SpaceToBatch(tensor(2, 7, 3), vector((3,)), Const(np.int32([[2, 0]]))),
    "image back": lambda: BatchToSpace(tensor(12, 3, 2, 3), vector((2, 3)), Const(np.int32([[1, 0], [2, 1]]))),
    "sequence back": lambda: BatchToSpace(tensor(6, 4, 3), vector((3,)), Const(np.int32([[0, 0]]))),
}


@pytest.mark.parametrize("encoding", ["float32", "int8"])
@pytest.mark.parametrize("name", MOVES)
def test_blocks_move_to_the_batch_and_back_at_rank_4(name, encoding):
    assert max(op.type.rank for op in expands(MOVES[name](), encoding=encoding).ops()) <= 4


def updated(x, block, starts):
    return Opaque((x, block, starts), "DYNAMIC_UPDATE_SLICE").typed(x.type)


@pytest.mark.parametrize(("starts", "slices"), [((0, 1, 2), 4), ((0, 0, 3), 2), ((1, -2, 9), 2)])
def test_a_block_at_a_constant_place_is_joined_with_what_lies_around_it(starts, slices):
    result = expands(updated(tensor(2, 5, 6), tensor(2, 2, 3), vector(starts)))
    assert sorted(op.kind for op in result.ops()) == [Concatenation.kind] * 2 + [Slice.kind] * slices


def test_a_block_at_a_computed_place_is_not_joined():
    y = updated(tensor(5, 6), tensor(2, 6), tensor(2, dtype=INT32))
    declines(updates.update_to_concatenation, y, target=lacking(y))


def test_a_gpu_writes_rows_at_rank_4():
    x, block = randn(5, 6), randn(2, 6)
    result = applies(EXPAND, updated(x, block, tensor(2, dtype=INT32)), target=GPU)
    assert np.array_equal(run(result, np.int32([2, 0])), np.concatenate([x.raw[:2], block.raw, x.raw[4:]]))


def test_a_slice_at_a_computed_place_is_gathered():
    x = tensor(5, 4, 6)
    row = cast(Greater(reshape(Mean(x, vector((0, 1, 2))), (1,)), Const(0.0)), INT32)
    y = Slice(x, Concatenation((row, vector((0, 3))), 0), vector((2, 4, 3))).typed(TensorType((2, 4, 3)))
    result, data = expands(y, target=GENERIC.refusing(constant_parameters)), np.abs(randn(5, 4, 6).raw)
    assert sum(isinstance(op, Gather) for op in result.ops()) == 2
    assert np.array_equal(run(result, data), data[1:3, :, 3:])
    assert np.array_equal(run(result, -data), -data[:2, :, 3:])
