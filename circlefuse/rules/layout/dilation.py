"""Dilated convolutions that TensorFlow has spelled out."""

from dataclasses import replace

import numpy as np

from circlefuse.ir import DYNAMIC, Decline, Op, Value, integers, require
from circlefuse.ops import (
    BatchToSpace,
    Convolution,
    ExpandDims,
    Padding,
    Pair,
    Reshape,
    Reshaping,
    SpaceToBatch,
    Squeeze,
    vector,
)
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.padding import padded, pads_as_same
from circlefuse.rules.common.sizes import shape_values
from circlefuse.rules.common.weights import sums_exactly


@rule
def fuse_dilated_conv(op: BatchToSpace, m: Match) -> Value:
    """batch_to_space(W∗space_to_batch(x))  ⇒  W∗x, dilated

    In one dimension or two, and also where the paddings are computed from a dynamic size.
    """
    squeeze = m.absorb(op.x, Reshaping) if op.type.rank == 3 else None
    conv = m.absorb((squeeze or op).x, Convolution, activation=True)
    expand = m.through(conv.x, Reshaping) if squeeze else None
    spread = m.through((expand or conv).x, SpaceToBatch)  # a gated block has two convolutions of it
    blocks = integers(spread.block_shape)
    require(blocks == integers(op.block_shape), "the block shapes differ")
    require(conv.stride == (1, 1), f"{conv.name} has a stride")
    require(len(blocks) == op.type.rank - 2 == spread.type.rank - 2)
    spare = _spare_axis(conv, expand, squeeze) if expand and squeeze else None
    axes = [axis for axis in (0, 1) if axis + 1 != spare]

    dilation, amounts = list(conv.dilation), list[Pair]()
    uncropped = _uncropped(spread, op, m)
    for axis, block, (before, after) in zip(axes, blocks, uncropped, strict=True):
        own_before, own_after = conv.windows[axis].pads
        dilation[axis] *= block
        amounts.append((before + own_before * block, after + own_after * block))
    require(min(map(min, amounts)) >= 0, "more is cropped than was padded")

    def dilated(x: Value, padding: Padding) -> Convolution:
        image = x if spare is None else ExpandDims(x, vector((spare,)))
        return replace(conv, x=image, padding=padding, dilation=(dilation[0], dilation[1]))

    result = dilated(spread.x, Padding.SAME)
    if not all(pads_as_same(result.windows[axis], pair) for axis, pair in zip(axes, amounts, strict=True)):
        result = dilated(padded(spread.x, [(0, 0), *amounts, (0, 0)]), Padding.VALID)
    m.exact = sums_exactly(conv)
    result = result.typed(result.type.with_quant(conv.type.quant))
    return result if spare is None else Squeeze(result, (spare,))


def _uncropped(spread: SpaceToBatch, gather: BatchToSpace, m: Match) -> list[list[int]]:
    """The paddings less the crops, in which all that depends on the input must cancel."""
    values = shape_values([spread.paddings, gather.crops], m)
    added, cut = values.of(spread.paddings), values.of(gather.crops)
    cancels = all(np.array_equal(added.terms.get(u, 0), cut.terms.get(u, 0)) for u in {*added.terms, *cut.terms})
    require(cancels, "the padding depends on the input's size")
    return list((added.offset - cut.offset).tolist())


def hides_its_cost(op: Op) -> bool:
    """The blocks lie in a dynamic batch, which a cost counts as 1, so the spelled-out form only seems cheaper."""
    return isinstance(op, BatchToSpace) and op.x.type.shape[:1] == (DYNAMIC,)


def _spare_axis(conv: Convolution, expand: Reshaping, squeeze: Reshaping) -> int:
    """The axis of size 1 that lets a convolution in two dimensions do one in one."""
    require(not any(isinstance(op, Reshape) and op.type.shape.count(DYNAMIC) > 1 for op in (expand, squeeze)))
    for axis in (1, 2):
        pairs = (expand.x.type.shape, conv.x.type.shape), (squeeze.type.shape, conv.type.shape)
        if conv.kernel[axis - 1] == 1 and all((*line[:axis], 1, *line[axis:]) == image for line, image in pairs):
            return axis
    raise Decline
