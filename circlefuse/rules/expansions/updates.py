"""A block written into a tensor, as in a cache of keys or an assignment to a slice."""

from circlefuse import ops
from circlefuse.ir import INT32, Opaque, Value, integers, require
from circlefuse.ops.axes import at_rank, with_dim
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.reshaping import PORTABLE_RANK, in_shape

_updating = rule(exact=True, when=lambda op, _: op.kind == "DYNAMIC_UPDATE_SLICE")


@_updating
def update_to_concatenation(op: Opaque, m: Match) -> Value:
    """x[a:b] = y, with constant bounds  ⇒  concat(x[:a], y, x[b:]), along each axis that y does not span"""
    x, result, starts = _operands(op)
    shape, block = x.type.shape, result.type.shape
    # The kernel moves a block that sticks out back inside.
    corner = [min(max(start, 0), full - size) for start, full, size in zip(integers(starts), shape, block, strict=True)]
    for axis, full in enumerate(shape):

        def rest(start: int, end: int, axis: int = axis, sizes: tuple[int, ...] = result.type.shape) -> list[Value]:
            begin, size = (*[0] * axis, start, *corner[axis + 1 :]), with_dim(sizes, axis, end - start)
            return [ops.Slice(x, ops.vector(begin), ops.vector(size))] if start < end else []

        if block[axis] < full:
            result = ops.Concatenation((*rest(0, corner[axis]), result, *rest(corner[axis] + block[axis], full)), axis)
    return result


@_updating
def raise_update_rank(op: Opaque, m: Match) -> Value:
    """x[a:b] = y, at rank 3 or less  ⇒  the same at rank 4"""
    x, block, starts = _operands(op)
    require(x.type.rank < PORTABLE_RANK and starts.type.dtype is INT32)
    x, block = (in_shape(value, at_rank(value.type.shape, PORTABLE_RANK)) for value in (x, block))
    starts = ops.Concatenation((ops.vector((0,) * (PORTABLE_RANK - op.type.rank)), starts), 0)
    return in_shape(op.with_inputs([x, block, starts]).typed(x.type), op.type.shape)


def _operands(op: Opaque) -> tuple[Value, Value, Value]:
    require(len(op.input_tensors) == 3)
    x, block, starts = op.input_tensors
    require(x.type.is_static and block.type.is_static and block.type.size and x.type.quant == block.type.quant)
    require(starts.type.shape == (x.type.rank,) == (block.type.rank,))
    require(all(size <= full for size, full in zip(block.type.shape, x.type.shape, strict=True)))
    return x, block, starts
