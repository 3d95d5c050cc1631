"""A space-to-depth spelled out in slices, as in the first layer of YOLOv5 and YOLOX."""

from dataclasses import replace
from itertools import product

from circlefuse.ir import Array, Value, constant, require
from circlefuse.ops import Concatenation, Conv2D, Padding, StridedSlice
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.padding import pads_as_same
from circlefuse.rules.common.weights import sums_exactly

_LONGEST_CHAIN = 2  # one slice for the rows and one for the columns


@rule(needs=StridedSlice)
def fuse_space_to_depth(conv: Conv2D, m: Match) -> Value:
    """W∗concat(x[0::2, 0::2], x[1::2, 0::2], …)  ⇒  W′∗x, with stride 2

    The filter grows by the block size, and has the same weights in another order.
    """
    joined = m.peek(conv.x, Concatenation)
    require(joined and joined.joined_axis == 3 and all(m.peek(part, StridedSlice) for part in joined.parts))
    sources, picks = zip(*(_picked(part, m) for part in m.absorb(conv.x, Concatenation).parts), strict=True)
    x = sources[0]
    require(len(set(sources)) == 1 and x.type.quant == conv.x.type.quant)
    require(conv.groups == 1 and conv.dilation == (1, 1))
    _, height, width, channels = x.type.shape
    rows, columns = (span.step for span in picks[0])
    require(rows > 0 and columns > 0)
    require(height % rows == width % columns == 0 and rows * columns == len(picks))
    phases = [(range(i, height, rows), range(j, width, columns)) for i, j in product(range(rows), range(columns))]
    require(all(phase in picks for phase in phases))
    outputs, (down, across) = conv.out_channels, conv.kernel

    def spread(filter: Array) -> Array:
        by_phase = filter.reshape(outputs, down, across, -1, channels)[:, :, :, [picks.index(p) for p in phases]]
        by_block = by_phase.reshape(outputs, down, across, rows, columns, channels)
        return by_block.swapaxes(2, 3).reshape(outputs, down * rows, across * columns, channels)

    stride = conv.stride[0] * rows, conv.stride[1] * columns
    wide = replace(conv, x=x, weights=constant(conv.weights).rearranged(spread), stride=stride)
    if conv.padding is Padding.SAME:
        for old, new, block in zip(conv.windows, wide.windows, (rows, columns), strict=True):
            before, after = old.pads
            require(pads_as_same(new, (before * block, after * block)), "SAME padding would give other windows")
    m.exact = sums_exactly(conv)
    return wide


def _picked(part: Value, m: Match) -> tuple[Value, tuple[range, range]]:
    """The image that `part` is sliced from, and the rows and columns that it takes."""
    indices: list[list[slice]] = []
    for op in m.path(part, StridedSlice, longest=_LONGEST_CHAIN):
        m.through(part, StridedSlice)
        spans = [span for span in op.index if isinstance(span, slice)]
        require(len(spans) == len(op.index) == 4 and min(op.x.type.shape[1:]) > 0)
        require(op.cuts.keys() <= {1, 2})
        indices.append(spans)
        part = op.x
    rows, columns = map(range, part.type.shape[1:3])
    for spans in reversed(indices):
        rows, columns = rows[spans[1]], columns[spans[2]]
    return part, (rows, columns)
