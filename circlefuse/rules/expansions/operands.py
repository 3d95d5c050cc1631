"""An op as it is, on operands in a form that the target takes."""

from dataclasses import replace

import numpy as np

from circlefuse import ops
from circlefuse.ir import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    AxisMove,
    Const,
    DType,
    Op,
    Shape,
    TensorType,
    Value,
    constant,
    require,
)
from circlefuse.ops.axes import at_rank
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.readers import substituted
from circlefuse.rules.common.reshaping import PORTABLE_RANK, in_shape, tiled

_Broadcasting = ops.Binary | ops.SelectV2
_MIRRORED: dict[type[Op], type[ops.Comparison]] = {
    ops.Less: ops.Greater,
    ops.LessEqual: ops.GreaterEqual,
    ops.Greater: ops.Less,
    ops.GreaterEqual: ops.LessEqual,
}


@rule(exact=True)
def scalars_to_vectors(op: ops.Binary, m: Match) -> Value:
    """f(x, s), with s a computed scalar  ⇒  f(x, reshape(s, [1]))"""
    require(any(not x.type.shape and not isinstance(x, Const) for x in (op.a, op.b)))
    operands = [in_shape(x, x.type.shape or (1,)) for x in (op.a, op.b)]
    return in_shape(op.with_inputs(operands).typed(op.type.with_shape(op.type.shape or (1,))), op.type.shape)


@rule(exact=True)
def copy_repeated_operand(op: ops.Binary | ops.BatchMatMul, m: Match) -> Value:
    """f(x, x)  ⇒  f(x, a copy of x)"""
    require(op.a is op.b and not isinstance(op.a, Const))
    return replace(op, b=ops.reshape(op.a, op.a.type.shape))


@rule(exact=True)
def mirror_comparison(op: ops.Less | ops.LessEqual | ops.Greater | ops.GreaterEqual, m: Match) -> Value:
    """c < x, with c constant  ⇒  x > c"""
    require(isinstance(op.a, Const) and not isinstance(op.b, Const))
    return _MIRRORED[type(op)](op.b, op.a)


@rule(exact=True)
def add_leading_axes(op: ops.Padded | ops.Slice | ops.StridedSlice | ops.Softmax | _Broadcasting, m: Match) -> Value:
    """f(x), at rank 3 or less  ⇒  reshape(f(x at rank 4))

    A GPU reads the first axis as the batch, and does less along that one.
    """
    axes = op.axis_map()
    require(op.type.rank == axes.rank < PORTABLE_RANK)
    move = _Prefixed(PORTABLE_RANK - axes.rank)
    raised = op.with_axes([_at_rank(x, PORTABLE_RANK) for x in axes.operands], move, move)
    return in_shape(raised.typed(op.type.with_shape(move.shape(op.type.shape))), op.type.shape)


@rule(exact=True)
def align_ranks(op: _Broadcasting, m: Match) -> Value:
    """f(x, y), with y of lower rank  ⇒  f(x, y with leading axes of size 1)"""
    operands = [_at_rank(x, op.type.rank) for x in op.data_operands]
    require(any(new is not old for new, old in zip(operands, op.data_operands, strict=True)))
    return op.with_inputs(operands)


@rule(exact=True)
def tile_operands(op: _Broadcasting, m: Match) -> Value:
    """f(x, y), with x broadcast  ⇒  f(tile(x), y)

    For the computed operands of a binary op, and the branches of a SELECT_V2.
    """

    def whole(x: Value) -> Value:
        if isinstance(x, Const) and isinstance(op, ops.Binary):
            return x
        return in_shape(x, ()) if isinstance(x, Const) and x.type.size == 1 else tiled(x, op.type.shape)

    a, b = whole(op.a), whole(op.b)
    require(a is not op.a or b is not op.b)
    return replace(op, a=a, b=b)


@rule(exact=True, when=lambda op, _: any(map(_is_decoded, op.inputs)))
def widen_constants(op: Op, m: Match) -> Value:
    """f(x, dequantize(c))  ⇒  f(x, c in float32)

    For an op that cannot read a constant through its DEQUANTIZE, though others can.
    """
    require(len(op.outputs) == 1 and not isinstance(op, ops.Composite))
    narrow = [constant(value) for value in op.input_tensors if _is_decoded(value)]
    return substituted(op, {const: Const.from_raw(const.rounded_values.astype(np.float32)) for const in narrow})


@rule(exact=True)
def narrow_slice_bounds(op: ops.Slice, m: Match) -> Value:
    """slice(x, int64 bounds)  ⇒  slice(x, int32 bounds)"""
    require(op.begin.type.dtype is INT64)
    begin = tuple(span.start for span in op.index)
    require(0 <= min(begin, default=0) <= max(begin, default=0) <= INT32.limits[1])
    return ops.Slice(op.x, ops.vector(begin), ops.vector(op.type.shape))


@rule(exact=True)
def give_reshape_its_shape(op: ops.Reshape, m: Match) -> Value:
    """reshape(x), with the shape as an option  ⇒  reshape(x, shape)"""
    require(op.shape is None)
    return ops.reshape(op.x, op.type.shape)


@rule(exact=True)
def spread_slopes(op: ops.Prelu, m: Match) -> Value:
    """prelu(x, one slope)  ⇒  prelu(x, that slope for each channel)"""
    slopes, channels = constant(op.b), op.type.shape[-1:]
    require(op.type.shape == op.a.type.shape and slopes.type.size == 1 < min(channels, default=0))
    return replace(op, b=slopes.rearranged(lambda slope: np.broadcast_to(slope.reshape(1), channels)))


@rule(exact=True, when=lambda op, _: op.type.dtype is BOOL)
def move_mask_as_numbers(op: ops.Movement | ops.Concatenation | ops.Pack, m: Match) -> Value:
    """f(mask), where f only moves elements  ⇒  f(float(mask)) > 0"""
    require(len(op.outputs) == 1)
    numbers = {x: cast(x, FLOAT32) for x in op.data_operands}
    return as_mask(op.with_inputs([x and numbers.get(x, x) for x in op.inputs]).typed(TensorType(op.type.shape)))


def cast(x: Value, dtype: DType) -> Value:
    if x.type.dtype is dtype:
        return x
    if isinstance(x, Const):
        return Const(x.raw.astype(dtype.numpy))
    return ops.Cast(x, x.type.dtype, dtype).typed(TensorType(x.type.shape, dtype))


def as_mask(numbers: Value) -> Value:
    return ops.Greater(numbers, Const(0.0))


def _at_rank(x: Value, rank: int) -> Value:
    """A constant scalar suits every kernel as it is."""
    return x if isinstance(x, Const) and not x.type.rank else in_shape(x, at_rank(x.type.shape, rank))


def _is_decoded(value: Value | None) -> bool:
    return isinstance(value, Const) and value.source is not None and value.type.dtype is FLOAT32


class _Prefixed(AxisMove):
    """Some axes of size 1 come first."""

    def __init__(self, count: int) -> None:
        self._count = count

    def shape(self, shape: Shape) -> Shape:
        return at_rank(shape, len(shape) + self._count)

    def axes(self, axes: Shape) -> Shape:
        return tuple(axis + self._count for axis in axes)
