"""Neighbouring pixels taken as one."""

from dataclasses import replace

import numpy as np
import pytest

import circlefuse
from circlefuse.ir import UINT8, Const, Quantization
from circlefuse.ops import (
    Activation,
    Add,
    Conv2D,
    DepthwiseConv2D,
    Div,
    Mul,
    Neg,
    Pad,
    Padding,
    Prelu,
    Reshape,
    Slice,
    Sub,
)
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.padding import paddings
from circlefuse.rules.kernels import RESHAPING
from circlefuse.rules.kernels.folding import fold_width, unfold_width, widen_rows
from circlefuse.targets import TARGETS
from circlefuse.testing import ENCODINGS, applies, catches, declines, model_of, positive, randn, tensor
from tests.rules.expansions.support import run
from tests.rules.kernels.support import choosing, fitting, slow_on

VALID = Padding.VALID


def conv(x, outputs, kernel=(3, 3), **options):
    return Conv2D(x, randn(outputs, *kernel, x.type.shape[-1]), randn(outputs), **options)


def first_layer(batch=1):
    return conv(tensor(batch, 96, 96, 3), 16, stride=(2, 2), activation=Activation.RELU6)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_conv_folds_in_every_encoding_and_without_requantizing(encoding):
    y = conv(tensor(-1, 6, 12, 3), 4, stride=(2, 2), activation=Activation.RELU)
    applies(fold_width, y, leaving=[Reshape, Pad, Conv2D, Reshape], encoding=encoding, target=slow_on(y))


@pytest.mark.parametrize(
    "build",
    [
        lambda: conv(tensor(2, -1, 8, 3), 2),
        lambda: conv(tensor(1, 7, 11, 1), 3, (4, 5), stride=(2, 3)),
        lambda: conv(tensor(1, 6, 13, 2), 1, (2, 3), dilation=(2, 2), padding=VALID),
        lambda: conv(tensor(1, 4, 12, 4), 2, (1, 1), stride=(2, 2)),
        lambda: conv(tensor(-1, 24, 1, 2), 3, (5, 1), stride=(2, 1)),
        lambda: conv(Pad(tensor(1, 6, 8, 3), paddings([(0, 0), (2, 0), (3, 1), (0, 0)])), 2, stride=(2, 2)),
    ],
    ids=["same", "odd sizes", "dilated", "pointwise", "one column", "after a pad"],
)
def test_any_form_gives_the_same_integers(build):
    y, counts = build(), []
    for turn in range(3):

        def pick(forms, turn=turn):
            counts.append(len(forms))
            return forms[turn * (len(forms) - 1) // 2]

        applies(choosing(fold_width, pick), y, encoding="int8", target=slow_on(y))
    assert max(counts) > 1


@pytest.mark.parametrize("value", [0, 1e30, np.nan])
def test_an_extreme_pixel_stays_near_its_place(value):
    y = conv(tensor(1, 1, 16, 3), 2, (1, 3))
    x = np.zeros((1, 1, 16, 3), np.float32)
    x[0, 0, 0] = value
    want, got = run(model_of(y), x), run(applies(fold_width, y, target=slow_on(y)), x)
    np.testing.assert_allclose(got, want, rtol=1e-5)


def test_xnnpack_takes_pairs_of_pixels_in_a_quantized_first_layer():
    result = applies(fitting(fold_width), first_layer(), encoding="int8", target="xnnpack")
    (folded,) = (op for op in result.ops() if isinstance(op, Conv2D))
    assert folded.weights.type.shape == (16, 3, 2, 6)


@pytest.mark.parametrize(("depth", "outputs", "kernel", "encoding"), [(3, 48, 5, "int8"), (32, 3, 9, "float32")])
def test_wide_first_layers_and_large_last_ones_fold(depth, outputs, kernel, encoding):
    y = conv(tensor(1, 16, 16, depth), outputs, (kernel, kernel))
    applies(fitting(fold_width), y, encoding=encoding, target="xnnpack")


def test_a_narrow_output_of_odd_width_is_cut_to_size():
    y = conv(tensor(1, 32, 37, 32), 2, (5, 5))
    assert isinstance(list(applies(fitting(fold_width), y, target="xnnpack").ops())[-1], Slice)


def test_an_op_that_takes_no_time_beside_the_rest_is_left_alone():
    heavy = conv(tensor(1, 256, 256, 64), 64)
    declines(fitting(fold_width), [conv(tensor(1, 16, 16, 32), 2, (5, 5)), heavy], target="xnnpack")


def test_a_float_first_layer_fills_its_vectors_already():
    declines(fitting(fold_width), first_layer(), target="xnnpack", because="not clearly faster")


@pytest.mark.parametrize("encoding", ["float32", "float16"])
def test_a_float_conv_is_not_folded_to_a_wide_one_that_reads_a_remainder_of_channels(encoding):
    """A Zen 1's kernel takes four times as long on that, and it is the form that the first table prefers."""
    source = model_of(Neg(conv(Neg(tensor(1, 49, 40, 1)), 8, (10, 8), stride=(2, 2))), encoding)

    def has_a_remainder(target):
        result = circlefuse.optimize(source, target=target).model
        ((outputs, _, _, depth),) = (op.weights.type.shape for op in result.ops() if isinstance(op, Conv2D))
        return outputs >= 16 and depth % 4 > 0

    assert has_a_remainder(replace(TARGETS["xnnpack"], other_machines=()))
    assert not has_a_remainder(TARGETS["xnnpack"])


@pytest.mark.parametrize("name", TARGETS)
def test_only_xnnpack_folds(name):
    journal = circlefuse.optimize(model_of(first_layer(), "int8"), target=name, verify=False).journal
    assert any(patch.rule == fold_width.name for patch in journal.patches) == (name == "xnnpack")
    assert all(Tag.FILLS_VECTORS in rule.tags for rule in RESHAPING)


def test_a_batch_norm_folds_into_the_conv_first():
    y = Mul(conv(tensor(1, 32, 32, 32), 2, (5, 5)), positive(2))
    result = circlefuse.optimize(model_of(y), target="xnnpack").model
    (folded,) = (op for op in result.ops() if isinstance(op, Conv2D | Mul))
    assert folded.out_channels > 2


def legacy_hybrid():
    y = conv(tensor(1, 8, 8, 3), 2)
    return replace(y, weights=Const.quantized(y.weights.values, Quantization.of(0.1, 128), UINT8))


@pytest.mark.parametrize(
    ("build", "encoding", "reason"),
    [
        (lambda: conv(tensor(1, 8, -1, 3), 2), "float32", "its width is dynamic"),
        (lambda: conv(tensor(-1, -1, 8, 3), 2), "float32", None),
        (lambda: conv(tensor(1, 8, 8, 3), 2, (1, 1)), "dynamic", "each of its pixels"),
        (lambda: Conv2D(tensor(1, 8, 8, 3), tensor(2, 3, 3, 3), randn(2)), "float32", "weights are computed"),
        (lambda: Conv2D(tensor(1, 8, 8, 3), randn(2, 3, 3, 3), tensor(2)), "float32", "bias is computed"),
        (lambda: conv(tensor(1, 8, 8, 512), 4, stride=(4, 4)), "float32", None),
        (legacy_hybrid, "float32", "uint8 weights"),
    ],
)
def test_what_does_not_fold(build, encoding, reason):
    y = build()
    declines(fold_width, y, encoding=encoding, target=slow_on(y), because=reason)


def test_a_deep_uint8_pointwise_conv_takes_the_kernel_for_windows():
    y = conv(tensor(-1, 7, 7, 96), 64, (1, 1), activation=Activation.RELU6)
    applies(fitting(unfold_width), y, leaving=[Reshape, Conv2D], encoding="uint8", target="xnnpack")
    declines(fitting(unfold_width), y, encoding="int8", target="xnnpack")


@pytest.mark.parametrize(("shape", "stride"), [((1, 8, 8, 95), 1), ((1, 8, -1, 96), 1), ((1, 8, 8, 96), 2)])
def test_pixels_that_stay_whole(shape, stride):
    y = conv(tensor(*shape), 64, (1, 1), stride=(stride, stride))
    declines(unfold_width, y, encoding="uint8", target=slow_on(y))


def test_filters_in_the_wrong_order_would_be_caught():
    @rule(activation=True, exact=True)
    def wrong(op: Conv2D, m: Match):
        wide = (folded := fold_width.function(op, m)).x
        swapped = wide.weights.rearranged(lambda filters: np.roll(filters, 1, axis=2))
        return replace(folded, x=wide.with_parameters(swapped, wide.bias).typed(wide.type))

    y = conv(tensor(1, 4, 8, 3), 2)
    catches(wrong, y, encoding="int8", target=slow_on(y))


@pytest.mark.parametrize(
    ("build", "encoding"),
    [
        (lambda x: Prelu(x, randn(1, 1, 4)), "float32"),
        (lambda x: Prelu(x, randn(4)), "float16"),
        (lambda x: Sub(randn(4), x, activation=Activation.RELU), "float32"),
        (lambda x: Div(x, positive(4)), "float32"),
        (lambda x: Add(x, randn(4)), "int8"),
        (lambda x: Mul(x, randn(4)), "uint8"),
    ],
)
def test_short_rows_become_long_ones(build, encoding):
    y = build(tensor(-1, 30, 34, 4))
    applies(fitting(widen_rows), y, leaving=[Reshape, type(y), Reshape], encoding=encoding, target="xnnpack")


@pytest.mark.parametrize(
    "build",
    [
        lambda: Add(tensor(1, 64, 64, 4), randn(64, 4)),
        lambda: Add(tensor(1, 64, 64, 1), randn(4)),
        lambda: Add(tensor(1, 64, 64, 4), tensor(4)),
        lambda: Add(tensor(1, -1, 4096, 4), randn(4)),
        lambda: Add(tensor(1, 4099, 4), randn(4)),
        lambda: DepthwiseConv2D(tensor(1, 64, 64, 4), randn(1, 3, 3, 4), randn(4)),
        lambda: DepthwiseConv2D(tensor(1, 64, 64, 4), randn(1, 1, 1, 4), randn(4), (2, 1)),
        lambda: DepthwiseConv2D(tensor(1, 64, 64, 1), randn(1, 1, 1, 4), randn(4)),
        lambda: DepthwiseConv2D(tensor(1, 64, 64, 4), randn(1, 1, 1, 4), tensor(4)),
    ],
    ids=["matrix", "broadcast", "computed", "dynamic", "prime", "window", "stride", "multiplier", "computed bias"],
)
def test_rows_that_stay(build):
    declines(fitting(widen_rows), build(), target="xnnpack")


@pytest.mark.parametrize(
    ("kind", "channels", "encoding", "rival"),
    [
        (Mul, 10, "int8", "mul_add_to_depthwise"),
        (Mul, 8, "uint8", "mul_add_to_depthwise"),
        (Mul, 24, "int8", "compute_in_float"),
    ],
)
def test_a_lone_quantized_op_keeps_its_kind_on_xnnpack(kind, channels, encoding, rival):
    source = model_of(kind(tensor(1, 48, 48, channels), randn(channels)), encoding)
    options = {"target": "xnnpack", "requantize": True}
    assert {type(op) for op in circlefuse.optimize(source, **options).model.ops()} <= {Reshape, kind}
    declined = circlefuse.explain(source, only=[rival], **options)
    assert any("Zen 1" in d.reason for d in declined)


@pytest.mark.parametrize("channels", [3, 10])
@pytest.mark.parametrize("encoding", ["float32", "float16", "int8", "uint8"])
def test_a_pointwise_depthwise_conv_gets_long_rows(encoding, channels):
    x = tensor(-1, 48, 48, channels)
    y = DepthwiseConv2D(x, positive(1, 1, 1, channels), randn(channels), activation=Activation.RELU)
    options = {"encoding": encoding, "target": "xnnpack"}
    applies(fitting(widen_rows), y, leaving=[Reshape, DepthwiseConv2D, Reshape], requantize=True, **options)
    if "int8" in encoding:
        declines(fitting(widen_rows), y, because="quantized values would change", **options)


def test_a_quantized_scale_and_shift_still_become_one_op_on_xnnpack():
    source = model_of(Add(Mul(tensor(1, 48, 48, 64), positive(64)), randn(64)), "int8")
    result = circlefuse.optimize(source, target="xnnpack", requantize=True).model
    assert [op.kind for op in result.ops()] == ["DEPTHWISE_CONV_2D"]


def test_reshapes_between_two_ops_cost_nothing():
    x = tensor(1, 64, 64, 16)
    applies(fitting(widen_rows), Neg(Prelu(Neg(x), randn(16))), target="xnnpack")
    declines(fitting(widen_rows), Prelu(x, randn(16)), target="xnnpack", because="not clearly faster")


def test_a_small_image_is_not_worth_the_reshapes():
    declines(fitting(widen_rows), Add(tensor(1, 4, 4, 4), randn(4)), target="xnnpack", because="not clearly faster")
