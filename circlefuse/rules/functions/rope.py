"""Rotary position embedding, for Circle."""

from typing import Annotated

import numpy as np

from circlefuse.ir import Const, Op, Value, require
from circlefuse.ops import Add, Concatenation, Mul, Rope, Slice, Split, StridedSlice, Sub, reshape
from circlefuse.ops.axes import normalized
from circlefuse.rewrite import Match
from circlefuse.rewrite.patterns import one_of, pattern, where
from circlefuse.rules.functions.spellings import Float, negated

_RANK = 4

_AlongLastAxis = Annotated[Concatenation, where(lambda op: normalized(op.axis, op.type.rank) == op.type.rank - 1)]


@pattern
def _rotate_half(x: Float, front: Value, back: Value, sin: Value, cos: Value, joined: _AlongLastAxis) -> Value:
    return Add(Mul(x, cos), Mul(joined.with_inputs([negated(back), front]), sin))


@_rotate_half.replace
def _fuse_rotate_half(x: Value, front: Value, back: Value, sin: Value, cos: Value, joined: Op, m: Match) -> Value:
    """x·cos + concat(−x₂, x₁)·sin  ⇒  rope(x, sin, cos)

    Where x₁ and x₂ are the halves of the last axis; also concat(x₁·cos − x₂·sin, x₂·cos + x₁·sin).
    Circle only, and only for tables of one position: kernels read no other.
    """
    require(_whole_of(front, back, m) is x)
    return Rope(x, _table(sin, x), _table(cos, x))


@pattern
def _rotate_pairs(front: Float, back: Value, sin: Value, cos: Value, joined: _AlongLastAxis) -> Value:
    return joined.with_inputs([Sub(Mul(front, cos), Mul(back, sin)), Add(Mul(back, cos), Mul(front, sin))])


@_rotate_pairs.replace
def _fuse_rotate_pairs(front: Value, back: Value, sin: Value, cos: Value, joined: Op, m: Match) -> Value:
    return Rope(_whole_of(front, back, m), _twice(_table(sin, front)), _twice(_table(cos, front)))


fuse_rope = one_of("fuse_rope", _fuse_rotate_half, _fuse_rotate_pairs)


def _whole_of(front: Value, back: Value, m: Match) -> Value:
    """The tensor whose last axis has these two halves."""
    x, other = _cut_from(front, 0, m), _cut_from(back, 1, m)
    require(x is other)
    require(x.type.rank == _RANK, f"ROPE needs rank {_RANK}")
    return x


def _cut_from(half: Value, which: int, m: Match) -> Value:
    cut = m.absorb(half, (Slice, StridedSlice, Split))
    assert isinstance(cut, Slice | StridedSlice | Split)
    *outer, width = cut.x.type.shape
    require(width > 0 and width % 2 == 0 and half.type.shape == (*outer, width // 2))
    if isinstance(cut, Split):
        require(cut.outputs[which] is half)
        return cut.x
    wanted = [*(range(size) for size in outer), range(which * width // 2, (which + 1) * width // 2)]
    require(len(cut.index) == len(wanted))
    for span, size, elements in zip(cut.index, cut.x.type.shape, wanted, strict=True):
        is_whole = span in (slice(0, None), slice(0, None, 1), slice(None, None, 1))
        require(isinstance(span, slice) and (range(size)[span] == elements if size > 0 else is_whole))
    return cut.x


def _table(table: Value, x: Value) -> Value:
    shape = (*[1] * (_RANK - 1), x.type.shape[-1])
    is_one_row = 0 < table.type.rank <= _RANK and table.type.shape == shape[-table.type.rank :]
    require(is_one_row, "ROPE kernels read the tables of one position only")
    if table.type.shape == shape:
        return table
    return table.reshaped(shape) if isinstance(table, Const) else reshape(table, shape)


def _twice(table: Value) -> Value:
    if isinstance(table, Const):
        return table.rearranged(lambda row: np.tile(row, 2))
    return Concatenation((table, table), _RANK - 1)
