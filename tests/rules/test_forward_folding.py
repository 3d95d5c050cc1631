from dataclasses import replace

import numpy as np
import pytest

from circlefuse.ir import Const, TensorType
from circlefuse.ir.sealed import assign
from circlefuse.ops import (
    Activation,
    Add,
    AveragePool2D,
    Conv2D,
    DepthwiseConv2D,
    FullyConnected,
    MaxPool2D,
    Mean,
    Mul,
    Padding,
    Reshape,
    TransposeConv,
    reshape,
    vector,
)
from circlefuse.rules.fusion.forward_folding import fold_affine_forward
from circlefuse.testing import applies, catches, declines, model_of, positive, randn, tensor

RELU, VALID = Activation.RELU, Padding.VALID


def batch_norm(scale=None, activation=Activation.NONE):
    scale = scale or Const(positive(4).values * [1, -1, 1, -1])
    return Add(Mul(tensor(1, 8, 8, 4), scale), randn(4), activation)


def conv(x, **options):
    return Conv2D(x, randn(6, 3, 3, 4), randn(6), **options)


@pytest.mark.parametrize("encoding", ["float32", "float16", "weight-only", "int8", "uint8", "int16"])
@pytest.mark.parametrize(
    "reader",
    [
        lambda y: conv(y, padding=VALID, activation=RELU),
        lambda y: Conv2D(y, randn(6, 1, 1, 4), randn(6), (2, 2)),
        lambda y: DepthwiseConv2D(y, randn(1, 3, 3, 8), randn(8), padding=VALID),
        lambda y: FullyConnected(y, randn(8, 32)),
    ],
)
def test_a_batch_norm_vanishes_into_a_layer_that_does_not_pad(reader, encoding):
    y = reader(batch_norm())
    applies(fold_affine_forward, y, leaving=[type(y)], encoding=encoding, requantize=True)


def test_each_group_takes_its_own_slice_of_the_scale():
    applies(fold_affine_forward, Conv2D(batch_norm(), randn(6, 3, 3, 2), randn(6), padding=VALID), leaving=[Conv2D])


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_it_passes_pools_means_and_reshapes(encoding):
    def check(y, *leaving):
        applies(fold_affine_forward, y, leaving=[*leaving, type(y)], encoding=encoding, requantize=True)

    flat = reshape(MaxPool2D(batch_norm(positive(4)), (2, 2), (2, 2)), (1, 64))
    check(FullyConnected(flat, randn(8, 64)), MaxPool2D, Reshape)
    check(conv(AveragePool2D(batch_norm(), (3, 3), padding=Padding.SAME), padding=VALID), AveragePool2D)
    check(FullyConnected(Mean(batch_norm(), vector((2,))), randn(8, 4)), Mean)


def test_the_shift_stays_out_of_the_padding():
    applies(fold_affine_forward, conv(batch_norm()), leaving=[Add, Conv2D])
    spread = TransposeConv(vector((1, 16, 16, 4)), randn(4, 2, 2, 4), batch_norm(), stride=(2, 2))
    applies(fold_affine_forward, spread, leaving=[Add, TransposeConv])


def test_a_preactivation_block_loses_its_mul():
    add, _ = applies(fold_affine_forward, conv(batch_norm(positive(4), RELU)), leaving=[Add, Conv2D]).compute_ops()
    assert add.activation is RELU


@pytest.mark.parametrize("encoding", ["float32", "float16", "int8"])
def test_it_goes_into_all_the_layers_that_read_it(encoding):
    y = reshape(batch_norm(), (16, 16))
    layers = [FullyConnected(y, randn(8, 16), randn(8), activation) for activation in (RELU, Activation.NONE, RELU)]
    applies(fold_affine_forward, layers, leaving=[Reshape, *[FullyConnected] * 3], encoding=encoding, requantize=True)


def test_it_declines():
    declines(fold_affine_forward, conv(batch_norm(activation=RELU)), because="negative scale")
    declines(fold_affine_forward, conv(batch_norm(positive(4), Activation.RELU6)), because="RELU6")
    declines(fold_affine_forward, conv(MaxPool2D(batch_norm(), (2, 2)), padding=VALID), because="negative scale")
    declines(fold_affine_forward, conv(batch_norm(Const([1.0, 0.0, 1.0, 1.0]))), because="a scale is zero")
    declines(fold_affine_forward, FullyConnected(Mean(batch_norm(), vector((3,))), randn(2, 8)), because="channels")
    declines(fold_affine_forward, FullyConnected(batch_norm(), randn(3, 2)), because="cut across")
    declines(fold_affine_forward, conv(batch_norm(), padding=VALID), encoding="dynamic", because="at run time")
    declines(fold_affine_forward, conv(batch_norm()), encoding="int8", requantize=True, because="no known range")
    y = batch_norm()
    declines(fold_affine_forward, [conv(y, padding=VALID), y], because="model output")


def test_verification_catches_a_shift_that_reaches_the_padding():
    def careless(f, m):
        unpadded = replace(f, padding=VALID)
        (folded,) = fold_affine_forward.function(unpadded, m).values()
        return replace(folded, padding=f.padding)

    catches(replace(fold_affine_forward, function=careless), conv(batch_norm(Const(np.full(4, 2.0)))))


@pytest.mark.parametrize(("encoding", "mean"), [("float32", 1e5), ("float16", 1e3), ("weight-only", 1e3)])
def test_a_large_mean_is_subtracted_before_the_weights_round_it(encoding, mean):
    centred = Add(tensor(4, 4), Const(np.full(4, -mean)))
    declines(fold_affine_forward, FullyConnected(centred, randn(4, 4)), encoding=encoding, because="so large a shift")


def test_a_shift_stays_out_of_huge_weights():
    mask = Add(tensor(4, 4), Const(-1.0))
    declines(fold_affine_forward, FullyConnected(mask, Const(np.eye(4) * 1e9), randn(4)), because="so large a shift")


@pytest.mark.parametrize(("encoding", "small"), [("float16", 1e-7), ("weight-only", 1e-3)])
def test_the_weights_of_an_input_with_a_wide_range_are_not_rounded_away(encoding, small):
    normalized = Mul(tensor(4, 4), Const([small, 1.0, 1.0, 1.0]))
    declines(fold_affine_forward, FullyConnected(normalized, randn(8, 4)), encoding=encoding, because="precision")


def test_a_dead_channel_does_not_become_subnormal_weights():
    declines(fold_affine_forward, conv(batch_norm(Const([1e-38, 1.0, 1.0, 1.0]))), because="zero, or nearly")


def test_a_layer_gains_a_bias_only_from_a_shift():
    def biases(y):
        result = applies(fold_affine_forward, FullyConnected(y, randn(6, 4)), leaving=[FullyConnected])
        return [op.bias for op in result.ops() if op.bias]

    assert not biases(Mul(tensor(2, 4), randn(4)))
    assert biases(Add(tensor(2, 4), randn(4)))


def test_a_sibling_of_unknown_rank_is_left_alone():
    y = Add(tensor(1, 8, 8, 4), randn(4))
    model = model_of([conv(y, padding=VALID), Conv2D(y, tensor(6, 3, 3, 4), randn(6))])
    assign(model.graphs[0].inputs[1], type=TensorType((), ranked=False))
    declines(fold_affine_forward, model, because="another reader")
