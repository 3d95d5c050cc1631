"""XNNPACK's PAD starts anew for each stretch of the last axis, which is slow when that is one pixel."""

import math

import numpy as np

from circlefuse.ir import DYNAMIC, FLOAT32, INT8, Const, Quantization, Value, require
from circlefuse.ops import Concatenation, Convolution, Pad, Pair
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.padding import padded
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.kernels.filters import FOR_VECTORS

_NONE = (0, 0)
_MOST_ZEROS = 32 << 10
_MOST_CHANNELS = 128  # a PAD copies longer stretches as fast, such as the rows of a folded image


@rule(exact=True, tags=FOR_VECTORS)
def pad_whole_rows(pad: Pad, m: Match) -> Value:
    """pad(x), with few channels  ⇒  reshape(pad(reshape(x))), with each row as one pixel"""
    require(pad.type.rank == 4 and pad.amounts[3] == _NONE != pad.amounts[2] and DYNAMIC not in pad.type.shape[2:])
    readers = m.readers(m.root.outputs[0])
    require(len(readers) != 1 or not isinstance(next(iter(readers)), Convolution))  # XNNPACK fuses the two
    batch, rows, columns, _ = pad.amounts
    return in_shape(padded_as_rows(pad.x, columns, batch, rows), pad.type.shape)


def padded_as_rows(image: Value, columns: Pair, batch: Pair = _NONE, rows: Pair = _NONE) -> Value:
    """The padded image, of shape [batch, height, 1, width·channels]."""
    *outer, width, depth = image.type.shape
    amounts = [batch, rows, _NONE, (columns[0] * depth, columns[1] * depth)]
    return padded(in_shape(image, (*outer, 1, width * depth)), amounts)


@rule(exact=True, tags=FOR_VECTORS | Tag.GROWS_FILE)
def concatenate_zero_channels(pad: Pad, m: Match) -> Value:
    """pad(x), along the channels  ⇒  concat(x, 0)

    As in the shortcuts of MediaPipe's face and hand models. The zeros take a byte each in the file, up to 32 KiB.
    """
    type, last = pad.type, pad.type.rank - 1
    require(pad.padded_axes.keys() == {last} and type.is_real and pad.x.type.shape[last] <= _MOST_CHANNELS)
    require(type.is_static, "its shape is dynamic")
    require(math.prod(type.shape[:-1]) * sum(pad.amounts[last]) <= _MOST_ZEROS, "the zeros would take over 32 KiB")

    def zeros(channels: int) -> Const:
        values = np.zeros((*type.shape[:-1], channels))
        if type.quant is not None:
            return Const.quantized(values, type.quant, type.dtype)
        require(type.dtype is FLOAT32)
        return Const.quantized(values, Quantization.of(1.0), INT8).decoded()

    before, after = ([zeros(channels)] if channels else [] for channels in pad.amounts[last])
    return Concatenation((*before, pad.x, *after), last)
