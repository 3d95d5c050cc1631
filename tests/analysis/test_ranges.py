"""Each claim about a tensor's values is held against the interpreter, on inputs at the edges."""

import math

import numpy as np
import pytest

from circlefuse import ops
from circlefuse.analysis.ranges import value_range
from circlefuse.ir import INT8, UINT8, Const, Quantization, TensorType
from circlefuse.ops import vector
from circlefuse.testing import model_of, tensor
from tests.rewrite.test_rounding import KERNELS, output

INF = math.inf
EDGES = np.array([[np.nan, INF, -INF, 0], [-3, 1e-30, 7, -1e30]], np.float32)


def range_of(model):
    (graph,) = model.graphs
    return value_range(graph.outputs[0], graph)


def assert_holds(model, x, low, high, is_number):
    found = range_of(model)
    assert found == (pytest.approx(low, rel=1e-4), pytest.approx(high, rel=1e-4), is_number)
    for kernels in KERNELS:
        y = output(model, x, kernels)
        assert np.all(((found.low <= y) & (y <= found.high)) | (np.isnan(y) & (not is_number)))


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (ops.Neg, -INF, INF),
        (lambda x: ops.Transpose(ops.Relu6(x), vector((1, 0))), 0, 6),
        (lambda x: ops.Add(ops.Sum(ops.Mul(x, x), vector((1,))), Const(0.5)), 0.5, INF),
        (lambda x: ops.Sub(Const(3.0), ops.Mul(ops.Tanh(x), Const(2.0))), 1, 5),
        (lambda x: ops.Pad(ops.Maximum(x, Const(1.0)), Const([[1, 1], [0, 0]])), 0, INF),
        (lambda x: ops.Div(Const(1.0), ops.Add(ops.Abs(x), Const(2.0))), 0, 0.5),
        (lambda x: ops.Concatenation((ops.Logistic(x), ops.Neg(ops.Sqrt(x))), 0), -INF, 1),
    ],
)
def test_what_comes_of_a_float_input_may_be_nan(function, low, high):
    assert_holds(model_of(function(tensor(2, 4))), EDGES, low, high, False)


@pytest.mark.parametrize(
    ("function", "low", "high", "is_number"),
    [
        (lambda x: ops.Div(x, Const(255.0)), 0, 1, True),
        (lambda x: ops.SquaredDifference(x, Const(5.0)), 0, 62500, True),
        (lambda x: ops.Mean(ops.Sqrt(x), vector((1,))), 0, math.sqrt(255), True),
        (lambda x: ops.FullyConnected(x, Const([[1.0, -1, 1, 1]]), Const([2.0])), -1018, 1022, True),
        (lambda x: ops.Sqrt(ops.Sub(x, Const(155.0))), 0, 10, False),
        (lambda x: ops.Div(x, x), -INF, INF, False),
        (lambda x: ops.Mul(ops.Exp(x), Const(0.0)), 0, 0, False),
    ],
)
def test_what_comes_of_pixels_is_a_number_unless_an_op_makes_nan(function, low, high, is_number):
    y = function(ops.Cast(tensor(2, 4, dtype=UINT8)).typed(TensorType((2, 4))))
    assert_holds(model_of(y), np.array([[0, 255, 0, 0], [255, 0, 255, 255]], np.uint8), low, high, is_number)


def test_a_quantized_clamp_may_stop_beyond_its_bound():
    x = tensor(4, dtype=INT8, quant=Quantization.of(0.7))
    model = model_of(ops.Dequantize(ops.Relu6(x).typed(x.type)))
    assert_holds(model, np.array([-128, 0, 9, 127], np.int8), 0, 6.35, True)


def test_a_cast_takes_quantized_values_as_they_are_stored():
    x = tensor(2, dtype=UINT8, quant=Quantization.of(1 / 255))
    assert_holds(model_of(ops.Cast(x).typed(TensorType((2,)))), np.array([0, 255], np.uint8), 0, 255, True)
