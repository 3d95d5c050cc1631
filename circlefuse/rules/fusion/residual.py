"""Sums of convolutions, and of a convolution and its own input, as one convolution."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlefuse.analysis.dimensions import sizes_of
from circlefuse.ir import DYNAMIC, Array, Const, Decline, Quantization, Value, require
from circlefuse.ir.encoding import require_faithful
from circlefuse.ops import Add, Concatenation, Conv2D, Convolution, Quantize, Sub
from circlefuse.ops.window import Window
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.affine import Affine, affine_behind, identity
from circlefuse.rules.common.weights import parameters


class _Branch(NamedTuple):
    """A convolution in real numbers. The filter is [out, height, width, in ÷ groups]."""

    filter: Array
    bias: Array
    groups: int
    windows: tuple[Window, Window]


@rule(tags=Tag.TRADE_OFF)
def fuse_identity_branch(op: Add | Sub, m: Match) -> Value:
    """W∗x + x·s + t  ⇒  (W + s·δ)∗x + t

    δ is the filter that copies its input: ones at the tap that lies over the output's own pixel.
    """
    for left, right in ((op.a, op.b), (op.b, op.a)):
        conv = m.peek(left, Convolution)
        if conv is not None and (shortcut := _affine_of(conv.x, right, m)) is not None:
            conv = m.absorb(left, Convolution)
            require(conv.type.shape == conv.x.type.shape and conv.stride == (1, 1), "the sum broadcasts")
            branches = [_branch(conv), _copying(conv, shortcut)]
            return _merged(conv, _signed(op, branches, is_swapped=left is not op.a))
    raise Decline


@rule(tags=Tag.TRADE_OFF)
def fuse_parallel_convs(op: Add | Sub, m: Match) -> Value:
    """W₁∗x + W₂∗x  ⇒  (W₁ + W₂)∗x

    The smaller filter goes to the taps of the larger that see the same pixels. Under stride 2 on an
    even size that is not the centre.
    """
    a, b = m.peek(op.a, Convolution), m.peek(op.b, Convolution)
    require(a is not None and b is not None and a.x is b.x)
    a, b = m.absorb(op.a, Convolution), m.absorb(op.b, Convolution)
    require(a.type.shape == b.type.shape and a.stride == b.stride, "the branches differ in shape or stride")
    is_swapped = b.weights.type.size > a.weights.type.size
    larger, smaller = (b, a) if is_swapped else (a, b)
    return _merged(larger, _signed(op, [_branch(larger), _branch(smaller)], is_swapped))


@rule(tags=Tag.TRADE_OFF)
def fuse_projection_shortcut(op: Add, m: Match) -> Value:
    """W₁∗a + W₂∗b  ⇒  [W₁ W₂]∗concat(a, b)

    Trades the ADD for a copy of the inputs, which pays when they are the narrower side.
    """
    p, q = m.peek(op.a, Conv2D), m.peek(op.b, Conv2D)
    require(p is not None and q is not None and p.x is not q.x)
    p, q = m.absorb(op.a, Conv2D), m.absorb(op.b, Conv2D)
    (w1, b1), (w2, b2) = parameters(p), parameters(q)
    require(p.groups == q.groups == 1 and p.type.shape == q.type.shape, "a branch is grouped, or the sum broadcasts")
    require(p.x.type.shape[:3] == q.x.type.shape[:3], "the inputs differ in size")
    is_known_alike = DYNAMIC not in p.x.type.shape[1:] and sizes_of(p.x, m.graph)[0] == sizes_of(q.x, m.graph)[0]
    require(is_known_alike, "the inputs may differ in size")  # a sum broadcasts, and a concatenation does not
    require(list(map(_taps, p.windows)) == list(map(_taps, q.windows)), "the filters see different pixels")
    require(not p.is_hybrid and not q.is_hybrid, "the inputs would be quantized with one scale at run time")
    require(w1.storage.type.dtype is w2.storage.type.dtype, "the weights are stored differently")
    weights = w1.with_values(np.concatenate([w1.values, w2.values], axis=3), 0)
    return replace(p, x=Concatenation(_quantized_alike(p.x, q.x), 3), weights=weights, bias=Const(b1 + b2))


def _affine_of(x: Value, value: Value, m: Match) -> Affine | None:
    """`value` as an affine function of `x`, if it is one."""
    if value is x:
        return identity(x)

    def down_to_x(value: Value, m: Match) -> Affine:
        chain = affine_behind(value, m)
        require(chain.x is x)
        return chain

    return m.attempt(down_to_x, value)


def _branch(conv: Convolution) -> _Branch:
    weights, bias = parameters(conv)
    require(conv.x.type.shape[3] > 0, "the number of channels is dynamic")
    return _Branch(weights.values.swapaxes(0, conv.out_axis), bias, conv.groups, conv.windows)


def _copying(conv: Convolution, shortcut: Affine) -> _Branch:
    """x·s + t as a 1×1 depthwise convolution."""
    scale, shift = shortcut.per_channel(conv.out_channels)
    rows, columns = (replace(window, kernel=1) for window in conv.windows)
    return _Branch(scale.reshape(-1, 1, 1, 1), shift, conv.out_channels, (rows, columns))


def _signed(op: Add | Sub, branches: list[_Branch], is_swapped: bool) -> list[_Branch]:
    if isinstance(op, Sub):
        subtrahend = branches[not is_swapped]
        branches[not is_swapped] = subtrahend._replace(filter=-subtrahend.filter, bias=-subtrahend.bias)
    return branches


def _merged(conv: Convolution, branches: list[_Branch]) -> Value:
    """Add the second branch into the first, which is `conv`'s."""
    host, guest = branches
    require(guest.groups % host.groups == 0, "the branches are grouped differently")
    rows, columns = map(_matching_taps, host.windows, guest.windows)
    filter = host.filter.copy()
    outputs, width = len(filter), guest.filter.shape[3]
    for group, channels in enumerate(np.split(np.arange(outputs), guest.groups)):
        first = group * width % filter.shape[3]
        filter[np.ix_(channels, rows, columns, np.arange(first, first + width))] += guest.filter[channels]
    weights = parameters(conv)[0].with_values(filter.swapaxes(0, conv.out_axis), conv.out_axis)
    if (stored := weights.storage.type).quant is not None:  # a strong shortcut must not drown a faint filter
        error = weights.rounded_values.swapaxes(0, conv.out_axis) - filter
        require_faithful(host.filter, host.filter + error, stored.dtype, 0)
    return replace(conv, weights=weights, bias=Const(host.bias + guest.bias))


def _taps(window: Window) -> tuple[int, list[int]]:
    """The stride, and where each tap lies for the first output, counted from the input's start."""
    return window.stride, [tap * window.dilation - window.pads[0] for tap in range(window.kernel)]


def _matching_taps(host: Window, guest: Window) -> Array:
    (_, offered), (_, wanted) = _taps(host), _taps(guest)
    require(set(wanted) <= set(offered), "the smaller filter sees pixels that the larger does not")
    if host.size == DYNAMIC:
        require(sum(host.pads) - host.span == sum(guest.pads) - guest.span, "the branches may differ in size")
    return np.searchsorted(offered, wanted)


def _quantized_alike(a: Value, b: Value) -> tuple[Value, ...]:
    """A concatenation needs the same quantization parameters on all its parts: those of one, if they cover both."""
    if a.type.quant == b.type.quant:
        return a, b
    bounds = (*a.type.real_range, *b.type.real_range)
    both = min(bounds), max(bounds)
    covering = Quantization.covering(*both, a.type.dtype)
    quant = next((x.type.quant for x in (a, b) if x.type.real_range == both), covering)
    return tuple(x if x.type.quant == quant else Quantize(x).typed(x.type.with_quant(quant)) for x in (a, b))
