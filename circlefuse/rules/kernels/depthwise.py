"""Depthwise convolutions that have no fast kernel: those with many taps, and those with few channels."""

import math
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from circlefuse.ir import DYNAMIC, FLOAT32, INT16, Array, Value, require
from circlefuse.ops import Add, Conv2D, DepthwiseConv2D, Padding, Pair
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.weights import with_zeros
from circlefuse.rules.kernels.filters import FOR_VECTORS, Chooser, Framed, first, stored_weights
from circlefuse.rules.kernels.folding import foldings
from circlefuse.rules.lowering.precision import with_float_weights

_MOST_TAPS = 25
_MOST_PIECES = 64
_GROUP_DEPTH = 8


def _is_large(conv: DepthwiseConv2D, _: object) -> bool:
    return math.prod(conv.kernel) > _MOST_TAPS


def _is_slow(conv: DepthwiseConv2D, graph: object) -> bool:
    return _is_large(conv, graph) or conv.groups < _GROUP_DEPTH or conv.depth_multiplier > 1


@rule(when=_is_large, tags=FOR_VECTORS)
def split_large_depthwise(conv: DepthwiseConv2D, m: Match) -> Value:
    """depthwise(x, W), with over 25 taps  ⇒  Σ depthwise(slice(x), Wᵢ)

    Each piece of the filter has 25 taps at most, for which XNNPACK has vector kernels.
    """
    require(conv.type.dtype is FLOAT32, "each piece's sum would be rounded")
    conv = with_float_weights(conv) if conv.is_hybrid else conv
    weights = stored_weights(conv)
    require(DYNAMIC not in conv.x.type.shape[1:], "the size of its input is dynamic")
    x = Framed.input_of(conv, m).built()
    piece_size = _piece_size(conv.kernel)

    def piece(start: tuple[int, ...]) -> Value:
        rows, columns = (slice(at, at + length) for at, length in zip(start, piece_size, strict=True))
        part = weights.rearranged(lambda filters: filters[:, rows, columns])
        axes = zip(start, conv.kernel, part.type.shape[1:3], conv.dilation, strict=True)
        margins = [(-at * dilation, (at + length - whole) * dilation) for at, whole, length, dilation in axes]
        bias = None if any(start) else conv.bias
        return replace(conv, x=Framed(x, *margins).built(), weights=part, bias=bias, padding=Padding.VALID)

    starts = list(product(*(range(0, whole, length) for whole, length in zip(conv.kernel, piece_size, strict=True))))
    require(len(starts) <= _MOST_PIECES, f"it would take over {_MOST_PIECES} pieces")
    return reduce(Add, map(piece, starts))


@rule(activation=True, when=_is_slow, tags=FOR_VECTORS | Tag.GROWS_FILE)
def depthwise_to_conv(conv: DepthwiseConv2D, m: Match, *, choose: Chooser = first) -> Value:
    """depthwise(x, W)  ⇒  W′∗x, in groups of up to 8 channels

    W′ is W on a diagonal among zeros, so up to 8 times as large. This pays for a quantized filter of over 25 taps,
    for a multiplier, and for a colour image, whose width is folded at once. XNNPACK gives the same quantized values.
    The builtin kernels round the two ops differently, so a quantized model needs `--requantize`.
    """
    require(not conv.is_hybrid and conv.x.type.dtype is not INT16, "XNNPACK would not run it either way")
    require(conv.x.type.shape[3] != DYNAMIC)
    depth = max(n for n in range(1, _GROUP_DEPTH + 1) if not conv.groups % n)
    require(depth > 1 or conv.groups == 1, "its channels make no groups")
    own_input = np.arange(conv.out_channels) // conv.depth_multiplier % depth
    is_zero = own_input[:, None] != np.arange(depth)

    def diagonal(filters: Array) -> Array:
        by_output = filters.transpose(3, 1, 2, 0)
        return np.take_along_axis(by_output, is_zero[:, None, None].astype(int), 3)

    weights = with_zeros(stored_weights(conv), [(0, 1), (0, 0), (0, 0), (0, 0)]).rearranged(diagonal)
    dense = Conv2D(conv.x, weights, conv.bias, conv.stride, conv.padding, conv.dilation, conv.activation)
    dense = dense.typed(conv.type)
    return choose([dense, *(m.attempt(foldings, dense) or [])])


def _piece_size(kernel: Pair) -> Pair:
    """The height and width that cut a filter into the fewest pieces."""
    height, width = kernel
    sizes = [(rows, min(_MOST_TAPS // rows, width)) for rows in range(min(height, _MOST_TAPS), 0, -1)]
    return min(sizes, key=lambda size: math.ceil(height / size[0]) * math.ceil(width / size[1]))
