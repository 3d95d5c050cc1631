"""Pads in the forms that XNNPACK is faster on."""

from dataclasses import replace

import numpy as np
import pytest

from circlefuse.ir import Const
from circlefuse.ops import Concatenation, Conv2D, Pad, Padding, Reshape
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.padding import paddings
from circlefuse.rules.kernels.pads import concatenate_zero_channels, pad_whole_rows
from circlefuse.testing import applies, catches, declines, randn, tensor
from tests.rules.kernels.support import fitting

NONE = (0, 0)


def framed(x):
    return Pad(x, paddings([NONE, (1, 0), (2, 3), NONE]))


def deepened(x, channels=(0, 4)):
    return Pad(x, paddings([NONE, NONE, NONE, channels]))


@pytest.mark.parametrize("encoding", ["float32", "int8", "uint8"])
def test_a_colour_image_is_padded_by_rows(encoding):
    y = framed(tensor(-1, 32, 32, 3))
    applies(fitting(pad_whole_rows), y, leaving=[Reshape, Pad, Reshape], encoding=encoding, target="xnnpack")


def test_the_pad_of_one_conv_stays_for_xnnpack_to_fuse():
    x = framed(tensor(1, 32, 32, 3))
    convs = [Conv2D(x, randn(4, 3, 3, 3), randn(4), padding=Padding.VALID) for _ in range(2)]
    declines(fitting(pad_whole_rows), convs[0], target="xnnpack")
    applies(fitting(pad_whole_rows), convs, target="xnnpack")


def test_rows_of_dynamic_width_or_with_padded_channels_stay():
    declines(fitting(pad_whole_rows), framed(tensor(1, 512, -1, 3)), target="xnnpack")
    declines(fitting(pad_whole_rows), Pad(tensor(1, 32, 32, 3), paddings([NONE, *[(1, 1)] * 3])), target="xnnpack")


@pytest.mark.parametrize("encoding", ["float32", "int8", "uint8"])
def test_zero_channels_are_concatenated_and_take_a_byte_each(encoding):
    y = deepened(tensor(1, 32, 32, 24), (1, 3))
    result = applies(
        fitting(concatenate_zero_channels), y, leaving=[Concatenation], encoding=encoding, target="xnnpack"
    )
    (joined,) = result.compute_ops()
    assert [part.storage.type.nbytes for part in joined.parts[::2]] == [1024, 3072]


@pytest.mark.parametrize(("shape", "reason"), [((-1, 32, 32, 24), "is dynamic"), ((1, 128, 128, 24), "over 32 KiB")])
def test_channels_that_stay_padded(shape, reason):
    declines(fitting(concatenate_zero_channels), deepened(tensor(*shape)), target="xnnpack", because=reason)


def test_a_pad_of_long_rows_stays():
    declines(fitting(concatenate_zero_channels), deepened(tensor(1, 96, 1, 288)), target="xnnpack")


def test_zeros_in_the_wrong_place_or_without_their_zero_point_would_be_caught():
    @rule(exact=True)
    def shifted(pad: Pad, m: Match):
        return pad_whole_rows.function(replace(pad, paddings=paddings([NONE, (1, 0), (3, 2), NONE])), m)

    @rule(exact=True)
    def stored_zeros(pad: Pad, m: Match):
        x, zeros = concatenate_zero_channels.function(pad, m).parts
        return Concatenation((x, Const.from_raw(np.zeros_like(zeros.raw), zeros.type.quant)), 3)

    x = tensor(1, 32, 32, 3)
    catches(replace(shifted, when=lambda pad, _: pad.type.shape[2] > 1), framed(x), target="xnnpack")
    catches(stored_zeros, deepened(x), encoding="int8", target="xnnpack")
