from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circlefuse import ops
from circlefuse.ir import INT8, INT16, INT32, Const, Quantization, TensorType
from circlefuse.ops import (
    Activation,
    BatchToSpace,
    Conv2D,
    DepthwiseConv2D,
    MaxPool2D,
    Neg,
    Pad,
    Padding,
    PadV2,
    Relu,
    SpaceToBatch,
    Window,
    reshape,
    vector,
)
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.padding import paddings, pads_as_same
from circlefuse.rules.layout import dilation, padding
from circlefuse.rules.layout.dilation import fuse_dilated_conv
from circlefuse.rules.layout.padding import (
    drop_padded_channels,
    merge_pads,
    pad_into_same,
    remove_empty_pad,
    widen_conv_for_pad,
)
from circlefuse.testing import ENCODINGS, applies, catches, declines, randn, reseed, tensor

VALID, SAME = Padding.VALID, Padding.SAME


def pad(x, rows=(0, 0), columns=None, channels=(0, 0), fill=None):
    amounts = paddings([(0, 0), rows, columns or rows, channels])
    return Pad(x, amounts) if fill is None else PadV2(x, amounts, Const(fill))


def conv(x, kernel=3, stride=1, padding=VALID, outputs=4, **options):
    weights = randn(outputs, kernel, kernel, x.type.shape[3])
    return Conv2D(x, weights, randn(outputs), (stride, stride), padding, **options)


def image(size=6, channels=3):
    return tensor(1, size, size, channels)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_pad_becomes_same_padding_exactly(encoding):
    applies(pad_into_same, conv(pad(image(), (1, 1)), activation=Activation.RELU), leaving=[Conv2D], encoding=encoding)
    depthwise = DepthwiseConv2D(pad(image(), (0, 1)), randn(1, 3, 3, 6), randn(6), (2, 2), VALID)
    applies(pad_into_same, depthwise, leaving=[DepthwiseConv2D], encoding=encoding)


def pixels(size, span, stride, before, after):
    """The first pixel of each window, counted from the start of the unpadded input."""
    return list(range(-before, size + after - span + 1, stride))


@given(
    st.integers(1, 12), st.integers(1, 5), st.integers(1, 4), st.integers(1, 2), st.integers(0, 4), st.integers(0, 5)
)
@settings(derandomize=True, deadline=None, max_examples=500)
def test_padding_is_same_exactly_if_the_windows_are(size, kernel, stride, dilation, before, after):
    window = Window(size, kernel, stride, dilation, SAME)

    def agree(size):
        same = replace(window, size=size).pads
        return pixels(size, window.span, stride, before, after) == pixels(size, window.span, stride, *same)

    assert pads_as_same(window, (before, after)) == agree(size)
    assert pads_as_same(replace(window, size=-1), (before, after)) == all(map(agree, range(1, 40)))


@given(st.integers(5, 8), st.integers(2, 4), st.integers(1, 3), st.integers(-1, 1), st.booleans())
@settings(derandomize=True, deadline=None, max_examples=25)
def test_only_the_padding_of_same_is_taken(size, kernel, stride, shift, is_dilated):
    reseed()
    dilated = 2 if is_dilated and stride == 1 else 1
    before, after = Window(size, kernel, stride, dilated, SAME).pads
    amounts = max(before + shift, 0), max(after - shift, 0)
    y = conv(pad(image(size), amounts), kernel, stride, dilation=(dilated, dilated))
    if amounts == (before, after):
        applies(pad_into_same, y, leaving=[Conv2D])
    elif amounts[0] != before:
        declines(pad_into_same, y, because="other windows")


def test_a_dynamic_size_must_fit_whether_odd_or_even():
    applies(pad_into_same, conv(pad(image(-1), (1, 1))), leaving=[Conv2D])
    applies(pad_into_same, conv(pad(image(-1), (0, 1)), 2, 2), leaving=[Conv2D])
    declines(pad_into_same, conv(pad(image(-1), (0, 1)), 3, 2), because="other windows")


def test_a_shared_pad_stays_for_its_other_reader():
    y = pad(image(), (1, 1))
    applies(pad_into_same, [conv(y), Neg(y)], leaving=[Pad, Conv2D, Neg])


def test_what_same_padding_cannot_do():
    declines(pad_into_same, conv(pad(image(), (1, 1)), stride=2), because="other windows")
    declines(pad_into_same, conv(pad(image(), (1, 1)), padding=SAME))
    declines(pad_into_same, conv(pad(image(), (1, 1), channels=(0, 1))))
    declines(pad_into_same, conv(pad(image(), (1, 1), fill=1.0)), because="zeros")
    declines(pad_into_same, conv(ops.MirrorPad(image(), paddings([(0, 0), (1, 1), (1, 1), (0, 0)]))))
    declines(pad_into_same, ops.AveragePool2D(pad(image(), (1, 1)), (3, 3)))


def test_a_max_pool_takes_padding_that_never_wins():
    applies(pad_into_same, MaxPool2D(pad(Relu(image()), (1, 1)), (3, 3)), leaving=[Relu, MaxPool2D])
    applies(pad_into_same, MaxPool2D(pad(image(), (1, 1), fill=-np.inf), (3, 3)), leaving=[MaxPool2D])
    clamped = conv(image(), activation=Activation.RELU)
    for encoding in ("float16", "int8"):
        applies(pad_into_same, MaxPool2D(pad(clamped, (1, 1)), (3, 3)), leaving=[Conv2D, MaxPool2D], encoding=encoding)
    declines(pad_into_same, MaxPool2D(pad(image(), (1, 1)), (3, 3)), because="could be a maximum")


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_empty_pads_go_and_chains_merge(encoding):
    applies(remove_empty_pad, conv(pad(image())), leaving=[Conv2D], encoding=encoding)
    applies(merge_pads, pad(pad(image(), (1, 0), channels=(0, 2)), (2, 1), (0, 3)), leaving=[Pad], encoding=encoding)
    declines(remove_empty_pad, pad(image(), (0, 1)), encoding=encoding)


def test_pads_merge_only_if_they_fill_alike():
    applies(merge_pads, pad(pad(image(), (1, 0), fill=2.0), (0, 1), fill=2.0), leaving=[PadV2])
    declines(merge_pads, pad(pad(image(), (1, 0), fill=2.0), (0, 1)), because="different values")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_conv_takes_a_pad_of_channels(encoding):
    applies(drop_padded_channels, conv(pad(image(), channels=(1, 2))), leaving=[Conv2D], encoding=encoding)
    y = pad(conv(image(), 1, activation=Activation.RELU), channels=(1, 2))
    if encoding == "dynamic":
        declines(widen_conv_for_pad, y, encoding=encoding)
    else:
        applies(widen_conv_for_pad, y, leaving=[Conv2D], encoding=encoding)


def test_a_widened_int16_conv_keeps_its_int32_bias():
    x = tensor(1, 6, 6, 4, dtype=INT16, quant=Quantization.of(1e-3))
    weights = Const.quantized(randn(8, 1, 1, 4).values, Quantization.of(0.0123), INT8)
    bias = Const.quantized(randn(8).values, Quantization.of(1.23e-5), INT32)
    y = Conv2D(x, weights, bias).typed(TensorType((1, 6, 6, 8), INT16, Quantization.of(3.1e-3)))
    (wide,) = applies(widen_conv_for_pad, pad(y, channels=(0, 1))).compute_ops()
    assert wide.bias.type.dtype is INT32


def test_pads_of_channels_that_stay():
    applies(drop_padded_channels, conv(pad(image(), (2, 0), channels=(0, 1))), leaving=[Pad, Conv2D])
    declines(drop_padded_channels, Conv2D(pad(image(), channels=(0, 1)), randn(4, 1, 1, 2), randn(4)))
    declines(widen_conv_for_pad, pad(conv(image(channels=32)), channels=(0, 8)), because="no faster")
    declines(widen_conv_for_pad, pad(conv(image(), 1), (1, 0), channels=(0, 1)))


def spelled_out(x, blocks, pads, crops, build=conv):
    return BatchToSpace(build(SpaceToBatch(x, vector(blocks), paddings(pads))), vector(blocks), paddings(crops))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_spelled_out_dilated_conv(encoding):
    y = spelled_out(tensor(2, 7, 8, 3), (2, 3), [(2, 3), (3, 4)], [(0, 1), (0, 1)])
    (dilated,) = applies(fuse_dilated_conv, y, encoding=encoding).compute_ops()
    assert (dilated.dilation, dilated.padding) == ((2, 3), SAME)


@given(st.integers(6, 9), st.integers(2, 3), st.integers(0, 3), st.sampled_from(Padding), st.booleans())
@settings(derandomize=True, deadline=None, max_examples=15)
def test_a_dilated_conv_with_any_padding(size, block, before, inner, is_depthwise):
    reseed()
    spare = -(size + before + 3) % block

    def build(x):
        if is_depthwise:
            return DepthwiseConv2D(x, randn(1, 2, 3, 6), randn(6), padding=inner, activation=Activation.RELU)
        return conv(x, padding=inner)

    y = spelled_out(image(size), (block, block), [(before, 3 + spare)] * 2, [(0, spare)] * 2, build)
    result = applies(fuse_dilated_conv, y)
    assert not any(isinstance(op, SpaceToBatch | BatchToSpace) for op in result.ops())


@pytest.mark.parametrize("axis", [1, 2])
def test_a_causal_dilated_conv_in_one_dimension(axis):
    def build(x):
        y = Conv2D(ops.ExpandDims(x, Const(axis)), randn(4, *(1, 2)[:: 3 - 2 * axis], 3), randn(4), padding=VALID)
        return reshape(y, (4, 3, 4))

    y = spelled_out(tensor(1, 11, 3), (4,), [(4, 1)], [(0, 1)], build)
    applies(fuse_dilated_conv, y, leaving=[Pad, ops.ExpandDims, Conv2D, ops.Squeeze])


def test_two_dilated_convs_of_one_input():
    y = spelled_out(tensor(1, 8, 8, 3), (2, 2), [(2, 2), (2, 2)], [(0, 0), (0, 0)])
    applies(fuse_dilated_conv, [y, replace(y, x=conv(y.x.x))], leaving=[Conv2D, Conv2D])


def with_computed_padding(cropped):
    x = tensor(1, -1, -1, 3)
    odd = ops.FloorMod(ops.Slice(ops.ShapeOf(x), vector((1,)), vector((2,))), vector((2, 2)))
    pads = ops.Pack((vector((2, 2)), ops.Add(odd, vector((2, 2)))), 1)
    spread = SpaceToBatch(x, vector((2, 2)), pads).typed(TensorType((-1, -1, -1, 3)))
    crops = ops.Pack((vector((0, 0)), odd), 1) if cropped else paddings([(0, 0), (0, 0)])
    return BatchToSpace(conv(spread), vector((2, 2)), crops).typed(TensorType((-1, -1, -1, 4)))


def test_paddings_computed_from_a_dynamic_size():
    applies(fuse_dilated_conv, with_computed_padding(cropped=True), leaving=[Conv2D])
    declines(fuse_dilated_conv, with_computed_padding(cropped=False), because="depends on the input's size")


def test_what_is_not_a_dilated_conv():
    none = [(0, 0), (0, 0)]
    declines(fuse_dilated_conv, spelled_out(image(12), (2, 2), none, none, lambda x: conv(x, 2, 2)), because="stride")
    declines(fuse_dilated_conv, spelled_out(image(12), (2, 2), none, [(1, 0), (0, 0)]), because="cropped")
    y = replace(spelled_out(image(12), (2, 3), none, none), block_shape=vector((3, 2)))
    declines(fuse_dilated_conv, y, because="block shapes differ")


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_verification_catches_same_padding_with_other_windows(encoding, monkeypatch):
    monkeypatch.setattr(padding, "pads_as_same", lambda *_: True)
    catches(pad_into_same, conv(pad(image(), (1, 1)), stride=2), encoding=encoding)


def test_verification_catches_a_fill_that_is_ignored(monkeypatch):
    monkeypatch.setattr(padding, "_fill", lambda _: -np.inf)
    catches(merge_pads, pad(pad(image(), (1, 0), fill=2.0), (0, 1)))
    catches(pad_into_same, MaxPool2D(pad(image(), (0, 1)), (2, 2)))


def test_verification_catches_an_empty_pad_removed_with_its_producer():
    @rule(exact=True)
    def wrong(op: Pad, m: Match):
        return m.absorb(remove_empty_pad.function(op, m), Relu).x

    catches(wrong, Neg(pad(Relu(image()))))


@pytest.mark.parametrize(
    ("right", "build"),
    [
        (drop_padded_channels, lambda: conv(pad(image(), channels=(0, 2)))),
        (widen_conv_for_pad, lambda: pad(conv(image(), 1), channels=(0, 2))),
    ],
)
def test_verification_catches_channels_padded_at_the_wrong_end(right, build, monkeypatch):
    amounts = Pad.amounts.fget
    monkeypatch.setattr(Pad, "amounts", property(lambda op: tuple(pair[::-1] for pair in amounts(op))))
    catches(right, build())


def test_verification_catches_a_causal_conv_made_symmetric(monkeypatch):
    monkeypatch.setattr(dilation, "pads_as_same", lambda *_: True)
    catches(fuse_dilated_conv, spelled_out(image(), (2, 2), [(4, 0)] * 2, [(0, 0)] * 2))
