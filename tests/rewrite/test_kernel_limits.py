"""Rewrites that are right in real numbers, and that a kernel would refuse or round differently."""

import numpy as np
import pytest

import circlefuse
from circlefuse.ir import INT8, INT16, Const, DType, Opaque, Quantization, TensorType
from circlefuse.ir.build import build_graph
from circlefuse.ops import (
    Add,
    Composite,
    Conv2D,
    DepthwiseConv2D,
    Dequantize,
    Linear,
    Mul,
    Quantize,
    Relu,
    Slice,
    Tanh,
    vector,
)
from circlefuse.rules.fusion.activations import fuse_activation
from circlefuse.rules.fusion.batch_norm import fold_affine, mul_add_to_depthwise
from circlefuse.rules.layout.convolutions import drop_unused_outputs
from circlefuse.rules.lowering.precision import widen_hybrid_weights
from circlefuse.targets import target_named
from circlefuse.testing import applies, declines, model_of, randn, tensor


def on_grid(op, scale, zero_point=0):
    return op.typed(op.type.with_quant(Quantization.of(scale, zero_point)))


def conv(x):
    return Conv2D(x, randn(4, 1, 1, 4), randn(4))


def int8_conv(scale, zero_point=0):
    return on_grid(conv(tensor(1, 6, 6, 4, dtype=INT8, quant=Quantization.of(0.03))), scale, zero_point)


def two_channels(y):
    return Slice(y, vector((0, 0, 0, 0)), vector((1, 6, 6, 2)))


def test_a_hidden_clamp_is_spelled_out_only_where_that_changes_no_value():
    applies(drop_unused_outputs, two_channels(int8_conv(6 / 255, -128)))
    declines(drop_unused_outputs, two_channels(int8_conv(6.033 / 255, -128)), because="acts as a RELU6")
    declines(drop_unused_outputs, two_channels(int8_conv(1 / 126.6)), because="acts as a RELU_N1_TO_1")


def test_a_narrow_range_hides_a_relu_too():
    shifted = on_grid(Add(int8_conv(0.05, -127), randn(4)), 0.1)
    declines(fold_affine, shifted, requantize=True, because="acts as a RELU")


def test_a_fused_activation_keeps_the_requantization_scale_in_range():
    declines(fuse_activation, on_grid(Relu(int8_conv(0.2)), 1e-7, -128), requantize=True, because="XNNPACK")


def test_a_power_of_two_add_on_a_finer_grid_takes_the_general_kernel():
    a, b = (tensor(8, 8, dtype=INT16, quant=Quantization.of(2**-12)) for _ in range(2))
    total = on_grid(Add(a, b, pot_scale_int16=True), 2**-12)
    (fused,) = applies(fuse_activation, on_grid(Relu(total), 2**-14), requantize=True).compute_ops()
    assert not fused.pot_scale_int16


def quantized(y):
    return Quantize(y).typed(TensorType(y.type.shape, INT16, Quantization.of(3e-4)))


def called(function, x):
    body = build_graph([function(tensor(*x.type.shape))])
    return Composite((x,), "example", body)


def batch_normed(x):
    return Mul(conv(x), randn(4))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: quantized(called(batch_normed, x)),
        lambda x: called(lambda y: Dequantize(quantized(y)), batch_normed(x)),
    ],
)
def test_floats_that_another_subgraph_quantizes_stay_as_they_are(model):
    declines(fold_affine, model(tensor(1, 6, 6, 4)), because="quantized values would change")


def test_a_subgraph_beside_a_quantization_is_still_rewritten():
    x = tensor(1, 6, 6, 4)
    applies(fold_affine, [called(batch_normed, x), quantized(Tanh(x))])


def test_no_op_is_left_reading_a_variable_twice():
    handle = tensor(dtype=DType.named("RESOURCE"))
    value = Add(Opaque((handle,), "READ_VARIABLE", True).typed(TensorType((4,))), Const(np.float32(0)))
    result = circlefuse.optimize(model_of(Add(value, value)), verify=False)
    assert not result.journal.patches
    assert any("XNNPACK would crash" in declined.reason for declined in result.journal.declined)


@pytest.mark.parametrize("target", ["portable", "xnnpack", "tflm"])
def test_no_rewrite_makes_a_float_depthwise_convolution_that_the_builtin_kernel_hangs_on(target):
    eager = target_named(target).derive("eager", cost=lambda op, cost: cost * (1 if isinstance(op, Linear) else 1000))

    def batch_norm(channels):
        return Add(Mul(tensor(1, 2, 2, channels), randn(channels)), randn(channels))

    applies(mul_add_to_depthwise, batch_norm(4832), target=eager)
    declines(mul_add_to_depthwise, batch_norm(4833), target=eager, because="would hang")
    applies(mul_add_to_depthwise, model_of(batch_norm(4840), "int8"), target=eager, requantize=True)


def test_a_hybrid_depthwise_convolution_of_that_width_stays_hybrid():
    y = DepthwiseConv2D(tensor(1, 3, 3, 4840), randn(1, 3, 3, 4840), randn(4840))
    declines(widen_hybrid_weights, y, encoding="dynamic", target="xnnpack", because="would hang")
