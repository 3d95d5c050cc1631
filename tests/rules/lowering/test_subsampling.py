"""A stride that moves into the ops before it."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circlefuse import ops
from circlefuse.ir import INT8, Const, Quantization
from circlefuse.ops import Add, Conv2D, DepthwiseConv2D, Logistic, MaxPool2D, Mul, Pad, Padding
from circlefuse.rewrite import Match, rule
from circlefuse.rules.lowering.pools import point_pool_to_depthwise
from circlefuse.rules.lowering.subsampling import hoist_stride
from circlefuse.testing import applies, catches, declines, randn, reseed, tensor
from tests.rules.lowering.support import NOT_HYBRID, RELU, conv, image


def bottleneck(size=8):
    x = image(size)
    return Add(conv(conv(conv(x, 8, activation=RELU), 8, 3, activation=RELU), 16), x, RELU)


def end_of_stage(size=8):
    y = bottleneck(size)
    return [conv(y, 8, stride=(2, 2), activation=RELU), conv(y, 32, stride=(2, 2))]


@pytest.mark.parametrize("encoding", NOT_HYBRID)
def test_a_stride_moves_into_the_block_before_exactly(encoding):
    leaving = [Conv2D, Pad, Conv2D, Conv2D, DepthwiseConv2D, Add, Conv2D, Conv2D]
    result = applies(hoist_stride, end_of_stage(), leaving=leaving, encoding=encoding)
    strides = [op.stride[0] for op in result.compute_ops() if isinstance(op, Conv2D)]
    assert strides == [1, 2, 1, 1, 1]


def test_an_odd_size_needs_no_pad():
    assert not any(isinstance(op, Pad) for op in applies(hoist_stride, end_of_stage(9)).ops())


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    size=st.tuples(st.integers(12, 15), st.integers(12, 15)),
    kernel=st.integers(1, 4),
    dilation=st.integers(1, 2),
    own=st.sampled_from([(1, 1), (2, 1)]),
    hoisted=st.sampled_from([(2, 2), (1, 2), (3, 2)]),
    padding=st.sampled_from(Padding),
)
def test_the_kept_pixels_are_the_same_in_any_geometry(size, kernel, dilation, own, hoisted, padding):
    reseed()
    y = conv(tensor(2, *size, 16), 32, kernel, stride=own, dilation=(dilation, dilation), padding=padding)
    applies(hoist_stride, MaxPool2D(Logistic(Mul(y, randn(32))), (1, 1), hoisted))


@pytest.mark.parametrize(
    "build",
    [
        lambda y: [conv(y, 8, stride=(2, 2)), y],
        lambda y: [conv(y, 8, stride=(2, 2)), conv(y, 8)],
        lambda y: [conv(y, 8, stride=(2, 2)), conv(y, 8, stride=(2, 1))],
        lambda y: [conv(y, 8, stride=(2, 2)), conv(y, 8, 3, stride=(2, 2))],
        lambda y: [conv(y, 8, stride=(2, 2)), Logistic(y)],
        lambda y: conv(ops.Gather(y, ops.vector((1, 0, 3, 2, 5, 4, 7, 6)), 1), 8, stride=(2, 2)),
        lambda y: conv(MaxPool2D(y, (3, 3), padding=Padding.SAME), 8, stride=(2, 2)),
        lambda y: conv(Mul(y, randn(8, 8, 1)), 8, stride=(2, 2)),
        lambda y: conv(Mul(y, tensor(1, 1, 8, 16)), 8, stride=(2, 2)),
        lambda y: conv(Mul(conv(y, 8), tensor(1, 8, 8)), 8, stride=(2, 2)),
    ],
)
def test_a_stride_stays_if_other_pixels_are_needed_or_told_apart(build):
    declines(hoist_stride, build(bottleneck()))


def test_a_stride_stays_on_a_dynamic_image():
    declines(hoist_stride, conv(conv(tensor(1, -1, -1, 16), 16, 3), 8, stride=(2, 2)), because="is dynamic")


def test_an_image_with_a_dynamic_number_of_channels_is_not_subsampled():
    declines(
        point_pool_to_depthwise, MaxPool2D(tensor(1, 8, 8, -1), (1, 1), (2, 2)), because="number of channels is dynamic"
    )


# Each works on every pixel alone.
PIXELWISE = {
    "fan-out": lambda y: Mul(y, Logistic(y)),
    "softmax": ops.Softmax,
    "mean of the channels": lambda y: ops.Sub(y, ops.Mean(y, ops.vector((3,)), keep_dims=True)),
    "channels joined": lambda y: ops.Concatenation((y, Logistic(y)), 3),
    "channels cut": lambda y: ops.Slice(y, ops.vector((0, 0, 0, 4)), ops.vector((1, 8, 8, 8))),
    "channels split": lambda y: Mul((halves := ops.Split(Const(3), y, 2)).result(0), halves.result(1)),
}


@pytest.mark.parametrize("name", PIXELWISE)
def test_a_stride_passes_what_works_on_each_pixel_alone(name):
    result = applies(hoist_stride, conv(PIXELWISE[name](conv(image(), 16, 3)), 8, stride=(2, 2)))
    assert [op.stride for op in result.compute_ops() if isinstance(op, Conv2D)] == [(2, 2), (1, 1)]


def test_a_shortcut_that_a_wide_conv_reads_too_is_still_computed_whole():
    x = Logistic(conv(image(), 16, 3))
    leaving = [Conv2D, Logistic, Pad, Conv2D, DepthwiseConv2D, Add, Conv2D]
    applies(hoist_stride, conv(Add(conv(x, 16, 3), x), 8, stride=(2, 2)), leaving=leaving)


def test_verification_catches_a_stride_that_centres_on_other_pixels():
    @rule(exact=True)
    def wrong(f: Conv2D, m: Match):
        return replace(f, x=replace(m.absorb(f.x, Conv2D), stride=f.stride), stride=(1, 1))

    catches(wrong, conv(conv(image(), 16, 3), 8, stride=(2, 2)))


def test_a_hybrid_conv_keeps_the_input_whose_range_it_rounds_by():
    declines(hoist_stride, end_of_stage(), encoding="dynamic")


def test_a_stride_that_would_leave_a_quantize_with_leftovers_needs_requantize():
    def strided(size):
        x = conv(tensor(1, size, size, 8, dtype=INT8, quant=Quantization.of(0.1)), 12).with_range(-9, 9)
        y = ops.Quantize(x).typed(x.type.with_quant(Quantization.of(0.03)))
        return conv(y, 8, stride=(2, 2)).with_range(-9, 9)

    applies(hoist_stride, strided(8))
    declines(hoist_stride, strided(6), because="quantized values would change")
