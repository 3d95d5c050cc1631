from dataclasses import replace

import numpy as np
import pytest

import circlefuse
from circlefuse.ir import FLOAT32, INT8, Const, Quantization, TensorType
from circlefuse.ops import (
    Activation,
    Add,
    Arithmetic,
    AveragePool2D,
    Concatenation,
    Conv2D,
    DepthwiseConv2D,
    Div,
    FullyConnected,
    Linear,
    MaxPool2D,
    Mean,
    Mul,
    Relu,
    Sqrt,
    Sub,
    TransposeConv,
    reshape,
    vector,
)
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.affine import affine_chain
from circlefuse.rules.common.weights import parameters
from circlefuse.rules.fusion.batch_norm import fold_affine, fold_affine_backward, merge_affine, mul_add_to_depthwise
from circlefuse.testing import ENCODINGS, applies, catches, declines, model_of, positive, randn, tensor
from tests.formats.bindings import run

RELU = Activation.RELU


def conv(x=None, **options):
    return Conv2D(x or tensor(1, 6, 6, 4), randn(4, 3, 3, 4), randn(4), **options)


def signed(channels):
    return Const(positive(channels).values * np.resize([1, -1], channels))


def batch_norm(x, scale=None):
    channels = x.type.shape[-1]
    return Add(Mul(x, scale or signed(channels)), randn(channels))


LINEAR = {
    "conv": conv,
    "depthwise": lambda: DepthwiseConv2D(tensor(1, 6, 6, 2), randn(1, 3, 3, 4), randn(4)),
    "transposed": lambda: TransposeConv(vector((1, 8, 8, 4)), randn(4, 3, 3, 4), tensor(1, 4, 4, 4), stride=(2, 2)),
    "dense": lambda: FullyConnected(tensor(16, 16), randn(16, 16)),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("kind", LINEAR)
def test_batch_norm_folds_in_every_encoding(kind, encoding):
    f = LINEAR[kind]()
    result = applies(fold_affine, batch_norm(f), leaving=[type(f)], encoding=encoding, requantize=True)
    (folded,) = result.compute_ops()
    stored = {"float32": "float32", "float16": "float16", "uint8": "uint8"}.get(encoding, "int8")
    assert str(folded.weights.storage.type.dtype) == stored


def test_a_spelled_out_batch_norm_folds():
    deviation = Sqrt(Add(positive(4), Const(1e-3)))
    applies(PIPELINE, Add(randn(4), Mul(randn(4), Div(Sub(conv(), randn(4)), deviation))), leaving=[Conv2D])


def test_a_chain_of_folds_rounds_once():
    weights, scales = randn(4, 3, 3, 4), [positive(4) for _ in range(3)]
    y = Conv2D(tensor(1, 6, 6, 4), weights, randn(4))
    for scale in scales:
        y = Mul(y, scale)
    (folded,) = applies(fold_affine, y, encoding="float16").compute_ops()
    half = [c.values.astype(np.float16).astype(np.float64) for c in (weights, *scales)]
    once = (half[0] * np.prod(half[1:], axis=0).reshape(4, 1, 1, 1)).astype(np.float16)
    np.testing.assert_array_equal(folded.weights.storage.raw, once)
    assert folded.bias.storage.type.dtype is FLOAT32


def test_the_last_activation_is_carried():
    (folded,) = applies(fold_affine, Sub(randn(4), conv(), Activation.RELU6)).compute_ops()
    assert folded.activation is Activation.RELU6


def test_no_activation_goes_into_a_transposed_conv():
    y = Add(Mul(LINEAR["transposed"](), signed(4)), randn(4), RELU)
    folded, _ = applies(fold_affine, y, leaving=[TransposeConv, Relu]).compute_ops()
    assert folded.activation is Activation.NONE


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda y: Add(Mul(y, randn(4)), y), "has another reader"),
        (lambda y: [Mul(y, randn(4)), y], "is a model output"),
        (lambda y: Mul(replace(y, activation=RELU), randn(4)), "has a fused RELU"),
        (lambda y: Mul(y, randn(1, 1, 1, 1, 4)), "raises the rank"),
        (lambda y: Mul(y, randn(6, 1)), None),
        (lambda y: Div(randn(4), y), None),
        (lambda y: Div(y, Const([1.0, 0.0, 1.0, 1.0])), "not finite"),
        (lambda y: Mul(replace(y, weights=tensor(4, 3, 3, 4)), randn(4)), "computed at run time"),
    ],
)
def test_fold_affine_declines(build, reason):
    declines(fold_affine, build(conv()), because=reason)


def test_float16_weights_neither_overflow_nor_vanish():
    y = Conv2D(tensor(1, 4, 4, 1), Const(np.full((1, 1, 1, 1), 300.0)), randn(1))
    declines(fold_affine, Mul(y, Const(300.0)), encoding="float16", because="overflow float16")
    y = Conv2D(tensor(1, 4, 4, 1), Const(np.full((1, 1, 1, 1), 1e-4)), randn(1))
    declines(fold_affine, Mul(y, Const(1e-4)), encoding="float16", because="lose too much precision")


def test_quantized_folds_need_the_flag():
    declines(fold_affine, batch_norm(conv()), encoding="int8", because="quantized values would change")


def int8(scale, zero_point, shape=(1, 6, 6, 4)):
    return TensorType(shape, INT8, Quantization.of(scale, zero_point))


def int8_conv(output):
    return conv(tensor(1, 6, 6, 4, dtype=INT8, quant=Quantization.of(0.02, 3))).typed(output)


def test_a_range_that_acts_as_a_relu_is_carried_or_declined():
    y = Mul(int8_conv(int8(0.1, -128)), positive(4)).typed(int8(0.2, 0))
    declines(fold_affine, y, requantize=True, because="acts as a RELU")
    (folded,) = applies(fold_affine_backward, y, requantize=True).compute_ops()
    assert folded.activation is RELU
    y = Mul(int8_conv(int8(6 / 255, -128)), positive(4)).typed(int8(0.2, 0))
    declines(PIPELINE, y, requantize=True, because="RELU6")


def test_a_bias_that_overflows_declines():
    y = Add(int8_conv(int8(0.3, 0)), Const(1e7)).typed(int8(1e5, 0))
    declines(fold_affine, y, requantize=True, because="overflows int32")


def test_a_scale_that_xnnpack_refuses_declines():
    y = Mul(int8_conv(int8(0.3, 0)), Const(1e4)).typed(int8(1e-3, 0))
    declines(fold_affine, y, requantize=True, because="XNNPACK")


@pytest.mark.parametrize("encoding", ["float32", "float16", "int8", "int16"])
@pytest.mark.parametrize(
    "between",
    [
        lambda y: reshape(y, (1, 36, 4)),
        lambda y: MaxPool2D(y, (2, 2), (2, 2)),
        lambda y: Concatenation((y, conv(y.x)), 1),
        lambda y: Concatenation((y, conv(y.x)), 3),
    ],
)
def test_batch_norm_folds_back_through_other_ops(between, encoding):
    y = between(conv())
    result = applies(PIPELINE, batch_norm(y, positive(y.type.shape[-1])), encoding=encoding, requantize=True)
    assert not any(isinstance(op, Arithmetic) for op in result.ops())


def test_what_a_scale_can_and_cannot_pass():
    applies(fold_affine_backward, Mul(conv(activation=RELU), positive(4)), leaving=[Conv2D])
    applies(fold_affine_backward, batch_norm(Mean(conv(), vector((1, 2)))), leaving=[Conv2D, Mean])
    declines(fold_affine_backward, Mul(conv(activation=RELU), signed(4)), because="negative scale")
    declines(fold_affine_backward, Add(conv(activation=RELU), randn(4)), because="a shift cannot pass")
    declines(fold_affine_backward, Mul(conv(activation=Activation.RELU6), positive(4)), because="RELU6")
    declines(fold_affine_backward, Mul(MaxPool2D(conv(), (2, 2)), signed(4)), because="negative scale")
    declines(fold_affine_backward, Mul(reshape(conv(), (1, 6, 4, 6)), randn(6)), because="moves the channels")
    declines(fold_affine_backward, Add(AveragePool2D(conv(), (2, 2)), randn(4), RELU), because="activation cannot")


@pytest.mark.parametrize("shape", [(), (4,), (1, 1, 4), (1, 1, 1, 4)])
@pytest.mark.parametrize("swap", [False, True])
def test_mul_add_becomes_a_depthwise_conv(shape, swap):
    order = -1 if swap else 1
    y = Add(*(Mul(*(tensor(1, 4, 4, 4), randn(*shape))[::order]), randn(*shape))[::order], RELU)
    (depthwise,) = applies(mul_add_to_depthwise, y, leaving=[DepthwiseConv2D]).compute_ops()
    assert (depthwise.kernel, depthwise.activation) == ((1, 1), RELU)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_mul_add_becomes_a_depthwise_conv_in_every_encoding(encoding):
    applies(
        mul_add_to_depthwise,
        batch_norm(tensor(1, 8, 8, 4)),
        leaving=[DepthwiseConv2D],
        encoding=encoding,
        requantize=True,
    )


def test_mul_add_to_depthwise_declines():
    declines(mul_add_to_depthwise, batch_norm(tensor(1, 4, 4)), because="not NHWC")
    declines(mul_add_to_depthwise, Add(Mul(tensor(1, 4, 4, 4), randn(4), RELU), randn(4)), because="no faster")
    declines(mul_add_to_depthwise, Add(Mul(tensor(1, 4, 4, 4), randn(4, 1)), randn(4, 1)))
    declines(mul_add_to_depthwise, Add(Mul(tensor(1, 4, 4, 1), randn(4)), randn(4)), because="widens its input")
    declines(mul_add_to_depthwise, Add(Mul(tensor(1, 4, 4, -1), randn(1)), randn(1)), because="channels is dynamic")
    declines(mul_add_to_depthwise, batch_norm(tensor(1, 1, 8, 4)), encoding="int8", requantize=True, because="so few")


def test_affine_chains_merge():
    x = tensor(5, 4)
    applies(merge_affine, Div(Mul(x, Const(3.0)), Const(7.0)), leaving=[Mul])
    applies(merge_affine, Add(Sub(randn(4), x), randn(4)), leaving=[Sub])
    applies(merge_affine, batch_norm(batch_norm(x)), leaving=[Mul, Add])
    declines(merge_affine, batch_norm(x), because="no faster")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_verification_catches_a_bias_left_unscaled(encoding):
    @rule
    def wrong(op: Arithmetic, m: Match):
        y, s, t = affine_chain(op, m)
        f = m.absorb(y, Linear)
        w, b = parameters(f)
        return replace(f, weights=w.scaled(s, f.out_axis), bias=Const(b + t))

    y = replace(conv(), bias=Const([4.0, -4.0, 3.0, 5.0]))
    catches(wrong, Mul(y, signed(4)), encoding=encoding, requantize=True)


def test_verification_catches_a_negative_scale_through_a_relu():
    @rule
    def wrong(op: Mul, m: Match):
        f = m.absorb(op.a, Linear, activation=True)
        w, b = parameters(f)
        return replace(f, weights=w.scaled(op.b.values, 0), bias=Const(b * op.b.values))

    catches(wrong, Mul(conv(activation=RELU), signed(4)))


@pytest.mark.parametrize("right", [mul_add_to_depthwise, merge_affine])
def test_verification_catches_a_dropped_activation(right):
    wrong = replace(right, activation=True)  # it now answers for the activation, and does nothing about it
    catches(wrong, Add(Mul(Mul(tensor(1, 4, 4, 4), signed(4)), signed(4)), randn(4), RELU))


@pytest.mark.parametrize("source", [lambda: tensor(1, 6, 6, 4), conv])
def test_rounding_by_a_magic_constant_stays(source):
    magic = Const(1.5 * 2**23)
    model = model_of(Sub(Add(source(), magic), magic))
    x = np.random.default_rng(0).standard_normal((1, 6, 6, 4), np.float32)
    result = circlefuse.optimize(model, verify=False).model
    assert np.array_equal(run(circlefuse.to_bytes(result), x), run(circlefuse.to_bytes(model), x))


@pytest.mark.parametrize("huge", [1e9, np.finfo(np.float32).max])
def test_a_bias_after_a_mask_is_not_swallowed(huge):
    bias = randn(4)
    masked = Add(Mul(Sub(tensor(1, 6, 6, 4), Const(1.0)), Const(huge)), bias)
    result = circlefuse.optimize(model_of(masked), verify=False).model
    (y,) = run(circlefuse.to_bytes(result), np.ones((1, 6, 6, 4), np.float32))
    assert np.array_equal(y[0, 0, 0], bias.raw)


def test_an_infinite_bias_is_not_scaled():
    masked = FullyConnected(tensor(4, 4), randn(2, 4), Const([1.0, -np.inf]))
    declines(fold_affine, Mul(masked, Const([2.0, 0.0])), because="not finite")


def test_a_bias_that_cannot_take_a_shift():
    x, weights = tensor(4, 4), randn(4, 4)
    declines(fold_affine, batch_norm(FullyConnected(x, weights, tensor(4))), because="computed at run time")
    rounding = Const(np.full(4, 2.0**20))
    declines(fold_affine, Sub(FullyConnected(x, weights, rounding), rounding), because="huge bias")


def test_scales_that_underflow_together_stay_apart():
    declines(merge_affine, Mul(Mul(tensor(4), Const(1e-25)), Const(1e-25)), because="underflows")


def test_clamps_that_a_scale_cannot_pass():
    y = Mul(conv(activation=RELU), positive(4), Activation.RELU_N1_TO_1)
    declines(fold_affine_backward, y, because="no one activation")
    y = batch_norm(Mean(conv(), vector((1, 2))))
    declines(fold_affine_backward, y, encoding="int8", requantize=True, because="would saturate")
