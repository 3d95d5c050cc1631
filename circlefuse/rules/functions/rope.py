"""Rotary position embedding: as one op for Circle, and with fewer negations elsewhere."""

from typing import Annotated

import numpy as np

from circlefuse.ir import FLOAT32, Const, Op, Tensor, Value, require
from circlefuse.ops import Activation, Add, Concatenation, Mul, Rope, Slice, Split, StridedSlice, Sub, activation_of
from circlefuse.ops.axes import at_rank, normalized
from circlefuse.rewrite import Match, Replacement, follows, rule
from circlefuse.rewrite.patterns import one_of, pattern, where
from circlefuse.rules.common.affine import AFFINE_OPS, affine
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.common.selections import selection, whole_spans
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
    assert isinstance(half, Tensor)
    *outer, width = cut.x.type.shape
    require(width > 0 and width % 2 == 0 and half.type.shape == (*outer, width // 2))
    picked = selection(cut, cut.outputs.index(half))
    require(picked.spans == (*whole_spans(cut.x)[:-1], range(which * width // 2, (which + 1) * width // 2)))
    return cut.x


def _table(table: Value, x: Value) -> Value:
    shape = at_rank(x.type.shape[-1:], _RANK)
    require(at_rank(table.type.shape, _RANK) == shape, "ROPE kernels read the tables of one position only")
    return in_shape(table, shape)


def _twice(table: Value) -> Value:
    if isinstance(table, Const):
        return table.rearranged(lambda row: np.tile(row, 2))
    return Concatenation((table, table), _RANK - 1)


@rule(exact=True, activation=True, when=follows(Concatenation))
def hoist_rotary_sign(op: Mul, m: Match) -> Replacement:
    """concat(−a, b)·s  ⇒  concat(a, b)·(s·[−1, 1])

    In rotary embeddings one table of sines serves the queries and keys of every layer, so it takes the sign once.
    """
    joined, sines = (op.a, op.b) if _signs(op.a, m) else (op.b, op.a)
    signs = _signs(joined, m)
    require(signs and op.type.dtype is FLOAT32 and sines.type.shape[-1:] == (len(signs),))
    signed = Mul(sines, Const(signs))
    return {
        reader.outputs[0]: m.take(reader).with_inputs([_unsigned(operand, m), signed])
        for reader in m.readers(sines)
        for operand in reader.input_tensors
        if isinstance(reader, Mul) and operand is not sines and _signs(operand, m) == signs
    }


def _is_negation(value: Value, m: Match) -> bool:
    op = m.peek(value, AFFINE_OPS)
    if op is None or activation_of(op) is not Activation.NONE or not m.is_private(value):
        return False
    chain = m.attempt(lambda op, _: affine(op), op)
    return chain is not None and bool((chain.scale == -1).all()) and not chain.shift.any()


def _signs(joined: Value, m: Match) -> list[float]:
    """For each channel of a concatenation with one reader, −1 if its part is negated. Empty if none is."""
    concat = m.peek(joined, Concatenation)
    if concat is None or concat.joined_axis != concat.type.rank - 1 or not m.is_private(joined):
        return []
    signs = [-1.0 if _is_negation(part, m) else 1.0 for part in concat.parts]
    widths = [part.type.shape[-1] for part in concat.parts]
    return list(np.repeat(signs, widths)) if -1 in signs and min(widths) > 0 else []


def _unsigned(joined: Value, m: Match) -> Value:
    concat = m.absorb(joined, Concatenation)
    parts = [affine(m.absorb(part, Op)).x if _is_negation(part, m) else part for part in concat.parts]
    return concat.with_inputs(parts)
