"""Ops on images that exporters spell in tensors of rank 5 or 6."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from circlefuse import ops
from circlefuse.ir import DYNAMIC, Array, Const, Decline, Op, Shape, Value, require
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.weights import with_outputs
from circlefuse.rules.rank.merging import has_high_rank

_MOVES = ops.Reshaping, ops.Transpose, ops.Tile, ops.BroadcastTo, ops.Pack, ops.Concatenation
_MOST_ELEMENTS = 1 << 25


@rule(exact=True, when=lambda op, _: op.type.rank == 4 and has_high_rank(op))
def fuse_pixel_moves(op: ops.Reshape, m: Match) -> Value:
    """reshape(transpose(reshape(x)))  ⇒  depth_to_space(x), or space_to_depth(x)

    Also reshape(pack(x, x))  ⇒  resize_nearest(x). Any chain of reshapes, transposes and copies is known by where
    it puts each element. PyTorch's pixel shuffle orders the channels otherwise, which the convolution before it
    takes over, or else a GATHER.
    """
    chain = list(m.path(op.outputs[0], _MOVES, via=lambda move: move.data_operands[0]))
    for length in range(len(chain), 1, -1):
        if (fused := m.attempt(_fused, chain[:length])) is not None:
            return fused
    raise Decline


def _fused(chain: Sequence[Op], m: Match) -> Value:
    """The chain starts with the last op."""
    x, y = chain[-1].data_operands[0], chain[0].type
    require(x.type.rank == 4 and x.type.is_real and x.type.shape[0] == y.shape[0] and 0 < y.size <= _MOST_ELEMENTS)
    for op in chain:
        (source, *others) = op.data_operands
        require(_dynamic_axes(op) == _dynamic_axes(x) in ([], [0]) and source.type.quant == op.type.quant)
        require(all(other is source for other in others))
        require(op.type.size == source.type.size or not isinstance(op, ops.Reshaping))  # it regroups the batch
    for op in chain[1:]:
        m.take(op)
    # Each op below is checked against the chain on an image whose elements are numbered in order.
    # Two images stand for a dynamic batch, so that a chain which mixes them fails.
    shape = [2 if size == DYNAMIC else size for size in x.type.shape]
    numbers = moved = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    for op in reversed(chain):
        moved = op.evaluate(*[moved] * len(op.data_operands))
    if moved.size > numbers.size:
        return _resize(x, numbers, moved)
    return _depth_to_space(x, numbers, moved, m) if y.shape[3] < x.type.shape[3] else _space_to_depth(x, numbers, moved)


def _dynamic_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.type.shape) if size == DYNAMIC]


def _resize(x: Value, numbers: Array, moved: Array) -> Value:
    down, across = (moved.shape[axis] // numbers.shape[axis] for axis in (1, 2))
    require(np.array_equal(moved, numbers.repeat(down, 1).repeat(across, 2)))
    # Kernels multiply by the rounded reciprocal of the factor, which can miss the first pixel of a block.
    is_rounded = (down * across).bit_count() > 1
    return ops.ResizeNearestNeighbor(x, ops.vector(moved.shape[1:3]), half_pixel_centers=is_rounded).typed(
        x.type.with_shape((x.type.shape[0], *moved.shape[1:]))
    )


def _depth_to_space(x: Value, numbers: Array, moved: Array, m: Match) -> Value:
    block = _block_size(numbers.shape, moved.shape)
    order = moved[0, :block, :block].ravel()
    require(order.max() < len(order))
    require(np.array_equal(moved, ops.DepthToSpace(x, block).evaluate(numbers[..., order])))
    if not _is_sorted(order):
        x = m.attempt(partial(_with_channels_reordered, order), x) or ops.Gather(x, Const(order), 3)
    return ops.DepthToSpace(x, block)


def _space_to_depth(x: Value, numbers: Array, moved: Array) -> Value:
    y = ops.SpaceToDepth(x, _block_size(moved.shape, numbers.shape))
    order = moved[0, 0, 0].argsort().argsort().astype(np.int32)
    require(np.array_equal(moved, y.evaluate(numbers)[..., order]))
    return y if _is_sorted(order) else ops.Gather(y, Const(order), 3)


def _block_size(small: Shape, large: Shape) -> int:
    block = large[1] // small[1]
    require(block > 1 and large[1:3] == (small[1] * block, small[2] * block))
    return block


def _is_sorted(order: Array) -> bool:
    return bool((np.diff(order) > 0).all())


def _with_channels_reordered(order: Array, x: Value, m: Match) -> Value:
    conv = m.peek(x, ops.Conv2D)
    if conv is None or conv.groups > 1 or not m.is_private(x):
        raise Decline
    return with_outputs(m.take(conv), lambda array: array[order]).typed(conv.type)
