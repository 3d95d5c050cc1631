"""Neighbouring pixels taken as one with more channels, where a few channels would leave most of each vector empty."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from circlefuse.ir import DYNAMIC, UINT8, Const, Value, constant, require
from circlefuse.ops import Arithmetic, Conv2D, DepthwiseConv2D, Padding, Prelu
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.common.weights import sums_exactly
from circlefuse.rules.kernels.filters import (
    FOR_VECTORS,
    Chooser,
    Framed,
    first,
    gathered,
    in_place_of,
    is_affordable,
    stored_weights,
)
from circlefuse.rules.kernels.pads import padded_as_rows

_FULL_VECTOR = 16
_OUTPUT_PIXELS = (2, 1, 3, 4, 5, 8, 16)
_MOST_FOLDED_INPUTS = 32
_MOST_FOLDED_OUTPUTS = 128
_SHORT_ROW = 32
_LONG_ROW = 256


def _is_narrow(conv: Conv2D, _: object) -> bool:
    return conv.groups == 1 and min(conv.weights.type.shape[3], conv.out_channels) < _FULL_VECTOR


@rule(activation=True, when=_is_narrow, tags=FOR_VECTORS | Tag.GROWS_FILE)
def fold_width(conv: Conv2D, m: Match, *, choose: Chooser = first) -> Value:
    """W∗x, with few channels  ⇒  reshape(W′∗reshape(x))

    W′ reads several pixels of a row as one and computes several at once. It holds the weights of W among zeros,
    and is at most three times as large or 32 KiB. This suits first layers and narrow outputs.
    """
    require(not (conv.is_hybrid and conv.kernel == (1, 1)), "XNNPACK quantizes each of its pixels by itself")
    require(forms := foldings(conv, m))
    m.exact = sums_exactly(conv)
    return choose(forms)


def foldings(conv: Conv2D, m: Match) -> list[Value]:
    """The convolution folded in each way that is worth pricing."""
    require(conv.groups == 1)
    x, shape = Framed.input_of(conv, m), conv.type.shape
    if x.image.type.shape[2] == 1 and x.columns == (0, 0):
        conv, x = _turned(conv, x)
    require(DYNAMIC not in x.image.type.shape[2:], "its width is dynamic")
    return [in_shape(_folded(conv, x, *sizes), shape) for sizes in _sizes(conv)]


def _sizes(conv: Conv2D) -> Iterator[tuple[int, int, int]]:
    """How many pixels to compute at once, how many to read as one, and how many the window then spans."""
    weights, window = stored_weights(conv), conv.windows[1]
    outputs, height, _, depth = weights.type.shape
    for pixels, fold in product(_OUTPUT_PIXELS, range(max(_MOST_FOLDED_INPUTS // depth, 1), 0, -1)):
        fits = fold > 1 if pixels == 1 else pixels <= min(window.output_size, _MOST_FOLDED_OUTPUTS // outputs)
        if fits and not pixels * window.stride % fold:
            span = math.ceil(((pixels - 1) * window.stride + window.span) / fold) * fold
            if is_affordable(weights, pixels * outputs * height * span * depth):
                yield pixels, fold, span


def _folded(conv: Conv2D, x: Framed, pixels: int, fold: int, span: int) -> Value:
    window = conv.windows[1]
    taps = np.arange(window.kernel)
    columns = np.full((pixels, span), window.kernel)
    for pixel in range(pixels):
        columns[pixel, pixel * window.stride + taps * window.dilation] = taps
    weights = gathered(stored_weights(conv), np.arange(conv.kernel[0]), columns, fold)

    before, shift = divmod(x.columns[0], fold)
    image = _with_wide_pixels(x.image, fold, shift)
    stride, blocks = pixels * window.stride // fold, math.ceil(window.output_size / pixels)
    after = max((blocks - 1) * stride + span // fold - before - image.type.shape[2], 0)
    image = Framed(image, x.rows, (before, after)).built()
    wide = in_place_of(conv, image, weights, (conv.stride[0], stride), (conv.dilation[0], 1))

    batch, height, blocks, _ = wide.type.shape
    result = in_shape(wide, (batch, height, blocks * pixels, conv.out_channels))
    return Framed(result, (0, 0), (0, window.output_size - blocks * pixels)).built()


def _with_wide_pixels(image: Value, fold: int, shift: int) -> Value:
    """With `fold` pixels as one, after `shift` pixels of zeros in front of each row and enough to end it evenly."""
    batch, height, width, depth = image.type.shape
    rest = -(shift + width) % fold
    if shift or rest:
        image = padded_as_rows(image, (shift, rest))
    return in_shape(image, (batch, height, (shift + width + rest) // fold, fold * depth))


def _turned(conv: Conv2D, x: Framed) -> tuple[Conv2D, Framed]:
    """A convolution along a single column as one along a single row, which has its pixels in the same order."""

    def as_row(column: Value) -> Value:
        batch, height, _, depth = column.type.shape
        return in_shape(column, (batch, 1, height, depth))

    weights = stored_weights(conv).transposed((0, 2, 1, 3))
    turned = replace(conv, x=as_row(conv.x), weights=weights, stride=conv.stride[::-1], dilation=conv.dilation[::-1])
    return turned.typed(conv.type.with_shape(turned.type.shape)), Framed(as_row(x.image), x.columns, x.rows)


@rule(exact=True, activation=True, when=lambda conv, _: conv.type.dtype is UINT8, tags=FOR_VECTORS)
def unfold_width(conv: Conv2D, m: Match) -> Value:
    """W₁ₓ₁∗x, in uint8  ⇒  W₁ₓ₂∗reshape(x), with stride 2

    Each pixel is read as two with half the channels. The weights are the same bytes, and XNNPACK's uint8 kernel
    for windows is faster than the one for matrix products.
    """
    batch, height, width, depth = conv.x.type.shape
    require(conv.is_pointwise and conv.groups == 1 and DYNAMIC not in (width, depth) and not depth % 2)
    halves = in_shape(conv.x, (batch, height, 2 * width, depth // 2))
    weights = in_shape(stored_weights(conv), (conv.out_channels, 1, 2, depth // 2))
    return replace(conv, x=halves, weights=weights, stride=(1, 2), padding=Padding.VALID, dilation=(1, 1))


def _has_short_rows(op: Arithmetic | Prelu | DepthwiseConv2D, _: object) -> bool:
    return op.type.rank > 2 and 1 < op.type.shape[-1] < _SHORT_ROW


@rule(exact=True, activation=True, when=_has_short_rows, tags=FOR_VECTORS)
def widen_rows(op: Arithmetic | Prelu | DepthwiseConv2D, m: Match) -> Value:
    """x ∘ c, with c a vector of few channels  ⇒  reshape(reshape(x) ∘ tile(c))

    For ADD, SUB, MUL, DIV, PRELU and a 1×1 depthwise convolution, whose kernels are called once for each repetition
    of c.
    """
    batch, *image, channels = op.type.shape
    x, *vectors = sorted(filter(None, op.inputs), key=lambda operand: isinstance(operand, Const))
    require(x.type.shape == op.type.shape and DYNAMIC not in image)
    require(all(isinstance(c, Const) and c.type.shape[-1:] == (channels,) == (c.type.size,) for c in vectors))
    if isinstance(op, DepthwiseConv2D):
        require(op.is_pointwise)
        m.exact = False  # its builtin kernels round a whole vector of channels otherwise than those left over
    pixels = math.prod(image)
    fold = max(n for n in range(1, _LONG_ROW // channels + 1) if not pixels % n)
    require(fold > 1)
    shape = (batch, *[1] * (len(image) - 1), pixels // fold, fold * channels)
    wide = {x: in_shape(x, shape)} | {c: constant(c).rearranged(lambda values: np.tile(values, fold)) for c in vectors}
    widened = op.with_inputs([operand and wide[operand] for operand in op.inputs])
    return in_shape(widened.typed(op.type.with_shape(shape)), op.type.shape)
