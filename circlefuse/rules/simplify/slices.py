"""Slices, splits and gathers."""

import math
from collections.abc import Sequence

import numpy as np

from circlefuse import ops
from circlefuse.ir import Const, Decline, Op, Tensor, Value, require
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.common.readers import bypassing
from circlefuse.rules.common.reshaping import PORTABLE_RANK, in_shape
from circlefuse.rules.common.selections import Selection, Slicing, Splitting, drops_axes, selection

_MOST_SIBLINGS = 1024
_MOST_DELEGATED_PIECES = 4


@rule(exact=True)
def slice_to_reshape(op: Slicing | Splitting, m: Match) -> Value:
    """x[:]  ⇒  x, or reshape(x)

    For a slice, gather, split or unpack that takes every element in order.
    """
    require(len(op.outputs) == 1 and op.type.size == op.x.type.size)
    picked = selection(op)
    require(not picked.cut_axes)
    return picked.built()


@rule(exact=True)
def gather_to_slice(op: ops.Gather | ops.GatherNd, m: Match) -> Value:
    """x[[a, a + 1, …, b]]  ⇒  x[a : b + 1]

    Where the target finds a slice cheaper.
    """
    picked = selection(op)
    require(picked.is_contiguous)
    return picked.built()


@rule(exact=True)
def gather_nd_to_gather(op: ops.GatherNd, m: Match) -> Value:
    """gather_nd(x, reshape(i, […, 1]))  ⇒  gather(x, i)"""
    indices = m.absorb(op.indices, ops.Reshaping).x
    require(op.indices.type.shape == (*indices.type.shape, 1) and indices.type.is_static)
    return ops.Gather(op.x, indices)


@rule(exact=True)
def merge_slices(op: Slicing, m: Match) -> Replacement:
    """x[a][b]  ⇒  x[a∘b]"""

    def composed(reader: Op) -> Value:
        if not isinstance(reader, Slicing) or reader.x is not op.outputs[0]:
            raise Decline
        return selection(reader).within(selection(op)).built(may_shrink=drops_axes(op) or drops_axes(reader))

    return bypassing(op, m, composed)


@rule(exact=True)
def split_to_slice(op: Splitting, m: Match) -> Replacement:
    """split(x)[i], the only piece that is read  ⇒  a slice of x"""
    read = [i for i, piece in enumerate(op.outputs) if m.readers(piece) or piece in m.graph.exposed]
    require(len(read) == 1 < len(op.outputs))
    return {op.outputs[read[0]]: selection(op, read[0]).built(may_shrink=drops_axes(op))}


@rule(exact=True)
def slices_to_split(op: Slicing, m: Match) -> Replacement:
    """x[:n], x[n:2n], …  ⇒  split(x), or unpack(x)

    XNNPACK takes a SPLIT of up to four pieces and no UNPACK, so slices that it takes are left alone otherwise.
    """
    require(1 < len(m.readers(op.x)) <= _MOST_SIBLINGS)
    first = selection(op)
    require(len(first.cut_axes) == 1 and first.is_contiguous and _is_splittable(op.x))
    (axis,) = first.cut_axes
    width, length = len(first.spans[axis]), op.x.type.shape[axis]
    require(first.spans[axis].start == 0 and length % width == 0 and length // width <= len(m.readers(op.x)))
    siblings = _selections_of(op.x, m)
    wanted = [first.with_span(axis, range(start, start + width)) for start in range(0, length, width)]
    require(all(piece in siblings for piece in wanted))
    split: Op
    if first.shape == first.lengths:
        require(len(wanted) <= _MOST_DELEGATED_PIECES, "delegates take these slices, but not a split into so many")
        split = ops.Split(Const(np.int32(axis)), op.x, len(wanted))
    else:
        split = ops.Unpack(op.x, len(wanted), axis)
        require(width == 1 and split.type.shape == first.shape)
    return {siblings[piece]: split.result(index) for index, piece in enumerate(wanted)}


@rule(exact=True)
def reshape_before_split(op: ops.Split | ops.Unpack, m: Match) -> Replacement:
    """reshape(split(x)[i]), for every i  ⇒  split(reshape(x))[i]"""
    reshapes = [_only_reshape_of(piece, m) for piece in op.outputs]
    shape = reshapes[0].type.shape
    require(len(reshapes) > 1 and all(other.type.shape == shape for other in reshapes) and op.x.type.is_static)
    (axis,) = selection(op).cut_axes
    rows = math.prod(op.x.type.shape[:axis])
    new_axis = _axis_after(rows, shape)
    joined = (*shape[:new_axis], shape[new_axis] * len(reshapes), *shape[new_axis + 1 :])
    require(_is_splittable(op.x) and len(shape) <= max(op.x.type.rank, PORTABLE_RANK))
    m.take(op)
    split = ops.Split(Const(np.int32(new_axis)), in_shape(op.x, joined), len(reshapes))
    return {reshape.outputs[0]: split.result(index) for index, reshape in enumerate(reshapes)}


def _is_splittable(x: Value) -> bool:
    """SPLIT and UNPACK have kernels for fewer types than the slices do."""
    return x.type.dtype.name in ("FLOAT32", "INT8", "UINT8", "INT16", "INT32")


def _selections_of(x: Value, m: Match) -> dict[Selection, Tensor]:
    found = {}
    for reader in m.readers(x):
        if isinstance(reader, Slicing) and reader.x is x and is_rewritable(reader):
            try:
                found[selection(reader)] = reader.outputs[0]
            except Decline:
                continue
    return found


def _only_reshape_of(piece: Tensor, m: Match) -> Op:
    require(m.is_private(piece))
    (reader,) = m.readers(piece)
    require(isinstance(reader, ops.Reshaping) and reader.x is piece and reader.type.is_static and is_rewritable(reader))
    return reader


def _axis_after(rows: int, shape: Sequence[int]) -> int:
    """The last axis before which a tensor of this shape has so many elements."""
    axes = [axis for axis in range(len(shape)) if math.prod(shape[:axis]) == rows]
    require(axes)
    return axes[-1]
