"""Pads in the forms that every back end takes."""

from dataclasses import replace

import numpy as np

from circlefuse.ir import INT32, INT64, Const, Value, constant, require
from circlefuse.ops import Concatenation, MaxPool2D, Pad, Padded, Padding, PadV2
from circlefuse.ops.axes import with_dim
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.known_range import known_range
from circlefuse.rules.common.padding import paddings

_MOST_FILLED = 1 << 20


@rule(exact=True, tags=Tag.TRADE_OFF)
def narrow_paddings(pad: Padded, m: Match) -> Value:
    """pad(x, int64 amounts)  ⇒  pad(x, int32 amounts)

    Neither XNNPACK nor TFLite Micro reads int64 amounts.
    """
    require(pad.paddings.type.dtype is INT64)
    return replace(pad, paddings=_amounts(pad))


@rule(exact=True, tags=Tag.TRADE_OFF)
def pad_with_zeros(pad: PadV2, m: Match) -> Value:
    """padv2(x, 0)  ⇒  pad(x)"""
    require(pad.type.is_real and _fill(pad).rounded_values.item() == 0)
    return Pad(pad.x, _amounts(pad))


@rule(exact=True, tags=Tag.TRADE_OFF)
def pad_max_pool_with_zeros(pool: MaxPool2D, m: Match) -> Value:
    """max_pool(padv2(x, −∞)), where x ≥ 0  ⇒  max_pool(pad(x))

    Exporters spell a padded maximum this way, and XNNPACK leaves the PADV2 to the CPU.
    """
    pad = m.absorb(pool.x, PadV2)
    require(pad.type.is_real and _fill(pad).rounded_values.item() <= 0)
    require(known_range(pad.x, m)[0] >= 0, f"the input of {pad.name} may be negative")
    windows = zip(pad.amounts, (1, *pool.kernel, 1), strict=True)
    sees_input = pool.padding is Padding.VALID and all(max(amounts) < size for amounts, size in windows)
    require(sees_input, "some window may hold nothing but padding")
    return replace(pool, x=Pad(pad.x, _amounts(pad)))


@rule(exact=True, tags=Tag.TRADE_OFF)
def pad_to_concatenation(pad: PadV2, m: Match) -> Value:
    """padv2(x, c)  ⇒  concat(c, x, c), along each padded axis"""
    require(pad.type.is_real)
    return as_concatenation(pad)


def as_concatenation(pad: Padded) -> Value:
    fill, result = _fill(pad), pad.x
    require(pad.x.type.is_static and 0 < pad.type.size - pad.x.type.size <= _MOST_FILLED)
    for axis, amounts in enumerate(pad.amounts):
        before, after = ([_block(fill, with_dim(result.type.shape, axis, n))] if n else [] for n in amounts)
        if before or after:
            result = Concatenation((*before, result, *after), axis)
    return result


def _amounts(pad: Padded) -> Const:
    require(all(0 <= amount <= INT32.limits[1] for pair in pad.amounts for amount in pair))
    return paddings(pad.amounts)


def _fill(pad: Padded) -> Const:
    if not isinstance(pad, PadV2):
        quant = pad.type.quant
        return Const.from_raw(np.array(quant.zero_point if quant else 0, pad.type.dtype.numpy), quant)
    fill = constant(pad.fill)
    require(fill.type.size == 1 and fill.type.quant == pad.type.quant)
    return fill


def _block(fill: Const, shape: tuple[int, ...]) -> Const:
    return fill.rearranged(lambda value: np.broadcast_to(value.reshape(()), shape))
