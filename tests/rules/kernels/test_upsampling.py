"""Convolutions that enlarge an image, by phases."""

from dataclasses import replace

import pytest

from circlefuse.ir import INT8, INT32, Const, Quantization
from circlefuse.ops import (
    Activation,
    Concatenation,
    Conv2D,
    MirrorPad,
    MirrorPadMode,
    Pad,
    Padding,
    Reshape,
    ResizeNearestNeighbor,
    ShapeOf,
    Slice,
    Tile,
    TransposeConv,
    reshape,
    vector,
)
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.padding import paddings
from circlefuse.rules.kernels.upsampling import (
    concatenated_resize_by_phases,
    resize_conv_by_phases,
    transposed_conv_by_phases,
)
from circlefuse.testing import ENCODINGS, applies, catches, declines, randn, tensor
from tests.rules.expansions.test_linear import mediapipe_conv
from tests.rules.kernels.support import fitting, slow_on

SAME, VALID = Padding.SAME, Padding.VALID
REFLECT, SYMMETRIC = MirrorPadMode.REFLECT, MirrorPadMode.SYMMETRIC


def transposed(x, kernel, stride, padding=SAME, outputs=3, short=0, **options):
    """`short` pixels are left off the largest result that the input stands for."""
    _, *small, depth = x.type.shape
    beyond = [0 if padding is SAME else k - 1 for k in kernel]
    size = [n * s + more - short for n, s, more in zip(small, stride, beyond, strict=True)]
    shape = vector((x.type.shape[0], *size, outputs))
    return TransposeConv(shape, randn(outputs, *kernel, depth), x, randn(outputs), stride, padding, **options)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_transposed_conv_becomes_a_conv_for_each_row(encoding):
    y = transposed(tensor(1, 4, 5, 6), (2, 2), (2, 2))
    leaving = [Conv2D, Conv2D, Concatenation, Reshape]
    applies(transposed_conv_by_phases, y, leaving=leaving, encoding=encoding, requantize=True, target=slow_on(y))


@pytest.mark.parametrize(("padding", "short"), [(SAME, 0), (SAME, 1), (VALID, 0), (VALID, 1)])
@pytest.mark.parametrize(
    ("kernel", "stride"), [((3, 3), (2, 2)), ((4, 7), (2, 2)), ((5, 2), (3, 4)), ((1, 1), (2, 2)), ((2, 8), (4, 3))]
)
def test_any_kernel_stride_and_padding(kernel, stride, padding, short):
    y = transposed(tensor(2, 4, 5, 2), kernel, stride, padding, short=short)
    applies(transposed_conv_by_phases, y, target=slow_on(y))


def test_one_row_needs_one_conv():
    y = replace(transposed(tensor(1, 1, 9, 4), (1, 4), (1, 2), activation=Activation.RELU), bias=None)
    applies(transposed_conv_by_phases, y, leaving=[Pad, Conv2D, Reshape, Slice], target=slow_on(y))


def for_any_batch(y):
    batch = Slice(ShapeOf(y.x), vector((0,)), vector((1,)))
    return replace(y, output_shape=Concatenation((batch, vector(y.type.shape[1:])), 0))


def test_a_shape_that_is_computed_for_its_batch_goes():
    y = for_any_batch(transposed(tensor(-1, 4, 4, 2), (2, 2), (2, 2)))
    applies(transposed_conv_by_phases, y, leaving=[Conv2D, Conv2D, Concatenation, Reshape], target=slow_on(y))


def test_mediapipes_op_is_priced_and_rewritten_as_the_builtin_one():
    y = mediapipe_conv((32, 32), (64, 64), (2, 2), padding=1)
    applies(fitting(transposed_conv_by_phases), y, leaving=[Conv2D, Conv2D, Concatenation, Reshape], target="xnnpack")


def test_xnnpack_gains_in_float_and_not_on_many_quantized_channels():
    y = transposed(tensor(1, 16, 16, 32), (3, 3), (2, 2), outputs=32)
    applies(fitting(transposed_conv_by_phases), y, target="xnnpack")
    options = {"encoding": "int8", "requantize": True, "target": "xnnpack"}
    declines(fitting(transposed_conv_by_phases), y, because="not clearly faster", **options)


def test_xnnpack_lacks_one_with_a_computed_shape_so_any_gains():
    y = for_any_batch(transposed(tensor(-1, 16, 16, 32), (3, 3), (2, 2), outputs=32))
    applies(fitting(transposed_conv_by_phases), y, encoding="int8", requantize=True, target="xnnpack")


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda y: replace(y, output_shape=tensor(4, dtype=INT32)), "its result is dynamic"),
        (lambda y: replace(y, x=tensor(1, -1, 4, 2)), "of another size"),
        (lambda y: transposed(y.x, (16, 16), (16, 16)), "more than 8 phases"),
        (lambda y: transposed(tensor(1, 4, 4, 256), (1, 1), (2, 2), outputs=16), "more than triple"),
    ],
)
def test_transposed_convs_that_stay(build, reason):
    y = build(transposed(tensor(1, 4, 4, 2), (2, 2), (2, 2)))
    declines(transposed_conv_by_phases, y, target=slow_on(y), because=reason)


def enlarged(x, factors=(2, 2), **options):
    return ResizeNearestNeighbor(x, vector((x.type.shape[1] * factors[0], x.type.shape[2] * factors[1])), **options)


def conv(x, kernel=(3, 3), outputs=4, **options):
    return Conv2D(x, randn(outputs, *kernel, x.type.shape[-1]), randn(outputs), **options)


def margins(rows, columns):
    return paddings([(0, 0), rows, columns, (0, 0)])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_resize_goes_into_its_conv(encoding):
    y = conv(enlarged(tensor(-1, 4, 5, 8)), activation=Activation.RELU)
    leaving = [Pad, Conv2D, Pad, Conv2D, Concatenation, Reshape, Slice]
    applies(resize_conv_by_phases, y, leaving=leaving, encoding=encoding, requantize=True, target=slow_on(y))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: conv(enlarged(x, (3, 2), half_pixel_centers=True), (5, 2)),
        lambda x: conv(enlarged(x, (1, 7)), (2, 3), padding=VALID),
        lambda x: conv(Pad(enlarged(x), margins((3, 0), (1, 2))), padding=VALID),
        lambda x: conv(MirrorPad(enlarged(x), margins((1, 1), (1, 1)), REFLECT), padding=VALID),
        lambda x: conv(MirrorPad(enlarged(x), margins((2, 2), (0, 1)), SYMMETRIC), (5, 3), padding=VALID),
    ],
)
def test_any_factor_kernel_and_padding(build):
    y = build(tensor(1, 4, 5, 2))
    applies(resize_conv_by_phases, y, target=slow_on(y))


def test_xnnpack_gains_from_a_sub_pixel_conv():
    applies(fitting(resize_conv_by_phases), conv(enlarged(tensor(1, 16, 16, 32)), outputs=16), target="xnnpack")


def test_sums_of_quantized_weights_need_requantize():
    y = conv(enlarged(tensor(1, 4, 4, 8)))
    declines(resize_conv_by_phases, y, encoding="int8", target=slow_on(y), because="quantized values would change")


def rescaled():
    resize = enlarged(tensor(1, 4, 4, 2, dtype=INT8, quant=Quantization.of(0.1)))
    return conv(resize.typed(resize.type.with_quant(Quantization.of(0.2)))).with_range(-9, 9)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: conv(enlarged(x, align_corners=True)), "repeat all pixels equally"),
        (lambda x: conv(ResizeNearestNeighbor(x, vector((6, 8)))), "repeat all pixels equally"),
        (lambda x: conv(MirrorPad(enlarged(x), margins((2, 2), (2, 2)), REFLECT), padding=VALID), "copies of the edge"),
        (lambda x: conv(MirrorPad(enlarged(x), margins((1, 1), (1, 1)), REFLECT)), "copies of the edge"),
        (lambda x: conv(enlarged(x), stride=(2, 2)), None),
        (lambda x: conv(enlarged(x), dilation=(2, 2)), None),
        (lambda x: rescaled(), "changes scale"),
    ],
)
def test_resizes_that_stay(build, reason):
    y = build(tensor(1, 4, 4, 2))
    declines(resize_conv_by_phases, y, requantize=True, target=slow_on(y), because=reason)


def test_a_resize_with_another_reader_stays():
    y = conv(large := enlarged(tensor(1, 4, 4, 2)))
    declines(resize_conv_by_phases, [y, large], target=slow_on(y), because="is a model output")


def test_a_resize_that_is_spelled_as_copies_is_found_before_its_padding_is_lowered():
    rows = Tile(reshape(tensor(-1, 16, 16, 32), (-1, 16, 1, 16, 32)), vector((1, 1, 2, 1, 1)))
    copies = Tile(reshape(rows, (-1, 32, 16, 1, 32)), vector((1, 1, 1, 2, 1)))
    amounts = paddings([(0, 0), (1, 1), (1, 1), (0, 0)])
    framed = MirrorPad(reshape(copies, (-1, 32, 32, 32)), amounts, MirrorPadMode.REFLECT)
    result = applies(PIPELINE, Conv2D(framed, randn(16, 3, 3, 32), randn(16), padding=VALID), target="xnnpack")
    assert {op.kernel for op in result.ops() if isinstance(op, Conv2D)} == {(2, 2)}


def decoder(axis=3):
    return conv(Concatenation((tensor(1, 16, 16, 32), enlarged(tensor(1, 8, 8, 32))), axis), outputs=16)


@pytest.mark.parametrize("encoding", ["float32", "float16", "dynamic"])
def test_the_enlarged_part_of_a_concatenation_gets_a_sub_pixel_conv(encoding):
    y = replace(decoder(), activation=Activation.RELU)
    result = applies(fitting(concatenated_resize_by_phases), y, encoding=encoding, target="xnnpack")
    assert sorted(op.kernel for op in result.ops() if isinstance(op, Conv2D)) == [(2, 2), (2, 2), (3, 3)]


def test_concatenations_that_stay():
    rules = fitting(concatenated_resize_by_phases)
    small, skip = (tensor(1, size, size, 32, dtype=INT8, quant=Quantization.of(0.1)) for size in (8, 16))
    quantized = conv(Concatenation((skip, enlarged(small)), 3)).with_range(-9, 9)
    declines(rules, quantized, requantize=True, target="xnnpack", because="partial sums")
    declines(rules, decoder(axis=1), target="xnnpack")
    declines(rules, replace(decoder(), stride=(2, 2)), target="xnnpack")


def test_a_filter_that_is_not_mirrored_would_be_caught():
    @rule(activation=True)
    def wrong(op: TransposeConv, m: Match):
        return transposed_conv_by_phases.function(replace(op, weights=Const(op.weights.values[:, ::-1])), m)

    y = transposed(tensor(1, 4, 4, 2), (3, 3), (2, 2))
    catches(wrong, y, target=slow_on(y))
