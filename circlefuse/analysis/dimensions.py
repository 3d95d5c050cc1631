"""Which dynamic dimensions are equal in every run."""

from typing import NamedTuple, TypeAlias

from circlefuse import ops
from circlefuse.ir import DYNAMIC, Decline, Graph, Op, Tensor, Use, Value
from circlefuse.ir.op import ILL_FORMED

_FURTHEST = 64


class Dimension(NamedTuple):
    """A dynamic size, named by the earliest tensor known to have it. Equal ones are equal in every run."""

    tensor: Value
    axis: int


Size: TypeAlias = int | Dimension


def sizes_of(value: Value, graph: Graph | None) -> tuple[Size, ...]:
    """The shape of `value`, with its dynamic dimensions named."""
    sizes = enumerate(value.type.shape)
    return tuple(_earliest(Dimension(value, axis), graph) if size == DYNAMIC else size for axis, size in sizes)


def pure_producer(value: Value | None, graph: Graph | None) -> Op | None:
    """The op that computes `value`, unless it has an effect or a tensor of unknown rank."""
    op = graph.producer(value) if graph is not None and isinstance(value, Tensor) else None
    return op if op and not op.has_effect and op.is_ranked else None


def _earliest(dimension: Dimension, graph: Graph | None) -> Dimension:
    for _ in range(_FURTHEST):
        op = pure_producer(dimension.tensor, graph)
        earlier = None if op is None else _inherited(op, dimension.axis)
        if earlier is None:
            break
        dimension = earlier
    return dimension


def _inherited(op: Op, axis: int) -> Dimension | None:
    """The dimension of an operand that this one of the result always equals."""
    if isinstance(op, ops.Reshaping | ops.FullyConnected):  # the number of elements may tell, where axes regroup
        before, after = op.x.type, op.type
        rest = after.size if isinstance(op, ops.Reshaping) else op.weights.type.shape[1] * (axis == 0)
        if before.shape.count(DYNAMIC) == after.shape.count(DYNAMIC) == 1 and before.size == rest > 0:
            return Dimension(op.x, before.shape.index(DYNAMIC))
    try:
        axis_map = op.axis_map()
    except (Decline, *ILL_FORMED):
        return None
    kept = [each.operands[0] for each in axis_map.axes if each.results == (axis,) and each.use is Use.KEPT]
    aligned = dict.fromkeys(Dimension(x, old + x.type.rank - axis_map.rank) for old in kept for x in axis_map.operands)
    wide = [d for d in aligned if d.axis >= 0 and d.tensor.type.shape[d.axis] != 1]
    # Of two dynamic sizes either may be the 1 that is broadcast, but a concatenation does not broadcast.
    return wide[0] if len(wide) == 1 or (wide and isinstance(op, ops.Concatenation)) else None
