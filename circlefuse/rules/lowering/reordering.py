"""A 1×1 convolution moved to the side of a pool or a resize that has fewer pixels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from operator import itemgetter

import numpy as np

from circlefuse.ir import Array, Const, Value, require
from circlefuse.ops import (
    Activation,
    Add,
    AveragePool2D,
    Concatenation,
    Conv2D,
    FullyConnected,
    Linear,
    Mean,
    Resize,
    ResizeNearestNeighbor,
    activation_of,
)
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rewrite.rule import follows
from circlefuse.rules.common.weights import parameters, sums_exactly

_LEAST_SAVING = 16  # multiplications for each element of a new sum; a smaller one is too close to call


@rule(tags=Tag.TRADE_OFF)
def pool_before_conv(pool: AveragePool2D | Mean, m: Match) -> Value:
    """average(W₁ₓ₁∗x + b)  ⇒  W₁ₓ₁∗average(x) + b

    As in the transitions of DenseNet, where the convolution then sees a quarter of the pixels.
    """
    require((conv := m.peek(pool.x, Conv2D)) and conv.is_pointwise)
    require(not isinstance(pool, Mean) or (pool.keep_dims and set(pool.axes) <= {1, 2}))
    require(pool.x.type.quant == pool.type.quant, "the average has other quantization parameters than its input")
    conv = m.absorb(pool.x, Conv2D)
    _require_plain(conv)
    return conv.with_inputs([pool.with_inputs([conv.x, *pool.inputs[1:]]), *conv.inputs[1:]])


@rule(activation=True, needs=Resize, tags=Tag.TRADE_OFF)
def conv_before_resize(conv: Conv2D, m: Match) -> Value:
    """W₁ₓ₁∗resize(x) + b  ⇒  resize(W₁ₓ₁∗x + b)

    An activation can come along only if the resize takes the nearest pixel.
    """
    require(conv.is_pointwise)
    resize = m.absorb(conv.x, Resize)
    _require_plain(conv)
    require(resize.x.type.quant == resize.type.quant, f"{resize.name} changes scale")
    is_nearest = isinstance(resize, ResizeNearestNeighbor)
    m.exact = is_nearest and sums_exactly(conv)
    if not is_nearest:
        require(activation_of(conv) is Activation.NONE, f"an activation cannot pass {resize.name}")
        require(conv.type.quant is None, f"the input of {resize.name} would saturate")
    moved = conv.with_inputs([resize.x, *conv.inputs[1:]])
    return resize.with_inputs([moved.typed(moved.type.with_quant(conv.type.quant)), resize.size])


@rule(needs=Resize, when=follows(Concatenation), tags=Tag.TRADE_OFF)
def conv_before_concatenated_resizes(layer: Conv2D | FullyConnected, m: Match) -> Value:
    """W₁ₓ₁∗concat(resize(a), b, …)  ⇒  resize(Wₐ∗a) + W_b∗b + …

    As in the heads of SegFormer and DeepLab. A layer with no activation that gives a part is merged with the new one.
    """
    concatenation = m.peek(layer.x, Concatenation)
    require(_is_per_pixel(layer) and concatenation and concatenation.joined_axis == 3)
    parts = m.absorb(layer.x, Concatenation).parts
    resizes = [resize if (resize := m.peek(part, Resize)) and m.is_private(part) else None for part in parts]
    require(any(resizes) and min(layer.type.shape[1:]) > 0)
    require(layer.type.quant is None, "the ranges of the partial sums are unknown")
    _require_plain(layer)
    weights, bias = parameters(layer)
    small = [part if resize is None else m.take(resize).x for part, resize in zip(parts, resizes, strict=True)]
    require(min(min(x.type.shape[1:]) for x in small) > 0)
    whole = Conv2D(layer.x, weights.reshaped((len(bias), 1, 1, -1)), Const(bias))
    convs = [m.attempt(_with_layer_before, conv) or conv for conv in by_parts(whole, small)]
    saved = (whole.multiply_accumulates - sum(conv.multiply_accumulates for conv in convs)) / layer.type.size
    require(saved >= _LEAST_SAVING * (len(parts) - 1), "too few multiplications would be saved to pay for the sums")
    pairs = zip(convs, resizes, strict=True)
    terms: list[Value] = [conv if resize is None else resize.with_inputs([conv, resize.size]) for conv, resize in pairs]
    return reduce(Add, terms)


def by_parts(conv: Conv2D, parts: Sequence[Value]) -> list[Conv2D]:
    """The convolution of each part with the weights of its channels. Their sum is that of the concatenated parts."""
    weights, bias = parameters(conv)
    convs: list[Conv2D] = []
    for part, end in zip(parts, accumulate(part.type.shape[3] for part in parts), strict=True):
        own = weights.rearranged(itemgetter(np.s_[..., end - part.type.shape[3] : end]))
        convs.append(replace(conv, x=part, weights=own, bias=Const(np.zeros_like(bias) if convs else bias)))
    return convs


def _with_layer_before(conv: Conv2D, m: Match) -> Conv2D:
    """W₂∗(W₁∗x + b₁) + b₂ as one convolution, if that is no wider."""
    before = m.absorb(conv.x, Linear)
    require(m.is_private(conv.x) and _is_per_pixel(before) and before.weights.type.shape[-1] <= before.out_channels)
    (w1, b1), (w2, b2) = parameters(before), parameters(conv)
    require(w1.storage.type.quant is None and w2.storage.type.quant is None)  # integers would be rounded again
    product = _matrix(w2) @ _matrix(w1)
    weights = w2.with_values(product.reshape(len(product), 1, 1, -1), 0)
    return replace(conv, x=before.x, weights=weights, bias=Const(_matrix(w2) @ b1 + b2))


def _matrix(weights: Const) -> Array:
    return weights.values.reshape(weights.type.shape[0], -1)


def _is_per_pixel(op: Linear) -> bool:
    """Whether it multiplies the channels of each pixel of an image by one matrix."""
    is_plain = isinstance(op, FullyConnected) or (isinstance(op, Conv2D) and op.is_pointwise)
    return is_plain and op.type.rank == 4 and op.x.type.shape == (*op.type.shape[:3], op.weights.type.shape[-1])


def _require_plain(conv: Linear) -> None:
    require(conv.type.is_real and not conv.is_hybrid, f"{conv.name} quantizes its input at run time")
