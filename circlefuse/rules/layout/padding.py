"""PAD ops that do nothing, follow one another, or that a convolution or pool can do by itself."""

from dataclasses import replace

import numpy as np

from circlefuse.ir import INT16, INT32, Const, Value, constant, require
from circlefuse.ops import Conv2D, Convolution, MaxPool2D, Pad, Padded, Padding, PadV2
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.known_range import known_range
from circlefuse.rules.common.padding import padded, paddings, pads_as_same
from circlefuse.rules.common.weights import parameters, sums_exactly, with_zeros

_NONE = (0, 0)
_FILLING: tuple[type[Padded], ...] = (Pad, PadV2)


@rule(exact=True)
def remove_empty_pad(op: Padded, m: Match) -> Value:
    """pad(x, 0)  ⇒  x"""
    require(all(pair == _NONE for pair in op.amounts))
    return op.x


@rule(exact=True)
def merge_pads(op: Pad | PadV2, m: Match) -> Value:
    """pad(pad(x, p), q)  ⇒  pad(x, p + q)"""
    inner = m.through(op.x, _FILLING)
    require(_fill(inner) == _fill(op), "the pads fill with different values")
    return replace(op, x=inner.x, paddings=paddings(np.add(inner.amounts, op.amounts).tolist()))


@rule(exact=True, needs=Padded)
def pad_into_same(op: Convolution | MaxPool2D, m: Match) -> Value:
    """conv_valid(pad(x))  ⇒  conv_same(x)

    Only where every window covers the same pixels, at every size if the size is dynamic. A max pool
    ignores its padding, so there the fill must not exceed any input.
    """
    pad = m.through(op.x, _FILLING)
    batch, rows, columns, channels = pad.amounts
    require(batch == channels == _NONE and not op.is_padded)
    if isinstance(op, MaxPool2D):
        require(_fill(pad) <= known_range(pad.x, m)[0], f"the fill of {pad.name} could be a maximum")
    else:
        require(_fill(pad) == 0, f"{pad.name} does not fill with zeros")
    same = replace(op, x=pad.x, padding=Padding.SAME)
    require(all(map(pads_as_same, same.windows, (rows, columns))), "SAME padding would give other windows")
    return same


@rule(needs=Pad)
def drop_padded_channels(conv: Conv2D, m: Match) -> Value:
    """W∗pad(x), along the channels  ⇒  W′∗x

    W′ lacks the weights that met only zeros.
    """
    pad = m.through(conv.x, Pad)
    *others, (before, after) = pad.amounts
    depth = conv.weights.type.shape[3]
    require(before + after and conv.x.type.shape[3] == depth > before + after)
    m.exact = sums_exactly(conv)
    x = padded(pad.x, [*others, _NONE])
    return replace(conv, x=x, weights=constant(conv.weights).rearranged(lambda w: w[..., before : depth - after]))


@rule
def widen_conv_for_pad(pad: Pad, m: Match) -> Value:
    """pad(W∗x), along the channels  ⇒  W′∗x

    W′ has filters of zeros, which pays when they are few and small.
    """
    *others, added = pad.amounts
    require(all(pair == _NONE for pair in others))
    conv = m.absorb(pad.x, Conv2D, activation=True)
    require(conv.groups == 1 and not conv.is_hybrid)
    w, b = parameters(conv)
    wide = replace(conv, weights=with_zeros(w, [added, _NONE, _NONE, _NONE]), bias=Const(np.pad(b, added)))
    if conv.x.type.dtype is INT16 and conv.bias is not None and conv.bias.type.dtype is INT32:
        wide = replace(wide, quantized_bias_type=INT32)  # the bias's type picks the kernel, and they round differently
    m.exact = sums_exactly(conv)
    return wide.typed(pad.type)


def _fill(pad: Padded) -> float:
    return float(constant(pad.fill).rounded_values.item()) if isinstance(pad, PadV2) else 0.0
