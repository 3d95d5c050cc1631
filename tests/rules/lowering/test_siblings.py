"""Layers of one input as a single wider one."""

from dataclasses import replace

import pytest

from circlefuse.ir import INT8, Quantization
from circlefuse.ops import Add, Concatenation, Conv2D, FullyConnected, Split, SplitV, Squeeze
from circlefuse.rules.lowering.siblings import merge_concatenated_convs, merge_sibling_convs
from circlefuse.testing import applies, catches, declines, randn, tensor
from tests.rules.lowering.support import RELU, conv, image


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


def test_quantized_siblings_merge_exactly_if_their_results_are_quantized_alike():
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


def test_siblings_stay_apart_behind_a_shift_that_the_cpu_reads():
    """As behind BERT's norms, whose residual may be added on the CPU."""
    x = Add(image(8, 64), randn(64))
    siblings = [conv(x, 4), conv(x, 4)]
    applies(merge_sibling_convs, [*siblings, Add(x, image(8, 64))], leaving=[Add, Conv2D, Split, Add], target="xnnpack")
    declines(merge_sibling_convs, [*siblings, Squeeze(x, (0,))], because="which the CPU reads", target="xnnpack")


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
