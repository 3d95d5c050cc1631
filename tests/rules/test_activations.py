from dataclasses import replace

import pytest

from circlefuse import optimize
from circlefuse.ir import INT8, INT32, Const, Quantization
from circlefuse.ops import (
    Activation,
    Add,
    AveragePool2D,
    Concatenation,
    Conv2D,
    DepthwiseConv2D,
    FullyConnected,
    MaxPool2D,
    Mul,
    Relu,
    Relu6,
    ReluN1To1,
    Sub,
    Tanh,
    TransposeConv,
    vector,
)
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rules.fusion.activations import fuse_activation
from circlefuse.testing import applies, catches, declines, model_of, randn, tensor

PRODUCERS = [
    lambda x: Conv2D(x, randn(4, 3, 3, 4), randn(4)),
    lambda x: DepthwiseConv2D(x, randn(1, 3, 3, 4), randn(4)),
    lambda x: FullyConnected(x, randn(3, 4)),
    lambda x: Add(x, tensor(1, 4, 4, 4)),
    lambda x: Sub(randn(4), x),
    lambda x: Mul(x, randn(4)),
    lambda x: MaxPool2D(x, (2, 2)),
    lambda x: AveragePool2D(x, (2, 2)),
]


@pytest.mark.parametrize("clamp", [Relu, Relu6, ReluN1To1])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_activations_fuse(producer, clamp):
    (fused,) = applies(fuse_activation, clamp(producer(tensor(1, 4, 4, 4)))).compute_ops()
    assert fused.activation is clamp.bounds


def test_two_clamps_become_the_tighter():
    x = tensor(4, 4)
    (fused,) = applies(fuse_activation, Relu(Mul(x, randn(4), Activation.RELU6))).compute_ops()
    assert fused.activation is Activation.RELU6
    declines(fuse_activation, Relu(Mul(x, randn(4), Activation.RELU_N1_TO_1)), because="no one activation")


def test_what_kernels_would_ignore_is_not_fused():
    x = tensor(1, 4, 4, 4)
    declines(fuse_activation, Tanh(PRODUCERS[0](x)))
    declines(fuse_activation, Relu(Concatenation((x, x), 3)))
    spread = TransposeConv(vector((1, 8, 8, 4)), randn(4, 2, 2, 4), x, stride=(2, 2))
    declines(fuse_activation, Relu(spread), because="does not support")


def test_a_quantized_activation_is_exact_only_on_the_same_grid():
    x = tensor(1, 4, 4, 4, dtype=INT8, quant=Quantization.of(0.02, 3))
    y = PRODUCERS[0](x).typed(x.type.with_quant(Quantization.of(0.2, -5)))
    applies(fuse_activation, Relu(y).typed(y.type), leaving=[Conv2D])
    finer = Relu(y).typed(y.type.with_quant(Quantization.of(0.1, -128)))
    declines(fuse_activation, finer, because="quantized values would change")
    applies(fuse_activation, finer, requantize=True, leaving=[Conv2D])


def test_verification_catches_the_wrong_activation():
    wrong = replace(fuse_activation, function=lambda op, m: replace(m.absorb(op.x, Conv2D), activation=Activation.RELU))
    catches(wrong, Relu6(PRODUCERS[0](tensor(1, 4, 4, 4))))


def test_a_pool_cannot_take_the_scale_of_its_activation():
    pool = MaxPool2D(tensor(1, 4, 4, 4, dtype=INT8, quant=Quantization.of(0.1)), (2, 2))
    y = Relu(pool).typed(pool.type.with_quant(Quantization.of(0.05, -128)))
    declines(fuse_activation, y, requantize=True, because="cannot change scale")


def test_the_activation_of_an_integer_sum_is_never_spelled_out():
    y = Add(tensor(dtype=INT32), Const(-2), Activation.RELU)
    declines(PIPELINE.select(only=["scalars_to_vectors"]), y, target="gpu", because="only as a fused activation")


def test_what_a_gpu_leaves_to_the_cpu_keeps_a_kernel_there():
    y = Add(Mul(tensor(-1, 1, 4, 2), randn(2)), randn(2), Activation.RELU_N1_TO_1)
    result = optimize(model_of(y, "int16"), target="gpu", requantize=True, verify=False)
    assert not any(isinstance(op, ReluN1To1) for op in result.model.ops())
    assert any("fails on this RELU_N1_TO_1" in declined.reason for declined in result.journal.declined)
