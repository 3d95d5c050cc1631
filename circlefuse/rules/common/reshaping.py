"""Giving a value another shape, in the fewest ops."""

from circlefuse import ops
from circlefuse.ir import DYNAMIC, Const, Shape, Value, require
from circlefuse.ops.axes import at_rank
from circlefuse.rewrite import Match
from circlefuse.rules.common.sizes import take_size_arithmetic

PORTABLE_RANK = 4
"""Every kernel and delegate works on this many axes."""
DENSE_RANKS = range(2, PORTABLE_RANK + 1)
"""Every dense layer takes an input of these ranks."""


def in_shape(x: Value, shape: Shape) -> Value:
    """`x` in a shape that holds as many elements, with no op if none is needed.

    If several dimensions are dynamic, they must be those of `x`, in order.
    """
    own = x.type.shape
    if own == shape:
        return x
    require(0 not in shape)
    if isinstance(x, Const):
        return reshaped_constant(x, shape)
    if shape.count(DYNAMIC) <= 1:
        return ops.reshape(x, shape)
    if dropped := dropped_axes(own, shape):
        return ops.Squeeze(x, dropped)
    added = dropped_axes(shape, own)
    require(len(added) == 1)
    return ops.ExpandDims(x, Const(added[0]))


def unreshaped(value: Value, m: Match) -> Value:
    """The operand of the reshape that gives `value`, if one does."""
    if m.peek(value, ops.Reshaping) is None:
        return value
    reshaping = m.through(value, ops.Reshaping)
    take_size_arithmetic(reshaping.inputs[1:], m)
    return reshaping.x


def tiled(x: Value, shape: Shape) -> Value:
    """`x` broadcast to a shape, with a TILE only if that makes copies."""
    if x.type.shape == shape:
        return x
    own = at_rank(x.type.shape, len(shape))
    require(DYNAMIC not in (*own, *shape) and x.type.size)
    counts = tuple(size // old for size, old in zip(shape, own, strict=True))
    return in_shape(x, own) if own == shape else ops.Tile(in_shape(x, own), ops.vector(counts))


def has_known_shape(op: ops.Reshaping) -> bool:
    """Whether the result's type says all that the op does, so that `in_shape` can stand in for it."""
    dynamic = op.type.shape.count(DYNAMIC)
    return dynamic <= 1 or (not isinstance(op, ops.Reshape) and dynamic == op.x.type.shape.count(DYNAMIC))


def dropped_axes(longer: Shape, shorter: Shape) -> Shape:
    """The axes of size 1 without which one shape is the other; none if there are no such."""
    dropped, kept = [], 0
    for axis, size in enumerate(longer):
        if kept < len(shorter) and size == shorter[kept]:
            kept += 1
        elif size == 1:
            dropped.append(axis)
        else:
            return ()
    return tuple(dropped) if kept == len(shorter) else ()


def reshaped_constant(const: Const, shape: Shape) -> Const:
    """The same bytes where that is possible, so that weights which others read are not copied."""
    require(DYNAMIC not in shape)
    type, blob = const.type, const._blob
    if blob is None or blob.size != type.nbytes or const.is_packed or (type.quant and type.quant.per_channel):
        return const.reshaped(shape)
    return Const.in_blob(type.with_shape(shape), blob)
