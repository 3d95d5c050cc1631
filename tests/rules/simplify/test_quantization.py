"""Casts, and conversions to and from quantized types."""

import pytest

from circlefuse import ops
from circlefuse.ir import INT32, Quantization
from circlefuse.rules.simplify import SIMPLIFY
from circlefuse.rules.simplify.quantization import fold_requantization
from circlefuse.testing import declines
from tests.rules.simplify.support import COARSE, cast, image, int8, quantized

# What a rule could take for its case, and the reason that it gives, if any.
TRAPS = {
    "a cast that truncates": (lambda: cast(cast(image(), INT32), image().type.dtype), None),
    "fake quantization": (lambda: ops.Tanh(ops.Dequantize(quantized(image()))), "quantized values would change"),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_near_miss_is_left_alone(trap):
    make, reason = TRAPS[trap]
    declines(SIMPLIFY, make(), because=reason)


def test_int8_arithmetic_that_could_wrap_around_is_not_chosen():
    product = ops.Mul(ops.Dequantize(int8(64, 64)), ops.Dequantize(int8(64, 64)))
    declines(SIMPLIFY, quantized(product, Quantization.of(1e-4, 1)), requantize=True, because="could overflow")


def test_a_range_that_acts_as_a_relu_stays():
    y = ops.Tanh(ops.Dequantize(quantized(image(), Quantization.of(0.05, -128))))
    declines(SIMPLIFY, y, requantize=True, because="acts as a RELU")


def test_a_slow_int8_kernel_is_not_chosen():
    squared = ops.SquaredDifference(ops.Dequantize(int8(64, 64)), ops.Dequantize(int8(64)))
    declines(SIMPLIFY, quantized(squared, Quantization.of(0.7, -128)), requantize=True, because="no faster")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (ops.Rsqrt, "would fail on a negative number"),
        (ops.Logistic, "has a fixed scale"),
        (lambda x: ops.ResizeBilinear(x, ops.vector((8, 8))), "cannot change scale"),
    ],
)
def test_what_has_no_int8_kernel_at_these_scales_stays_in_float(function, reason):
    y = quantized(function(ops.Dequantize(int8(1, 4, 4, 2))), COARSE)
    declines(SIMPLIFY, y, requantize=True, because=reason)


def test_a_narrow_range_is_not_widened_to_its_readers():
    y = quantized(quantized(int8(4, 4), Quantization.of(0.02)), Quantization.of(0.1))
    declines(fold_requantization, y, requantize=True, because="it saturates")


def test_a_narrow_range_between_two_wide_ones_stays():
    y = quantized(quantized(int8(4, 4), Quantization.of(0.003)), COARSE)
    declines(SIMPLIFY, y, requantize=True, because="it saturates")


def test_a_scale_does_not_move_far():
    total = ops.Add(int8(4, 4), int8(4, 4)).typed(int8(4, 4).type)
    declines(SIMPLIFY, quantized(total, Quantization.of(5.0)), requantize=True, because="would change too much")
