"""Depthwise convolutions that have no fast kernel."""

from dataclasses import replace

import pytest

from circlefuse.ops import Activation, Add, Conv2D, DepthwiseConv2D, Pad, Padding, Reshape, Slice
from circlefuse.rewrite import Match, rule
from circlefuse.rules.kernels.depthwise import depthwise_to_conv, split_large_depthwise
from circlefuse.testing import applies, catches, declines, randn, tensor
from tests.rules.kernels.support import fitting, slow_on


def depthwise(x, kernel, multiplier=1, **options):
    outputs = x.type.shape[-1] * multiplier
    return DepthwiseConv2D(x, randn(1, *kernel, outputs), randn(outputs), **options)


@pytest.mark.parametrize("encoding", ["float32", "float16", "weight-only", "dynamic"])
def test_a_long_filter_is_cut_in_two(encoding):
    y = depthwise(tensor(-1, 1, 40, 32), (1, 31), activation=Activation.RELU)
    leaving = [Pad, Slice, DepthwiseConv2D, Slice, DepthwiseConv2D, Add]
    applies(fitting(split_large_depthwise), y, leaving=leaving, encoding=encoding, target="xnnpack")


@pytest.mark.parametrize(
    ("kernel", "options", "pieces"),
    [
        ((7, 7), {}, 3),
        ((9, 9), {"stride": (2, 2)}, 4),
        ((6, 5), {"dilation": (2, 2), "padding": Padding.VALID, "multiplier": 2}, 2),
    ],
)
def test_a_large_filter_is_cut_into_few_pieces(kernel, options, pieces):
    y = depthwise(tensor(1, 14, 13, 4), kernel, **options)
    result = applies(split_large_depthwise, y, target=slow_on(y))
    assert sum(isinstance(op, DepthwiseConv2D) for op in result.ops()) == pieces


@pytest.mark.parametrize(
    ("shape", "encoding", "reason"),
    [
        ((1, 8, 8, 8), "int8", "would be rounded"),
        ((1, -1, 8, 8), "float32", "is dynamic"),
    ],
)
def test_filters_that_stay_whole(shape, encoding, reason):
    y = depthwise(tensor(*shape), (7, 7))
    declines(split_large_depthwise, y, encoding=encoding, requantize=True, target=slow_on(y), because=reason)


def test_a_huge_filter_stays_whole():
    y = depthwise(tensor(1, 4, 4, 1), (51, 51))
    declines(split_large_depthwise, y, target=slow_on(y), because="over 64 pieces")


@pytest.mark.parametrize("encoding", ["float32", "float16", "weight-only", "int8", "uint8"])
def test_a_large_filter_goes_on_the_diagonal_of_groups(encoding):
    y = depthwise(tensor(1, -1, 14, 24), (7, 7), activation=Activation.RELU)
    (conv,) = applies(fitting(depthwise_to_conv), y, encoding=encoding, requantize=True, target="xnnpack").compute_ops()
    assert conv.groups == 3


def test_a_multiplier_keeps_each_output_with_its_input():
    y = depthwise(tensor(1, 6, 6, 12), (3, 3), multiplier=3, stride=(2, 2))
    applies(depthwise_to_conv, y, leaving=[Conv2D], encoding="int8", requantize=True, target=slow_on(y))


def test_a_colour_image_is_folded_at_once():
    y = depthwise(tensor(-1, 40, 42, 3), (3, 3), padding=Padding.VALID)
    assert {type(op) for op in applies(fitting(depthwise_to_conv), y, target="xnnpack").ops()} == {Conv2D, Reshape}


@pytest.mark.parametrize(
    ("channels", "encoding", "reason"),
    [
        (11, "float32", "no groups"),
        (8, "dynamic", "either way"),
        (8, "int16", "either way"),
        (8, "int8", "would change"),
    ],
)
def test_depthwise_convs_that_stay(channels, encoding, reason):
    y = depthwise(tensor(1, 8, 8, channels), (7, 7))
    declines(depthwise_to_conv, y, encoding=encoding, target=slow_on(y), because=reason)


def test_a_bias_in_every_piece_would_be_caught():
    @rule
    def wrong(op: DepthwiseConv2D, m: Match):
        total = split_large_depthwise.function(op, m)
        return Add(total.a, replace(total.b, bias=op.bias))

    y = depthwise(tensor(1, 1, 40, 4), (1, 31))
    catches(replace(wrong, when=split_large_depthwise.when), y, target=slow_on(y))
