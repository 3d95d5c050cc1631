"""Convolutions, dense layers and matrix products, for targets that lack some form of them."""

import struct
from dataclasses import replace

import numpy as np
import pytest

import circlefuse
from circlefuse.api.files import load, to_bytes
from circlefuse.ir import Blob, Const, Model, Opaque, TensorType
from circlefuse.ir.build import build_graph
from circlefuse.ops import (
    Activation,
    BatchMatMul,
    Concatenation,
    Conv2D,
    DepthwiseConv2D,
    FullyConnected,
    Gather,
    Padding,
    Relu,
    Reshape,
    Split,
    Transpose,
    TransposeConv,
    vector,
)
from circlefuse.rules.expansions import linear
from circlefuse.runtimes.litert import XNNPACK
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import applies, randn, tensor
from tests.rules.expansions.support import EXPAND, expands, refusing, run, stays


def as_written(y):
    """Without the bias that the test helpers give a convolution."""
    return load(to_bytes(Model([build_graph([y])])))


def test_a_convolution_gets_a_bias_by_default():
    conv, x = Conv2D(tensor(1, 4, 4, 3), randn(2, 3, 3, 3), None, activation=Activation.RELU), randn(1, 4, 4, 3).raw
    result = circlefuse.optimize(as_written(conv)).model
    np.testing.assert_allclose(run(result, x), conv.evaluate(x, conv.weights.raw).clip(0), atol=1e-5)


def mediapipe_conv(size, result, kernel, padding, stride=(2, 2), rest=b""):
    operands = (tensor(1, *size, 3), randn(2, *kernel, 3), randn(2))
    op = Opaque(operands, "CUSTOM:Convolution2DTransposeBias", True).typed(TensorType((1, *result, 2)))
    options = struct.pack("<3i", padding, *stride[::-1]) + rest
    op._wire = {"inputs": operands, "custom_options": Blob(options)}
    return as_written(op)


@pytest.mark.parametrize(
    "geometry",
    [
        ((4, 6), (8, 12), (2, 2), 1),
        ((4, 5), (8, 9), (4, 3), 1),
        ((4, 3), (4, 9), (3, 4), 1, (1, 3)),
        ((3, 4), (7, 10), (3, 4), 2),
    ],
)
def test_mediapipes_transposed_convolution_becomes_the_builtin_one(geometry):
    source, x = mediapipe_conv(*geometry), randn(1, *geometry[0], 3).raw
    result = applies(EXPAND, source, leaving=[TransposeConv], target="portable")
    np.testing.assert_allclose(run(result, x), run(source, x, XNNPACK), atol=1e-5)  # XNNPACK has a kernel for it


@pytest.mark.parametrize("unusual", [{"padding": 0}, {"result": (8, 20)}, {"rest": b"\1\0\0\0"}, {"stride": (0, 2)}])
def test_an_unusual_mediapipe_convolution_stays(unusual):
    source = mediapipe_conv(**{"size": (4, 6), "result": (8, 12), "kernel": (2, 2), "padding": 1, **unusual})
    assert [type(op) for op in circlefuse.optimize(source, verify=False).model.ops()] == [Opaque]


def transposed_conv(size, kernel, padding=Padding.SAME, batch=1, **options):
    x = tensor(batch, 4, 4, 3)
    return TransposeConv(
        vector((1, size, size, 2)), randn(2, kernel, kernel, 3), x, randn(2), (2, 2), padding, **options
    )


@pytest.mark.parametrize("encoding", ["float32", "int8"])
@pytest.mark.parametrize("geometry", [(8, 3), (7, 1), (9, 3, Padding.VALID)])
def test_a_transposed_convolution_becomes_an_ordinary_one(geometry, encoding):
    expands(transposed_conv(*geometry), encoding=encoding, requantize=True)


def test_a_transposed_convolution_of_a_dynamic_batch_stays():
    stays(linear.transpose_conv_to_conv, transposed_conv(8, 3, batch=-1), "not fixed")


def test_an_activation_comes_off():
    applies(EXPAND, transposed_conv(8, 3, activation=Activation.RELU), leaving=[TransposeConv, Relu])


def grouped(groups, depth):
    return Conv2D(tensor(1, 5, 5, groups * depth), randn(2 * groups, 3, 3, depth), randn(2 * groups), (2, 1))


@pytest.mark.parametrize("encoding", ["float32", "float16", "int8"])
def test_groups_are_split(encoding):
    y = replace(grouped(2, 3), activation=Activation.RELU)
    target = GENERIC.refusing(lambda op: "no" if isinstance(op, Conv2D) and op.groups > 1 else None)
    result = applies(EXPAND, y, target=target, encoding=encoding)
    assert [type(op) for op in result.compute_ops()][:4] == [Split, Conv2D, Conv2D, Concatenation]


def test_groups_of_one_channel_are_depthwise():
    expands(grouped(4, 1), [DepthwiseConv2D])
    stays(linear.split_groups, grouped(65, 2), "more than 64 groups")


def test_a_depth_multiplier_becomes_a_gather():
    y = DepthwiseConv2D(tensor(1, 4, 4, 3), randn(1, 1, 1, 6), randn(6))
    applies(EXPAND, y, leaving=[Gather, DepthwiseConv2D], target="gpu")


@pytest.mark.parametrize("encoding", ["float32", "dynamic", "int8"])
@pytest.mark.parametrize("shape", [(-1, 2, 2, 3), (12,)])
def test_a_dense_layer_gets_rows(shape, encoding):
    y = FullyConnected(tensor(*shape), randn(5, 12), randn(5))
    applies(EXPAND, y, leaving=[Reshape, FullyConnected], target="gpu", encoding=encoding)


def test_a_bias_becomes_a_vector():
    y = FullyConnected(tensor(2, 4), randn(5, 4), randn(1, 5))
    assert next(expands(y, [FullyConnected], target=refusing(y)).ops()).bias.type.shape == (5,)


def test_a_dense_layer_becomes_a_convolution():
    y = FullyConnected(tensor(2, 3, 4), randn(5, 4), randn(5), keep_num_dims=True)
    expands(y, [Reshape, Conv2D, Reshape])
    expands(y, [Reshape, Conv2D, Reshape], encoding="int8", requantize=True)
    stays(linear.dense_to_conv, y, "one scale", encoding="dynamic")


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_the_flags_of_a_product_become_transposes(encoding):
    y = BatchMatMul(tensor(2, 4, 3), tensor(2, 5, 4), adj_x=True, adj_y=True)
    applies(EXPAND, y, leaving=[Transpose, Transpose, BatchMatMul], target="gpu", encoding=encoding)


@pytest.mark.parametrize(
    ("adj_y", "leaving"), [(False, [Transpose, BatchMatMul, Transpose]), (True, [BatchMatMul, Transpose])]
)
def test_a_constant_goes_to_the_right(adj_y, leaving):
    result = applies(EXPAND, BatchMatMul(randn(3, 4), tensor(2, 4, 4), adj_y=adj_y), leaving=leaving, target="gpu")
    assert isinstance(next(op for op in result.ops() if isinstance(op, BatchMatMul)).b, Const)


def test_a_product_with_a_constant_becomes_a_dense_layer():
    expands(BatchMatMul(tensor(2, 3, 4), randn(4, 5)), [FullyConnected])


@pytest.mark.parametrize("encoding", ["float32", "int8"])
@pytest.mark.parametrize(("size", "kernel", "stride"), [(10, 3, 2), (9, 4, 2), (15, 2, 3), (20, 3, 4)])
def test_a_transposed_convolution_is_cropped_by_a_slice(size, kernel, stride, encoding):
    shape, weights = vector((1, size, size, 4)), randn(4, kernel, kernel, 2)
    y = TransposeConv(shape, weights, tensor(1, 5, 5, 2), randn(4), (stride, stride))
    only_valid = GENERIC.refusing(lambda op: "it pads" if getattr(op, "padding", None) is Padding.SAME else None)
    assert next(iter(applies(EXPAND, y, target=only_valid, encoding=encoding).compute_ops())).kind == y.kind
