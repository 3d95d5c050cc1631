"""The rules that keep a graph on its accelerator."""

from dataclasses import replace

import numpy as np
import pytest

from circlefuse import compare
from circlefuse.ir import INT8, Const, Quantization, TensorType
from circlefuse.ops import (
    Activation,
    Add,
    AveragePool2D,
    Concatenation,
    Conv2D,
    DepthwiseConv2D,
    Dequantize,
    Div,
    FullyConnected,
    HardSwish,
    Maximum,
    MaxPool2D,
    Mean,
    Pad,
    Padding,
    PadV2,
    Prelu,
    Quantize,
    Relu,
    Relu6,
    Slice,
    Softmax,
    Split,
    SplitV,
    vector,
)
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Match, rule
from circlefuse.rules.lowering.padding import (
    narrow_paddings,
    pad_max_pool_with_zeros,
    pad_to_concatenation,
    pad_with_zeros,
)
from circlefuse.rules.lowering.pools import average_pool_to_depthwise, global_pool_to_mean, point_pool_to_depthwise
from circlefuse.rules.lowering.precision import (
    clamp_to_requantize,
    compute_in_float,
    widen_hybrid_weights,
    widen_legacy_weights,
)
from circlefuse.rules.lowering.splits import split_to_slices
from circlefuse.targets import TARGETS
from circlefuse.testing import applies, catches, declines, model_of, positive, randn, tensor
from tests.rules.lowering.support import RELU

XNNPACK = {"target": "xnnpack"}
INT8_ON_XNNPACK = {"target": "xnnpack", "encoding": "int8", "requantize": True}
MARGINS = [[0, 0], [1, 1], [1, 1], [0, 0]]


def image(size=8):
    return tensor(1, size, size, 4)


def int8(scale, zero_point):
    return TensorType((1, 8, 8, 4), INT8, Quantization.of(scale, zero_point))


def int8_image(scale=0.05, zero_point=3):
    return tensor(1, 8, 8, 4, dtype=INT8, quant=Quantization.of(scale, zero_point))


def spoiled(right, spoil):
    """The rule, with its result changed."""
    return replace(right, function=lambda op, m: spoil(right.function(op, m)))


def fallbacks(model):
    return [op for op in model.ops() if TARGETS["xnnpack"].why_fallback(op)]


@pytest.mark.parametrize("encoding", ["float32", "int8", "uint8"])
@pytest.mark.parametrize("kind", [MaxPool2D, AveragePool2D])
@pytest.mark.parametrize(("size", "padding"), [(8, Padding.SAME), (7, Padding.VALID)])
def test_a_pool_that_only_drops_pixels_becomes_an_exact_conv(kind, encoding, size, padding):
    pool = kind(image(size), (1, 1), (2, 3), padding, Activation.RELU6)
    result = applies(point_pool_to_depthwise, pool, leaving=[DepthwiseConv2D], encoding=encoding, **XNNPACK)
    assert not fallbacks(result)


@pytest.mark.parametrize("encoding", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [((2, 2), (2, 2), Padding.SAME), ((3, 2), (1, 2), Padding.VALID), ((1, 5), (3, 3), Padding.VALID)],
)
def test_a_quantized_average_pool_becomes_a_conv(encoding, kernel, stride, padding):
    pool = AveragePool2D(image(), kernel, stride, padding)
    applies(average_pool_to_depthwise, pool, leaving=[DepthwiseConv2D], **INT8_ON_XNNPACK | {"encoding": encoding})


def test_each_quantized_average_pool_takes_its_cheapest_way():
    applies(PIPELINE, AveragePool2D(image(), (8, 8)), leaving=[Mean], **INT8_ON_XNNPACK)
    padded = AveragePool2D(image(), (3, 3), padding=Padding.SAME)
    declines(average_pool_to_depthwise, padded, because="leaves its padding out", **INT8_ON_XNNPACK)
    applies(PIPELINE, padded, leaving=[Dequantize, AveragePool2D, Quantize], **INT8_ON_XNNPACK)


def test_pools_stay_where_nothing_falls_back_or_values_would_change():
    pool = AveragePool2D(image(), (2, 2), (2, 2))
    declines(PIPELINE, pool, **XNNPACK)
    declines(PIPELINE, pool, encoding="int8", requantize=True, because="no faster")
    declines(PIPELINE, pool, encoding="int8", because="quantized values would change", **XNNPACK)
    declines(global_pool_to_mean, AveragePool2D(image(), (7, 7), (2, 2)), **INT8_ON_XNNPACK)
    rescaling = replace(pool, x=int8_image()).typed(int8(0.1, 0).with_shape((1, 4, 4, 4)))
    for rewrite in (average_pool_to_depthwise, compute_in_float):
        declines(rewrite, rescaling, requantize=True, because="changes scale", **XNNPACK)


def test_verification_catches_wrong_pools():
    def halved(conv):
        return replace(conv, weights=Const(conv.weights.values / 2))

    @rule
    def over_one_row(pool: AveragePool2D, m: Match):
        return Mean(MaxPool2D(pool.x, (1, 8)), vector((1, 2)), keep_dims=True)

    catches(spoiled(point_pool_to_depthwise, halved), MaxPool2D(image(), (1, 1), (2, 2)), **XNNPACK)
    catches(spoiled(average_pool_to_depthwise, halved), AveragePool2D(image(), (2, 2)), **INT8_ON_XNNPACK)
    catches(over_one_row, AveragePool2D(image(), (8, 8)), **INT8_ON_XNNPACK)


@pytest.mark.parametrize("encoding", ["int8", "uint8"])
@pytest.mark.parametrize(
    "build",
    [
        HardSwish,
        lambda _: Softmax(tensor(1, 8, 64)),
        lambda x: Prelu(x, randn(4)),
        lambda x: Div(x, positive(8, 1), Activation.RELU),
        lambda x: Maximum(x, Const(0.5)),
    ],
)
def test_what_xnnpack_lacks_in_integers_is_computed_in_float(build, encoding):
    op = build(image())
    options = INT8_ON_XNNPACK | {"encoding": encoding}
    assert not fallbacks(applies(PIPELINE, op, leaving=[Dequantize, type(op), Quantize], **options))


def test_a_softmax_of_short_rows_is_spelled_out_in_float():
    result = applies(PIPELINE, Softmax(tensor(240, 1, 24)), **INT8_ON_XNNPACK | {"encoding": "uint8"})
    assert not fallbacks(result)
    assert not any(isinstance(op, Softmax) for op in result.ops())


@pytest.mark.parametrize("target", sorted(TARGETS.keys() - {"xnnpack", "circle"}))  # onert lacks it altogether
def test_hard_swish_stays_in_integers_elsewhere(target):
    rules = PIPELINE.select(avoid=TARGETS[target].avoids)
    reason = "no faster" if compute_in_float in rules.rules else None
    declines(rules, HardSwish(image(32)), encoding="int8", requantize=True, target=target, because=reason)


def test_a_fallback_of_an_npu_is_not_traded_for_float():
    pool = AveragePool2D(image(16), (9, 9), padding=Padding.SAME)
    declines(PIPELINE, pool, encoding="int8", requantize=True, target="ethos-u55", because="no faster")


def test_a_relu_that_the_quantized_range_implies_only_requantizes():
    applies(PIPELINE, Relu(int8_image()).typed(int8(0.03, -128)), leaving=[Quantize], requantize=True, **XNNPACK)
    declines(clamp_to_requantize, Relu(int8_image()).typed(int8(0.03, -100)), requantize=True, **XNNPACK)
    declines(clamp_to_requantize, Relu6(int8_image()).typed(int8(0.03, -128)), requantize=True, **XNNPACK)


def hybrid_depthwise():
    return DepthwiseConv2D(image(), randn(1, 3, 3, 4), randn(4), activation=Activation.RELU)


def test_a_hybrid_depthwise_conv_reads_its_weights_as_floats():
    result = applies(widen_hybrid_weights, hybrid_depthwise(), encoding="dynamic", **XNNPACK)
    (conv,) = result.compute_ops()
    assert (conv.is_hybrid, conv.weights.storage.type.dtype) == (False, INT8)
    declines(PIPELINE, hybrid_depthwise(), encoding="dynamic", because="no faster")


def test_a_shallow_hybrid_conv_is_widened_unless_its_weights_only_claim_to_be_unsigned():
    def conv(dtype):
        stored = (randn(4, 3, 3, 4).values * 30).astype(np.int8).view(dtype)
        return Conv2D(image(), Const.from_raw(stored, Quantization.of(0.01)), randn(4))

    assert not fallbacks(applies(widen_hybrid_weights, conv(np.int8), **XNNPACK))
    declines(widen_hybrid_weights, conv(np.uint8), **XNNPACK)
    declines(widen_hybrid_weights, replace(conv(np.int8), x=image(1)), because="reading the weights", **XNNPACK)


def test_a_deep_hybrid_conv_stays_for_dot_product_instructions():
    def pointwise(depth):
        stored = (randn(depth, 1, 1, depth).values * 30).astype(np.int8)
        return Conv2D(tensor(1, 20, 20, depth), Const.from_raw(stored, Quantization.of(0.01)), randn(depth))

    applies(widen_hybrid_weights, pointwise(32), **XNNPACK)
    declines(widen_hybrid_weights, pointwise(128), because="no faster", **XNNPACK)


def test_verification_catches_wrong_precisions():
    @rule
    def ignores_the_clamp(op: Relu, m: Match):
        return Quantize(op.x).typed(op.type)

    catches(ignores_the_clamp, Relu(int8_image()).typed(int8(0.05, 0)), requantize=True, **XNNPACK)
    other = spoiled(compute_in_float, lambda y: Quantize(Relu6(y.x.x)).typed(y.type))
    catches(other, HardSwish(image()), **INT8_ON_XNNPACK)
    unbiased = spoiled(widen_hybrid_weights, lambda conv: replace(conv, bias=None))
    catches(unbiased, hybrid_depthwise(), encoding="dynamic", **XNNPACK)


def wide_pad():
    return Pad(image(), Const(np.array([[0, 0], [1, 2], [3, 0], [0, 0]], np.int64)))


@pytest.mark.parametrize(("target", "encoding"), [("xnnpack", "int8"), ("tflm", "float32"), ("tflm", "int8")])
def test_int64_paddings_are_narrowed(target, encoding):
    (pad,) = applies(narrow_paddings, wide_pad(), encoding=encoding, target=target).compute_ops()
    assert str(pad.paddings.type) == "int32[4,2]"


def test_a_float_pad_of_few_channels_stays_on_its_faster_builtin_kernel():
    declines(narrow_paddings, wide_pad(), because="Zen 1", **XNNPACK)


def filled(x, fill, amounts=MARGINS):
    quant = x.type.quant
    return PadV2(x, Const(amounts), Const(fill) if quant is None else Const.quantized(np.array(fill), quant, INT8))


@pytest.mark.parametrize("x", [lambda: tensor(1, 8, 8, 32), int8_image], ids=["float32", "int8"])
def test_padv2_becomes_a_pad_or_concatenations(x):
    applies(PIPELINE, filled(x(), 0.0), leaving=[Pad], **XNNPACK)
    applies(PIPELINE, filled(x(), -1.5), leaving=[Concatenation] * 2, **XNNPACK)
    applies(PIPELINE, filled(x(), 2.0, [[0, 0], [0, 0], [0, 0], [0, 3]]), leaving=[Concatenation], **XNNPACK)
    declines(PIPELINE, filled(x(), -1.5), because="no faster")
    declines(pad_with_zeros, filled(x(), 0.5), **XNNPACK)


def test_a_dynamic_or_computed_padv2_stays():
    declines(PIPELINE, filled(tensor(-1, 8, 8, 4), 1.0), **XNNPACK)
    declines(PIPELINE, PadV2(image(), Const(MARGINS), tensor()), **XNNPACK)


def pooled(x, kernel=3, fill=-np.inf):
    return MaxPool2D(filled(x, fill), (kernel, kernel), (2, 2))


def test_a_max_pool_of_what_is_not_negative_may_be_padded_with_zeros():
    y = Conv2D(image(), randn(4, 1, 1, 4), randn(4), activation=Activation.RELU)
    applies(PIPELINE, pooled(y), leaving=[Conv2D, Pad, MaxPool2D], **XNNPACK)
    declines(pad_max_pool_with_zeros, pooled(image()), because="may be negative", **XNNPACK)
    declines(pad_max_pool_with_zeros, pooled(y, kernel=1, fill=-1.0), because="nothing but padding", **XNNPACK)
    declines(pad_max_pool_with_zeros, pooled(y, fill=1.0), **XNNPACK)


def test_verification_catches_wrong_pads():
    @rule(exact=True)
    def ignores_the_sign(pool: MaxPool2D, m: Match):
        pad = m.absorb(pool.x, PadV2)
        return replace(pool, x=Pad(pad.x, pad.paddings))

    @rule(exact=True)
    def ignores_the_fill(pad: PadV2, m: Match):
        return Pad(pad.x, pad.paddings)

    def flipped(pad):
        return replace(pad, paddings=Const(pad.paddings.raw[:, ::-1].copy()))

    def reordered(concatenation):
        return replace(concatenation, parts=concatenation.parts[::-1])

    ungated = replace(TARGETS["xnnpack"], gates=())  # or the pair would not get as far as verification
    catches(ignores_the_sign, pooled(Add(image(), Const(-3.0))), target=ungated)
    catches(ignores_the_fill, filled(image(), 1.0), **XNNPACK)
    catches(spoiled(narrow_paddings, flipped), wide_pad(), encoding="int8", **XNNPACK)
    catches(spoiled(pad_to_concatenation, reordered), filled(image(), 1.0, [[0, 0], [2, 0], [0, 0], [0, 0]]), **XNNPACK)


def parts(split):
    return [split.result(index) for index in range(split.num_splits)]


@pytest.mark.parametrize("encoding", ["float32", "int8"])
@pytest.mark.parametrize("batch", [1, -1])
def test_the_splits_that_xnnpack_lacks_become_slices(batch, encoding):
    x, options = tensor(batch, 8, 6), {"encoding": encoding, **XNNPACK}
    uneven = parts(SplitV(x, vector((1, -1, 2)), Const(-1), 3))
    assert not fallbacks(applies(split_to_slices, uneven, leaving=[Slice] * 3, **options))
    applies(split_to_slices, parts(Split(Const(1), x, 8))[2:4], leaving=[Slice] * 2, **options)
    declines(split_to_slices, uneven, encoding=encoding, because="no faster")


def test_a_split_along_a_dynamic_axis_stays():
    declines(split_to_slices, parts(SplitV(tensor(-1, 4), vector((1, -1)), Const(0), 2)), because="dynamic", **XNNPACK)


def test_verification_catches_slices_in_the_wrong_order():
    wrong = spoiled(split_to_slices, lambda slices: dict(zip(slices, reversed(slices.values()), strict=True)))
    catches(wrong, parts(Split(Const(1), image(), 8)), **XNNPACK)


def legacy(*shape):
    return Const.from_raw(
        np.random.default_rng(0).integers(-127, 128, shape, np.int8).view(np.uint8), Quantization.of(0.01)
    )


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Conv2D(tensor(-1, 16, 16, 4), legacy(16, 3, 3, 4), randn(16), activation=RELU),
        lambda: FullyConnected(tensor(64, 64), legacy(64, 64)),
    ],
)
def test_legacy_hybrid_layers_reach_xnnpack_and_still_round_their_input(layer):
    source = model_of(layer())
    declines(widen_legacy_weights, source, because="quantized values would change", **XNNPACK)
    result = applies(widen_legacy_weights, source, requantize=True, **XNNPACK)
    assert not any(map(TARGETS["xnnpack"].why_fallback, result.ops()))
    assert max(check.error for check in compare(source, result).model if check.runtime == "XNNPACK") < 1e-3
