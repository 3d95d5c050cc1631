"""Copies made for an op that broadcasts anyway."""

from circlefuse import ops
from circlefuse.analysis.dimensions import sizes_of
from circlefuse.ir import INT16, Value, integers, require
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rules.common.readers import broadcast_by_readers
from circlefuse.rules.common.sizes import shape_values

_Copying = ops.Tile | ops.BroadcastTo | ops.Fill | ops.Concatenation


@rule(exact=True)
def remove_broadcast(op: _Copying, m: Match) -> Replacement:
    """f(x, broadcast(y))  ⇒  f(x, y)

    For BROADCAST_TO, FILL, and a TILE or concat(y, y) along axes of size 1, where x alone gives the result its shape.
    """
    original = _original(op)
    require(original.type.quant == op.type.quant and op.type.dtype is not INT16)  # some int16 kernels cannot
    if isinstance(op, ops.Tile | ops.Concatenation) or op.type.is_static:
        return broadcast_by_readers(op, original, m)
    wanted = tuple(shape_values([op.shape], m).of(op.shape).sizes())
    return broadcast_by_readers(op, original, m, lambda other: sizes_of(other, m.graph) == wanted)


def _original(op: _Copying) -> Value:
    """The value whose broadcast the op's result is."""
    if isinstance(op, ops.Concatenation):
        part, *others = op.parts
        require(set(others) == {part} and part.type.shape[op.joined_axis] == 1)
        return part
    if isinstance(op, ops.Tile):
        require(all(n == 1 or size == 1 for size, n in zip(op.x.type.shape, integers(op.multiples), strict=True)))
    return op.value if isinstance(op, ops.Fill) else op.x
