"""The rules that leave less to compute."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circlefuse.ir import INT8, Quantization
from circlefuse.ops import (
    Activation,
    Add,
    AveragePool2D,
    Concatenation,
    Conv2D,
    DepthwiseConv2D,
    FullyConnected,
    Logistic,
    MaxPool2D,
    Mean,
    Mul,
    Pad,
    Padding,
    ResizeBilinear,
    ResizeNearestNeighbor,
    Split,
    SplitV,
    vector,
)
from circlefuse.rewrite import Match, rule
from circlefuse.rules.lowering.reordering import conv_before_resize, pool_before_conv
from circlefuse.rules.lowering.siblings import merge_concatenated_convs, merge_sibling_convs
from circlefuse.rules.lowering.subsampling import hoist_stride
from circlefuse.testing import ENCODINGS, applies, catches, declines, randn, reseed, tensor

RELU = Activation.RELU
NOT_HYBRID = [encoding for encoding in ENCODINGS if encoding != "dynamic"]


def conv(x, channels, kernel=1, **options):
    return Conv2D(x, randn(channels, kernel, kernel, x.type.shape[-1]), randn(channels), **options)


def image(size=8, channels=16):
    return tensor(1, size, size, channels)


@pytest.mark.parametrize("encoding", NOT_HYBRID)
@pytest.mark.parametrize(
    "average",
    [
        lambda y: AveragePool2D(y, (2, 2), (2, 2), activation=RELU),
        lambda y: AveragePool2D(y, (3, 3), (2, 2), Padding.SAME),
    ],
)
def test_an_average_moves_before_a_pointwise_conv(average, encoding):
    y = average(conv(image(), 32))
    applies(pool_before_conv, y, leaving=[type(y), Conv2D], encoding=encoding, requantize=True)


def test_a_mean_moves_unless_it_has_a_finer_grid_than_its_input():
    y = Mean(conv(image(), 32), vector((1, 2)), keep_dims=True)
    applies(pool_before_conv, y, leaving=[Mean, Conv2D])
    declines(pool_before_conv, y, encoding="int8", requantize=True, because="another grid")


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: AveragePool2D(conv(x, 32, activation=RELU), (2, 2), (2, 2)), "has a fused RELU"),
        (lambda x: [y := conv(x, 32), AveragePool2D(y, (2, 2), (2, 2))], "is a model output"),
        (lambda x: AveragePool2D(conv(x, 1), (2, 2)), "no faster"),
        (lambda x: AveragePool2D(conv(x, 32, 3), (2, 2), (2, 2)), None),
        (lambda x: MaxPool2D(conv(x, 32), (2, 2), (2, 2)), None),
        (lambda x: Mean(conv(x, 16), vector((1, 3)), keep_dims=True), None),
    ],
)
def test_pool_before_conv_declines(build, reason):
    declines(pool_before_conv, build(image()), because=reason)


def enlarged(kind, x):
    return kind(x, vector((16, 16)))


@pytest.mark.parametrize("encoding", NOT_HYBRID)
def test_a_pointwise_conv_moves_before_a_nearest_resize_exactly(encoding):
    y = conv(enlarged(ResizeNearestNeighbor, image()), 8, activation=RELU)
    applies(conv_before_resize, y, leaving=[Conv2D, ResizeNearestNeighbor], encoding=encoding)


def test_nothing_that_clamps_moves_before_a_bilinear_resize():
    y = conv(enlarged(ResizeBilinear, image()), 8)
    applies(conv_before_resize, y, leaving=[Conv2D, ResizeBilinear])
    declines(conv_before_resize, replace(y, activation=RELU), because="an activation cannot pass")
    declines(conv_before_resize, y, encoding="int8", requantize=True, because="would saturate")


def test_a_hybrid_conv_keeps_the_input_whose_range_it_rounds_by():
    options = {"encoding": "dynamic", "because": "quantizes its input at run time"}
    declines(pool_before_conv, AveragePool2D(conv(image(), 32), (2, 2), (2, 2)), **options)
    declines(conv_before_resize, conv(enlarged(ResizeNearestNeighbor, image()), 8), **options)
    declines(hoist_stride, end_of_stage(), encoding="dynamic")


def test_verification_catches_an_activation_moved_across_an_average():
    @rule
    def pools_first(pool: AveragePool2D, m: Match):
        f = m.absorb(pool.x, Conv2D, activation=True)
        return replace(f, x=replace(pool, x=f.x))

    @rule(activation=True)
    def resizes_last(f: Conv2D, m: Match):
        resize = m.absorb(f.x, ResizeBilinear)
        return replace(resize, x=replace(f, x=resize.x))

    catches(pools_first, AveragePool2D(conv(image(), 32, activation=RELU), (2, 2), (2, 2)))
    catches(resizes_last, conv(enlarged(ResizeBilinear, image()), 8, activation=RELU))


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
        lambda y: conv(Mul(y, randn(8, 8, 1)), 8, stride=(2, 2)),
        lambda y: conv(Mul(y, tensor(1, 1, 8, 16)), 8, stride=(2, 2)),
        lambda y: conv(Mul(conv(y, 8), tensor(1, 8, 8)), 8, stride=(2, 2)),
    ],
)
def test_a_stride_stays_if_other_pixels_are_needed_or_told_apart(build):
    declines(hoist_stride, build(bottleneck()))


def test_a_stride_stays_on_a_dynamic_image():
    declines(hoist_stride, conv(conv(tensor(1, -1, -1, 16), 16, 3), 8, stride=(2, 2)))


def test_verification_catches_a_stride_that_centres_on_other_pixels():
    @rule(exact=True)
    def wrong(f: Conv2D, m: Match):
        return replace(f, x=replace(m.absorb(f.x, Conv2D), stride=f.stride), stride=(1, 1))

    catches(wrong, conv(conv(image(), 16, 3), 8, stride=(2, 2)))


def int8_conv(x, channels, scale):
    y = conv(x, channels)
    return y.typed(y.type.with_quant(Quantization.of(scale, -5)))


def int8_image():
    return tensor(1, 8, 8, 64, dtype=INT8, quant=Quantization.of(0.02, 3))


@pytest.mark.parametrize("encoding", ["float32", "float16", "dynamic", "weight-only"])
def test_concatenated_convs_merge(encoding):
    x = image()
    parts = (conv(x, 4, activation=RELU), conv(x, 6, activation=RELU))
    applies(merge_concatenated_convs, Concatenation(parts, 3), leaving=[Conv2D], encoding=encoding)
    y = Concatenation((x, *parts, conv(x, 4, 3)), -1)
    applies(merge_concatenated_convs, y, leaving=[Conv2D, Conv2D, Concatenation], encoding=encoding)


def test_quantized_siblings_merge_exactly_if_their_results_share_a_grid():
    x = int8_image()
    applies(merge_concatenated_convs, Concatenation((int8_conv(x, 4, 0.3), int8_conv(x, 2, 0.3)), 3), leaving=[Conv2D])
    applies(merge_sibling_convs, [int8_conv(x, 4, 0.3), int8_conv(x, 2, 0.3)], leaving=[Conv2D, SplitV])
    declines(merge_sibling_convs, [int8_conv(x, 4, 0.3), int8_conv(x, 2, 0.2)], requantize=True)


@pytest.mark.parametrize("encoding", ["float32", "float16", "dynamic", "weight-only"])
def test_narrow_siblings_merge(encoding):
    x, row = image(8, 64), tensor(5, 64)
    applies(merge_sibling_convs, [conv(x, 4), conv(x, 4), conv(x, 4)], leaving=[Conv2D, Split], encoding=encoding)
    dense = [FullyConnected(row, randn(3, 64), randn(3)), FullyConnected(row, randn(5, 64))]
    applies(merge_sibling_convs, dense, leaving=[FullyConnected, SplitV], encoding=encoding)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: conv(x, 4, activation=RELU),
        lambda x: conv(x, 4, 3),
        lambda x: conv(image(8, 64), 4),
        lambda x: Conv2D(x, tensor(4, 1, 1, 64), randn(4)),
        lambda x: Conv2D(x, randn(4, 1, 1, 32), randn(4)),
    ],
)
def test_layers_that_differ_stay_apart(other):
    x = image(8, 64)
    declines(merge_sibling_convs, [conv(x, 4), other(x)])
    declines(merge_concatenated_convs, Concatenation((conv(x, 4), other(x)), 3))


def test_siblings_stay_apart_where_merging_loses_or_misplaces_them():
    x = image(8, 64)
    declines(merge_sibling_convs, [conv(x, 64), conv(x, 64)], because="no faster")
    declines(merge_sibling_convs, [conv(x, 4), conv(x, 2)], target="xnnpack", because="no faster")  # no SPLIT_V
    declines(merge_concatenated_convs, Concatenation((conv(x, 4), conv(x, 4)), 1))
    declines(merge_concatenated_convs, [Concatenation((y := conv(x, 4), conv(x, 4)), 3), y])


def test_verification_catches_siblings_in_the_wrong_order():
    def swapped(op, m):
        results = merge_sibling_convs.function(op, m)
        return dict(zip(results, reversed(results.values()), strict=True))

    def reversed_filters(op, m):
        merged = merge_concatenated_convs.function(op, m)
        return replace(merged, weights=merged.weights.rearranged(lambda w: w[::-1]))

    x = image(8, 64)
    parts = (conv(x, 4), conv(x, 4))
    catches(replace(merge_sibling_convs, function=swapped), parts)
    catches(replace(merge_concatenated_convs, function=reversed_filters), Concatenation(parts, 3))
