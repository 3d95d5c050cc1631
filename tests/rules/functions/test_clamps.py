import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circlefuse.ir import INT8, INT32, Const, Quantization, TensorType
from circlefuse.ops import (
    Activation,
    Conv2D,
    Maximum,
    Minimum,
    Mul,
    Relu,
    Relu6,
    ReluN1To1,
    Tanh,
    TransposeConv,
    vector,
)
from circlefuse.rules.functions.clamps import fuse_bounds, merge_clamps
from circlefuse.testing import applies, catches, declines, randn, tensor

BOTH = [fuse_bounds, merge_clamps]


def clip(x, low, high):
    return Maximum(Const(float(low)), Minimum(x, Const(float(high))))


def conv(**options):
    return Conv2D(tensor(1, 6, 6, 4), randn(4, 3, 3, 4), randn(4), **options)


@pytest.mark.parametrize("encoding", ["float32", "float16"])
@pytest.mark.parametrize(("low", "high", "kind"), [(0, 6, Relu6), (-1, 1, ReluN1To1), (0, math.inf, Relu)])
def test_bounds_become_an_activation(low, high, kind, encoding):
    applies(BOTH, clip(tensor(64), low, high), leaving=[kind], encoding=encoding)
    (fused,) = applies(BOTH, clip(conv(), low, high), leaving=[Conv2D], encoding=encoding).compute_ops()
    assert fused.activation is kind.bounds


def test_a_bound_joins_an_activation():
    applies(BOTH, Relu(Minimum(tensor(64), Const(6.0))), leaving=[Relu6])
    (fused,) = applies(BOTH, Minimum(conv(activation=Activation.RELU), Const(6.0))).compute_ops()
    assert fused.activation is Activation.RELU6
    applies(BOTH, Minimum(Maximum(conv(), Const(0.0)), Const(4.0)), leaving=[Conv2D, Minimum])


def test_an_op_that_takes_no_activation_keeps_one_clamp():
    y = TransposeConv(vector((1, 8, 8, 4)), randn(4, 3, 3, 4), tensor(1, 4, 4, 4), stride=(2, 2))
    applies(BOTH, clip(y, 0, 6), leaving=[TransposeConv, Relu6])


def test_infinite_and_repeated_bounds_go():
    applies(BOTH, Tanh(clip(tensor(64), -math.inf, math.inf)), leaving=[Tanh])
    applies(BOTH, clip(clip(tensor(64), -0.5, 2), -2, 0.5), leaving=[Maximum, Minimum])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.sampled_from([-7, -1, 0, 1, 6, 7]), min_size=3, max_size=6))
def test_any_chain_of_bounds_ends_in_two_at_most(bounds):
    y = Mul(tensor(64), Const(5.0))
    for bound in bounds:
        y = (Minimum if bound > 0 else Maximum)(y, Const(float(bound)))
    assert len(list(applies(BOTH, y).compute_ops())) <= 3


def test_what_is_no_activation():
    x = tensor(4, 8)
    declines(BOTH, clip(x, 0, 6.0001))
    declines(BOTH, clip(x, 0, 1))
    declines(BOTH, clip(x, 6, 0))
    declines(BOTH, Relu(Minimum(x, Const([6.0] * 7 + [5.0]))))
    declines(BOTH, Relu(Minimum(tensor(4, 1), Const(np.full(8, 6.0)))))
    declines(BOTH, Maximum(Minimum(tensor(8, dtype=INT32), Const(6)), Const(0)))
    capped = Minimum(x, Const(6.0))
    declines(BOTH, [Relu(capped), capped])


def quantized_clip(scale, constant_scale):
    grid = Quantization.of(scale, -20)
    type = TensorType((1, 6, 6, 4), INT8, grid)
    x = tensor(1, 6, 6, 4, dtype=INT8, quant=Quantization.of(0.02, 3))
    low, high = (Const.quantized(np.array(v), Quantization.of(constant_scale, -20), INT8) for v in (0.0, 6.0))
    return Maximum(Minimum(replace(conv(), x=x).typed(type), high).typed(type), low).typed(type)


def test_quantized_bounds_fuse_bit_for_bit():
    (fused,) = applies(BOTH, quantized_clip(0.07, 0.07), leaving=[Conv2D]).compute_ops()
    assert fused.activation is Activation.RELU6
    declines(BOTH, quantized_clip(0.07, 0.1))


def test_a_range_that_ends_just_above_six_is_no_relu6():
    grid = Quantization.of(6.03 / 255, -128)
    type, x = TensorType((1, 6, 6, 4), INT8, grid), tensor(1, 6, 6, 4, dtype=INT8, quant=Quantization.of(0.02, 3))
    y = Maximum(replace(conv(), x=x).typed(type), Const.quantized(np.array(0.0), grid, INT8)).typed(type)
    declines(fuse_bounds, y, because="acts as a RELU6")  # spelling that out would cut off one step more


def test_verification_catches_a_lost_bound():
    def only_relu(right):
        return replace(right, function=lambda op, m: Relu(right.function(op, m).x))

    def unfused(op, m):
        return replace(fuse_bounds.function(op, m), activation=Activation.RELU)

    catches(only_relu(merge_clamps), clip(Tanh(tensor(64)), -1, 1))
    catches(replace(fuse_bounds, function=unfused), clip(conv(), 0, 6))
