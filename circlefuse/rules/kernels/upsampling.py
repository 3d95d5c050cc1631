"""Convolutions that enlarge an image, as ordinary ones on the small image.

Outputs a stride apart use the same taps, and are one *phase*. Each phase of the rows becomes a convolution,
with the phases of the columns side by side in its channels.
"""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from circlefuse.analysis.shape_values import ShapeValues, size_arithmetic
from circlefuse.ir import Array, Const, Shape, Value, require
from circlefuse.ops import (
    Add,
    Concatenation,
    Conv2D,
    MirrorPad,
    MirrorPadMode,
    Pair,
    ResizeNearestNeighbor,
    TransposeConv,
    TransposeConvBias,
    Window,
)
from circlefuse.rewrite import Match, Tag, follows, rule
from circlefuse.rules.common.padding import paddings
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.common.weights import parameters
from circlefuse.rules.kernels.filters import FOR_VECTORS, Framed, gathered, in_place_of, is_affordable, stored_weights
from circlefuse.rules.lowering.reordering import by_parts

_MOST_PHASES = 8
_MOST_COPIES = 8  # a resize finds its pixels in float32, and with some larger factors it is one off


@rule(activation=True, tags=FOR_VECTORS | Tag.GROWS_FILE)
def transposed_conv_by_phases(op: TransposeConv | TransposeConvBias, m: Match) -> Value:
    """transpose_conv(x, W)  ⇒  reshape(concat(W₀∗x, W₁∗x, …))

    Also MediaPipe's Convolution2DTransposeBias. There is one convolution for each row of the stride. Together they
    hold the weights of W, and zeros where the stride does not divide the filter's width. XNNPACK gives the same
    quantized values. The builtin kernels round the two ops differently, so a quantized model needs `--requantize`.
    """
    if isinstance(op, TransposeConvBias):
        op = op.as_builtin()
    weights, size = stored_weights(op), _output_size(op, m)
    kernel = weights.type.shape[1:3]
    rows, columns = (Window(*axis, 1, op.padding) for axis in zip(size, kernel, op.stride, strict=True))
    require((rows.output_size, columns.output_size) == op.x.type.shape[1:3], "its input may be of another size")
    return _by_phases(op, op.x, weights, op.stride, (rows.pads[0], columns.pads[0]), size)


@rule(activation=True, needs=ResizeNearestNeighbor, tags=FOR_VECTORS | Tag.GROWS_FILE)
def resize_conv_by_phases(conv: Conv2D, m: Match) -> Value:
    """W∗resize_nearest(x)  ⇒  reshape(concat(W₀∗x, W₁∗x, …))

    A sub-pixel convolution: taps that fall on copies of one pixel are added up. For a 3×3 filter after a doubling,
    that leaves 4/9 of the products, with 16/9 of the weights. A PAD or MIRROR_PAD may lie between the two.
    """
    return _sub_pixel(conv, m)


@rule(needs=ResizeNearestNeighbor, when=follows(Concatenation), tags=FOR_VECTORS | Tag.GROWS_FILE)
def concatenated_resize_by_phases(conv: Conv2D, m: Match) -> Value:
    """W∗concat(resize_nearest(a), b)  ⇒  reshape(concat(W₀∗a, W₁∗a, …)) + W_b∗b

    As in the decoder of a U-Net: the enlarged part gets a sub-pixel convolution of its own.
    """
    joined = m.absorb(conv.x, Concatenation)
    require(joined.joined_axis == 3 and conv.groups == 1 and min(part.type.shape[3] for part in joined.parts) > 0)
    require(any(m.peek(part, ResizeNearestNeighbor) for part in joined.parts))
    require(conv.type.quant is None, "the ranges of the partial sums are unknown")
    terms = by_parts(conv, joined.parts)
    on_small = [m.attempt(_sub_pixel, term) for term in terms]
    require(any(on_small))
    return reduce(Add, (new or old for old, new in zip(terms, on_small, strict=True)))


def _sub_pixel(conv: Conv2D, m: Match) -> Value:
    require(conv.groups == 1 and conv.stride == conv.dilation == (1, 1) and conv.kernel != (1, 1))
    mirror = m.peek(conv.x, MirrorPad)
    large = Framed(m.absorb(conv.x, MirrorPad).x, *mirror.amounts[1:3]) if mirror else Framed.input_of(conv, m)
    resize = m.absorb(large.image, ResizeNearestNeighbor)
    x, factors = resize.x, _factors(resize)
    require(x.type.quant == resize.type.quant, f"{resize.name} changes scale")
    offsets = np.subtract(conv.kernel, 1) - (large.rows[0], large.columns[0])
    if mirror:
        require(_repeats_edge(mirror, factors) and not conv.is_padded, "its padding is not all copies of the edge")
        x = MirrorPad(x, paddings([(0, 0), (1, 1), (1, 1), (0, 0)]), MirrorPadMode.SYMMETRIC)
        offsets += factors
    weights = stored_weights(conv)
    summed = weights.with_values(_spread(weights.values, factors), conv.out_axis)
    rescaled = replace(conv, bias=Const(parameters(conv)[1])).typed(conv.type)
    return _by_phases(rescaled, x, summed, factors, tuple(offsets.tolist()), conv.type.shape[1:3])


def _by_phases(f: Conv2D | TransposeConv, x: Value, weights: Const, stride: Pair, offset: Shape, size: Shape) -> Value:
    """The image of this size to whose pixel stride·i + t − offset each pixel i of `x` adds its product with tap t."""
    (batch, height, width, _), (outputs, kernel_height, kernel_width, depth) = x.type.shape, weights.type.shape
    (down, across), (top, left) = stride, offset
    require(down <= _MOST_PHASES, f"its rows have more than {_MOST_PHASES} phases")
    # Blocks of output columns start early, at the first of those that read the same pixels.
    right, early = divmod(left, across)
    block_rows, block_columns = math.ceil(size[0] / down), math.ceil((early + size[1]) / across)
    elements = outputs * max(kernel_height, down) * math.ceil(kernel_width / across) * across * depth
    require(is_affordable(stored_weights(f), elements), "the weights would more than triple")
    columns = np.arange(across)[:, None] + np.arange(0, kernel_width, across)[::-1]

    def phase(row: int) -> Conv2D:
        below, first_tap = divmod(row + top, down)
        rows = np.arange(first_tap, max(kernel_height, down), down)[::-1]
        row_margins = len(rows) - 1 - below, block_rows + below - height
        column_margins = columns.shape[1] - 1 - right, block_columns + right - width
        return in_place_of(f, Framed(x, row_margins, column_margins).built(), gathered(weights, rows, columns))

    rows = phase(0) if down == 1 else Concatenation(tuple(map(phase, range(down))), 2)
    rows = rows.typed(rows.type.with_quant(f.type.quant))
    image = in_shape(rows, (batch, block_rows * down, block_columns * across, outputs))
    return Framed(image, (0, size[0] - block_rows * down), (-early, early + size[1] - block_columns * across)).built()


def _output_size(op: TransposeConv, m: Match) -> Shape:
    """Its height and width. With a dynamic batch, a model computes the shape that they stand in."""
    arithmetic = [m.take(step, may_stay=True) for step in size_arithmetic([op.output_shape], m.graph)]
    shape = ShapeValues(arithmetic, m.graph).of(op.output_shape).sizes()
    size = tuple(length for length in shape[1:3] if isinstance(length, int))
    require(len(size) == 2, "the size of its result is dynamic")
    return size


def _factors(resize: ResizeNearestNeighbor) -> Pair:
    """How often it repeats each row and each column."""
    small, large = resize.x.type.shape[1:3], resize.type.shape[1:3]
    is_whole = min(*small, *large) > 0 and not np.remainder(large, small).any() and not resize.align_corners
    require(is_whole, f"{resize.name} may not repeat all pixels equally")
    require(max(np.floor_divide(large, small)) <= _MOST_COPIES)
    return large[0] // small[0], large[1] // small[1]


def _repeats_edge(mirror: MirrorPad, factors: Pair) -> bool:
    """Whether all that it adds to an image enlarged by these factors are copies of the outermost pixels."""
    skipped = mirror.mode is MirrorPadMode.REFLECT
    copies = (0, factors[0] - skipped, factors[1] - skipped, 0)
    return all(max(amounts) <= most for amounts, most in zip(mirror.amounts, copies, strict=True))


def _spread(filters: Array, factors: Pair) -> Array:
    """What one pixel adds to the outputs around it, through all of its copies."""
    (outputs, height, width, depth), (down, across) = filters.shape, factors
    total = np.zeros((outputs, height + down - 1, width + across - 1, depth))
    for row, column in np.ndindex(factors):
        total[:, row : row + height, column : column + width] += filters[:, ::-1, ::-1]
    return total
