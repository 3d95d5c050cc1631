"""Channels that are constant or never read."""

from dataclasses import replace

import numpy as np
import pytest

import circlefuse
from circlefuse import ops
from circlefuse.ir import INT8, INT32, Const, Quantization
from circlefuse.ops import Activation, Padding, vector
from circlefuse.passes.channels import DEAD_CHANNELS, remove_dead_channels
from circlefuse.rewrite import Match, rule
from circlefuse.testing import ENCODINGS, applies, catches, declines, randn, tensor
from circlefuse.testing.graphs import model_of

DEAD = slice(2, 18, 2)  # eight of the channels
SPATIAL = vector((1, 2))


def image(channels=8, batch=1):
    return tensor(batch, 6, 6, channels)


def conv(x, channels=24, kernel=1, *, constant=None, dead=DEAD, unread=None, **options):
    """Its `dead` channels hold `constant`, and it does not read the channels `unread`."""
    weights = randn(channels, kernel, kernel, x.type.shape[-1]).values / np.sqrt(x.type.shape[-1])
    bias = randn(channels).values.copy()
    if constant is not None:
        weights[dead], bias[dead] = 0, constant
    if unread is not None:
        weights[..., unread] = 0
    return ops.Conv2D(x, Const(weights), Const(bias), **options)


def zeros(x=None, **options):
    return conv(x or image(), constant=-1, activation=Activation.RELU, **options)


def depthwise(x, multiplier=1, **options):
    channels = x.type.shape[-1] * multiplier
    return ops.DepthwiseConv2D(x, randn(1, 3, 3, channels), randn(channels), **options)


def widths(y, **options):
    """Of the convolutions and dense layers that are left."""
    model = applies(DEAD_CHANNELS, y, **options)
    return [op.out_channels for op in model.compute_ops() if isinstance(op, ops.Linear)]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_channels_that_are_zero_go(encoding):
    assert widths(conv(zeros(image(batch=-1)), 4, 3, stride=(2, 2)), encoding=encoding) == [16, 4]


@pytest.mark.parametrize("encoding", ["float32", "float16", "weight-only", "int8", "uint8"])
def test_a_constant_channel_goes_into_the_bias(encoding):
    x = conv(image(), constant=50, dead=slice(12), activation=Activation.RELU6)
    assert widths(conv(depthwise(x, padding=Padding.VALID), 4), encoding=encoding) == [16, 16, 4]


@pytest.mark.parametrize("encoding", ["float32", "int8", "int16"])
def test_unread_channels_go(encoding):
    y = conv(depthwise(conv(image()), 2), 4, 3, unread=slice(16))
    assert widths(y, encoding=encoding) == [16, 32, 4]


def test_a_channel_that_an_activation_always_cuts_off_goes():
    x = conv(image(), 8, activation=Activation.RELU)
    weights = randn(24, 1, 1, 8).values.copy()
    weights[DEAD] = -np.abs(weights[DEAD])
    y = ops.Conv2D(x, Const(weights), Const(np.full(24, -0.1)), activation=Activation.RELU)
    assert widths(conv(y, 4)) == [8, 16, 4]
    declines(DEAD_CHANNELS, conv(replace(y, x=image()), 4))


BETWEEN = {
    "max pool": lambda x: ops.MaxPool2D(x, (2, 2), (2, 2)),
    "average pool": lambda x: ops.AveragePool2D(x, (3, 3), padding=Padding.SAME),
    "pad": lambda x: ops.Pad(x, Const([[0, 0], [1, 1], [0, 2], [0, 0]])),
    "resize": lambda x: ops.ResizeBilinear(x, vector((9, 9))),
    "slice": lambda x: ops.Slice(x, vector((0, 1, 1, 0)), vector((1, 3, 3, 24))),
    "hard swish": ops.HardSwish,
    "silu": lambda x: ops.Mul(x, ops.Logistic(x)),
    "prelu": lambda x: ops.Prelu(x, randn(1, 1, 24)),
    "scale": lambda x: ops.Mul(randn(24), x),
    "rows joined": lambda x: ops.Concatenation((x, x), 1),
}


@pytest.mark.parametrize("encoding", ["float32", "int8"])
@pytest.mark.parametrize("between", BETWEEN)
def test_zeros_pass_ops_that_mix_no_channels(between, encoding):
    assert widths(conv(BETWEEN[between](zeros()), 4, 3), encoding=encoding) == [16, 4]


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_a_residual_sum_loses_the_channels_that_are_dead_in_every_term(encoding):
    x = zeros(dead=slice(16))
    branch = conv(conv(x, 8, activation=Activation.RELU6), constant=0, dead=slice(8, 24))
    assert widths(conv(ops.Add(x, branch), 4), encoding=encoding) == [16, 8, 16, 4]


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_a_squeeze_excite_block_narrows_with_its_input(encoding):
    x = zeros(channels=32, dead=slice(3, 22))
    gate = ops.Logistic(conv(conv(ops.Mean(x, SPATIAL, keep_dims=True), 4, activation=Activation.RELU), 32))
    assert widths(conv(ops.Mul(x, gate), 4), encoding=encoding) == [16, 4, 16, 4]


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_a_concatenation_narrows_beside_a_part_that_cannot(encoding):
    x = image(3)
    assert widths(conv(ops.Concatenation((x, zeros(x), zeros(x)), 3), 4), encoding=encoding) == [16, 16, 4]


def test_padded_channels_go_with_those_that_they_are_added_to():
    x = conv(image(), 8)
    padded = ops.Pad(x, Const([[0, 0], [0, 0], [0, 0], [0, 16]]))
    assert widths(conv(ops.Add(padded, zeros(x, dead=slice(12, 20))), 4)) == [8, 16, 4]


@pytest.mark.parametrize("encoding", ["float32", "int8"])
@pytest.mark.parametrize("flatten", [lambda x: x, lambda x: ops.reshape(x, (-1, 6 * 6 * 24))])
def test_a_dense_layer_behind_a_flatten_loses_its_columns(flatten, encoding):
    x = conv(image(batch=-1), constant=50, activation=Activation.RELU6)
    assert widths(ops.FullyConnected(flatten(x), randn(4, 6 * 6 * 24)), encoding=encoding) == [16, 4]


def test_transposed_convs_read_and_write_fewer_channels():
    weights = randn(16, 2, 2, 24).values.copy()
    weights[:8] = 0
    y = ops.TransposeConv(vector((1, 12, 12, 16)), Const(weights), zeros(), stride=(2, 2))
    assert widths(conv(y, 4)) == [16, 8, 4]


def test_a_channel_that_only_dead_ones_read_goes_too():
    weights = randn(16, 1, 1, 24).values.copy()
    weights[8:, ..., :8] = 0
    y = ops.Conv2D(conv(image()), Const(weights), randn(16))
    assert widths(conv(y, 4, unread=slice(8))) == [16, 8, 4]


def test_whole_vectors_stay():
    assert widths(conv(zeros(dead=slice(13)), 4)) == [16, 4]
    declines(DEAD_CHANNELS, conv(zeros(dead=slice(7)), 4), because="too few channels are dead")


@pytest.mark.parametrize(
    "reader",
    [
        lambda x: conv(x, 4, 3),
        lambda x: conv(depthwise(x), 4),
        lambda x: conv(BETWEEN["pad"](x), 4),
        lambda x: ops.TransposeConv(vector((1, 12, 12, 4)), randn(4, 3, 3, 24), x, stride=(2, 2)),
    ],
)
def test_a_constant_stays_where_it_meets_zero_padding(reader):
    declines(DEAD_CHANNELS, reader(conv(image(), constant=1)))


def test_channels_stay_for_an_output_or_an_op_that_mixes_them():
    x = zeros()
    declines(DEAD_CHANNELS, [x, conv(x, 4)])
    declines(DEAD_CHANNELS, conv(ops.Softmax(x), 4, unread=DEAD))
    declines(DEAD_CHANNELS, conv(ops.Transpose(x, vector((0, 1, 3, 2))), 4))


def test_a_hybrid_layer_needs_unread_channels_for_the_range_of_its_input():
    declines(DEAD_CHANNELS, conv(conv(image()), 4, unread=DEAD), encoding="dynamic")


def test_a_channel_stays_if_it_could_hold_the_only_nan():
    declines(DEAD_CHANNELS, conv(ops.Log(conv(image())), 4, unread=DEAD))
    y = conv(conv(image(), constant=np.inf), 4, unread=DEAD)
    declines(DEAD_CHANNELS, y, because="is not finite")
    scale = Const(np.r_[np.ones(23), np.nan])
    declines(DEAD_CHANNELS, conv(ops.Mul(conv(image()), scale), 4, unread=slice(16, 24)), because="is not finite")


def int8_layer(x, weights, bias, scale, weight_scale=0.01):
    stored = Const.from_raw(weights.astype(np.int8), Quantization.of(np.full(len(weights), weight_scale)))
    sums = Quantization.of(np.multiply(stored.type.quant.scales, x.type.quant.scale))
    y = ops.Conv2D(x, stored, Const.from_raw(np.asarray(bias, INT32.numpy), sums))
    return y.typed(y.type.with_quant(Quantization.of(scale, 3)))


def int8_pair(constant, bias=0):
    """One step of the first layer's result is 128 in its sums. Eight of these are `constant`."""
    x = tensor(1, 6, 6, 8, dtype=INT8, quant=Quantization.of(0.125, -7))
    weights = np.rint(randn(24, 1, 1, 8).values * 20)
    weights[DEAD] = 0
    first = int8_layer(x, weights, np.full(24, constant), 0.16)
    return int8_layer(first, np.abs(np.rint(randn(4, 1, 1, 24).values * 20)), [bias, 0, 0, 0], 0.04)


@pytest.mark.parametrize("constant", [-1000, 1340, 1348])
def test_a_quantized_constant_is_the_one_that_kernels_round_to(constant):
    assert widths(int8_pair(constant)) == [16, 4]


def test_a_dead_channel_that_fills_a_vector_may_have_a_tiny_scale():
    x = tensor(1, 6, 6, 8, dtype=INT8, quant=Quantization.of(0.125, -7))
    is_live = np.arange(24) < 12
    weights = np.rint(randn(24, 1, 1, 8).values * 20) * is_live.reshape(-1, 1, 1, 1)
    first = int8_layer(x, weights, ~is_live * 2**30, 0.16, np.where(is_live, 0.01, 1e-12))
    assert widths(int8_layer(first, np.rint(randn(4, 1, 1, 24).values * 20), [0] * 4, 0.1)) == [16, 4]


@pytest.mark.parametrize(("encoding", "left"), [("float32", 24), ("int8", 32)])
def test_a_quantized_mean_keeps_whole_vectors_of_its_own(encoding, left):
    x = ops.Mean(conv(image(), 48), SPATIAL, keep_dims=True)
    assert widths(conv(x, 4, unread=slice(24)), encoding=encoding) == [left, 4]


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_a_scalar_may_be_the_first_operand(encoding):
    y = depthwise(ops.Maximum(Const(0.5), conv(image())))
    assert widths(conv(y, 4, unread=DEAD), encoding=encoding) == [16, 16, 4]


def rescaled(x):
    return ops.Quantize(x).typed(x.type.with_quant(Quantization.of(2.3 * x.type.quant.scale, 5)))


def test_no_value_moves_into_the_end_of_a_quantize_that_is_rounded_another_way():
    def layers(side):
        x = tensor(1, side, side, 8, dtype=INT8, quant=Quantization.of(0.125, -7))
        first = int8_layer(x, np.rint(randn(32, 1, 1, 8).values * 20), np.zeros(32), 0.16)
        weights = np.rint(randn(8, 1, 1, 32).values * 20) * (np.arange(32) >= 8)
        return int8_layer(rescaled(first), weights, np.zeros(8), 0.1)

    assert widths(layers(4)) == [24, 8]
    declines(DEAD_CHANNELS, layers(3), because="quantized values would change")


def test_an_int16_layer_gets_no_bias():
    x = conv(image(), constant=50, activation=Activation.RELU6)
    cut_off = ops.FullyConnected(x, randn(4, 24))
    assert widths(replace(cut_off, x=zeros()), encoding="int16") == [16, 4]
    declines(DEAD_CHANNELS, cut_off, encoding="int16")


def test_a_quantized_constant_at_a_tie_stays():
    declines(DEAD_CHANNELS, int8_pair(10 * 128 + 64))


def test_a_bias_must_not_overflow():
    declines(DEAD_CHANNELS, int8_pair(1280, bias=2**31 - 100), because="would overflow")


def test_dropping_a_constant_channel_without_its_share_of_the_bias_is_caught():
    @rule(activation=True)
    def wrong(layer: ops.Linear, m: Match):
        results = remove_dead_channels.function(layer, m)
        last = m.graph.outputs[0]
        return {**results, last: replace(results[last], bias=m.graph.producer(last).bias)}

    catches(wrong, conv(conv(image(), constant=1), 4))


@pytest.mark.parametrize("target", ["portable", "xnnpack", "tflm", "ethos-u55", "circle"])
def test_every_target_prunes_by_default(target):
    result = circlefuse.optimize(model_of(conv(zeros(), 4, 3), "int8"), target=target, verify=False)
    assert [op.type.shape[-1] for op in result.model.compute_ops()] == [16, 4]


def test_a_shipped_model_loses_half_of_its_work(shared_models):
    result = circlefuse.optimize(next(shared_models.rglob("vww_96_int8.tflite")))
    before, after = (
        sum(op.multiply_accumulates for op in model.ops() if isinstance(op, ops.Linear))
        for model in (result.source, result.model)
    )
    assert after < 0.55 * before
