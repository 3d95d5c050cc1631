"""Splits and concatenations for back ends that split only evenly, or take only a few parts."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from circlefuse.ir import Tensor, Value, require
from circlefuse.ops import Concatenation, Slice, Split, SplitV, vector
from circlefuse.ops.axes import with_dim
from circlefuse.rewrite import Match, Tag, rule

_MOST_PARTS = 5


@rule(exact=True, tags=Tag.TRADE_OFF)
def split_to_slices(op: Split | SplitV, m: Match) -> Mapping[Tensor, Value]:
    """split(x)  ⇒  a slice of x for each part

    XNNPACK has no SPLIT_V, and no SPLIT in more than four.
    """
    rank, axis = op.x.type.rank, op.cut_axis
    sizes = [type.shape[axis] for type in op.infer_all()]
    require(min(sizes) > 0, "a part is empty, or its size is dynamic")
    return {
        part: Slice(op.x, vector(with_dim((0,) * rank, axis, end - size)), vector(with_dim((-1,) * rank, axis, size)))
        for part, size, end in zip(m.root.outputs, sizes, accumulate(sizes), strict=True)
    }


@rule(exact=True, tags=Tag.TRADE_OFF | Tag.FITS_KERNELS)
def nest_concatenation(op: Concatenation, m: Match) -> Value:
    """concat(a, b, c, d, e, f)  ⇒  concat(a, b, c, d, concat(e, f))

    XNNPACK joins at most five parts.
    """
    require(len(op.parts) > _MOST_PARTS and all(part.type.quant == op.type.quant for part in op.parts))
    largest = max(range(len(op.parts)), key=lambda index: op.parts[index].type.size)
    if 2 * op.parts[largest].type.size < op.type.size:
        return nested(op.parts, op.axis)
    # An image between its borders is copied only once.
    groups = op.parts[:largest], op.parts[largest : largest + 1], op.parts[largest + 1 :]
    return Concatenation(tuple(nested(group, op.axis) for group in groups if group), op.axis)


def nested(parts: Sequence[Value], axis: int) -> Value:
    """The parts joined by concatenations of five at most. The first ones are copied the least often."""
    if len(parts) == 1:
        return parts[0]
    count = min(len(parts), _MOST_PARTS)
    ends = [len(parts) * index // count for index in range(count + 1)]
    return Concatenation(tuple(nested(parts[start:end], axis) for start, end in pairwise(ends)), axis)
