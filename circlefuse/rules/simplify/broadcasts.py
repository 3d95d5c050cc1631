"""Copies made for an op that broadcasts anyway."""

from circlefuse import ops
from circlefuse.analysis.dimensions import sizes_of
from circlefuse.ir import INT16, Op, Tensor, Value, integers, require
from circlefuse.ir.types import broadcast_shapes
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rules.common.readers import bypassing, substituted
from circlefuse.rules.common.reshaping import PORTABLE_RANK
from circlefuse.rules.common.sizes import shape_values

_Copying = ops.Tile | ops.BroadcastTo | ops.Fill | ops.Concatenation


@rule(exact=True)
def remove_broadcast(op: _Copying, m: Match) -> Replacement:
    """f(x, broadcast(y))  ⇒  f(x, y)

    For BROADCAST_TO, FILL, and a TILE or concat(y, y) along axes of size 1, where x alone gives the result its shape.
    """
    copies, original = op.outputs[0], _original(op)
    require(original.type.quant == op.type.quant and op.type.dtype is not INT16)  # some int16 kernels cannot

    def direct(reader: Op) -> Value:
        require(isinstance(reader, ops.Binary | ops.SelectV2) and not isinstance(reader, ops.Prelu))
        require(reader.type.rank <= PORTABLE_RANK)
        others = [tensor for tensor in reader.input_tensors if tensor is not copies]
        require(_keeps_shape(op, original, others, reader, m), f"{reader.name} would have a smaller result")
        return substituted(reader, {copies: original})

    return bypassing(op, m, direct)


def _original(op: _Copying) -> Value:
    """The value whose broadcast the op's result is."""
    if isinstance(op, ops.Concatenation):
        part, *others = op.parts
        require(set(others) == {part} and part.type.shape[op.joined_axis] == 1)
        return part
    if isinstance(op, ops.Tile):
        require(all(n == 1 or size == 1 for size, n in zip(op.x.type.shape, integers(op.multiples), strict=True)))
    return op.value if isinstance(op, ops.Fill) else op.x


def _keeps_shape(op: _Copying, original: Value, others: list[Tensor], reader: Op, m: Match) -> bool:
    if isinstance(op, ops.Tile | ops.Concatenation) or op.type.is_static:
        shape = original.type.shape
        for other in others:
            shape = broadcast_shapes(shape, other.type.shape)
        return shape == reader.type.shape
    wanted = tuple(shape_values([op.shape], m).of(op.shape).sizes())
    return any(sizes_of(other, m.graph) == wanted for other in others)
