"""What this family does to a convolution: other margins around its input, and its taps in other places."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from circlefuse.ir import UINT8, Array, Const, Value, constant, require
from circlefuse.ops import Conv2D, Convolution, Linear, Pad, Padding, Pair, TransposeConv
from circlefuse.rewrite import Match, Tag
from circlefuse.rules.common.padding import padded
from circlefuse.rules.common.selections import Selection, whole_spans
from circlefuse.rules.common.weights import with_zeros

FOR_VECTORS = Tag.TRADE_OFF | Tag.FITS_KERNELS | Tag.FILLS_VECTORS

Chooser: TypeAlias = Callable[[Sequence[Value]], Value]
"""Picks one of several equal replacements. A pass that knows the target's costs gives the cheapest."""

_SMALL_FILTER = 32 << 10
_MOST_GROWTH = 3  # two outputs at once take a little more than twice the weights


def first(forms: Sequence[Value]) -> Value:
    return forms[0]


class Framed(NamedTuple):
    """An image with zeros before and after its rows and its columns. A negative margin cuts pixels off."""

    image: Value
    rows: Pair
    columns: Pair

    @classmethod
    def input_of(cls, conv: Convolution, m: Match) -> "Framed":
        """What the windows slide over: the convolution's own padding, and that of a PAD before it."""
        image, margins = conv.x, np.array([window.pads for window in conv.windows])
        if (pad := m.peek(image, Pad)) and pad.padded_axes.keys() <= {1, 2}:
            image, margins = m.through(image, Pad).x, margins + pad.amounts[1:3]
        return cls(image, *map(tuple, margins.tolist()))

    def built(self) -> Value:
        image, margins = self.image, [(0, 0), self.rows, self.columns, (0, 0)]
        if np.min(margins) < 0:
            cuts = zip(whole_spans(image), margins, strict=True)
            spans = tuple(span[max(-before, 0) : min(after, 0) or None] for span, (before, after) in cuts)
            kept = Selection(image, spans, ())
            require(all(spans))
            image = kept._replace(shape=kept.lengths).built()
        return padded(image, np.maximum(margins, 0).tolist())


def stored_weights(f: Linear) -> Const:
    weights = constant(f.weights, "the weights are computed at run time")
    require(weights.type.size)
    require(not (f.is_hybrid and weights.type.dtype is UINT8), "kernels read its uint8 weights as int8")
    return weights


def is_affordable(weights: Const, elements: int) -> bool:
    """Whether a filter of so many elements may take the place of this one in the file."""
    stored = weights.storage.type
    return elements * stored.dtype.itemsize <= max(_SMALL_FILTER, _MOST_GROWTH * stored.nbytes)


def gathered(weights: Const, rows: Array, columns: Array, fold: int = 1) -> Const:
    """Filters for several neighbouring outputs at once, on pixels of which `fold` at a time are one.

    `rows` says which old row each new one is, and `columns[i]` the same for output i. An index past the end is a zero.
    """
    outputs, height, width, depth = weights.type.shape
    rows, columns = np.minimum(rows, height), np.minimum(columns, width)

    def move(filters: Array) -> Array:
        by_output = np.moveaxis(filters[:, rows][:, :, columns], 2, 0)
        return by_output.reshape(len(columns) * outputs, len(rows), -1, fold * depth)

    return with_zeros(weights, [(0, 0), (0, 1), (0, 1), (0, 0)]).rearranged(move)


def in_place_of(
    f: Conv2D | TransposeConv, x: Value, weights: Const, stride: Pair = (1, 1), dilation: Pair = (1, 1)
) -> Conv2D:
    """A convolution without padding whose channels are those of several pixels of `f`, and are finished as they are."""
    pixels = weights.type.shape[0] // f.out_channels
    bias = f.bias and constant(f.bias, "the bias is computed at run time").rearranged(
        lambda values: np.tile(values.ravel(), pixels)
    )
    conv = Conv2D(x, weights, bias, stride, Padding.VALID, dilation, f.activation, f.quantized_bias_type)
    return conv.typed(f.type.with_shape(conv.type.shape))
