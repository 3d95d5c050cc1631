"""Activations and normalizations from their parts."""

import numpy as np
import pytest

from circlefuse.ir import BOOL, INT8, INT32, Const, Opaque, Quantization, TensorType
from circlefuse.ops import (
    Abs,
    Add,
    ArgMax,
    ArgMin,
    Dequantize,
    Elu,
    Gelu,
    HardSwish,
    L2Normalization,
    LeakyRelu,
    Logistic,
    LogSoftmax,
    Maximum,
    Mul,
    Neg,
    Pow,
    Prelu,
    Relu,
    Relu0To1,
    Relu6,
    ReluN1To1,
    Rsqrt,
    Softmax,
    Square,
    SquaredDifference,
    Sub,
)
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Match, rule
from circlefuse.rules.expansions import functions
from circlefuse.testing import applies, catches, declines, positive, randn, tensor
from tests.rules.expansions.support import EXPAND, expands, lacking, refusing, run, stays

FUNCTIONS = {
    "leaky": lambda x: LeakyRelu(x, 0.2),
    "prelu": lambda x: Prelu(x, randn(8)),
    "hard swish": HardSwish,
    "gelu": Gelu,
    "tanh gelu": lambda x: Gelu(x, approximate=True),
    "softmax": lambda x: Softmax(x, 0.5),
    "l2": L2Normalization,
}


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), LogSoftmax], ids=[*FUNCTIONS, "log softmax"])
def test_a_function_is_spelled_out_and_stays_so(function):
    y = function(tensor(3, 8))
    result = applies(PIPELINE.select(), y, target=lacking(y))
    assert y.kind not in [op.kind for op in result.ops()]
    x = np.array([np.linspace(-6, 6, 8), [0] * 8, [-1e12, -3e3, -40, -0.0, 1e-20, 40, 3e3, 1e12]], np.float32)
    expected = y.evaluate(x, *(const.raw for const in y.data_operands[1:]))
    np.testing.assert_allclose(run(result, x), expected, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_quantized_function_needs_leave_to_requantize(function):
    y = function(tensor(16, 8))
    expands(y, encoding="int8", requantize=True)
    declines(EXPAND, y, because="quantized values would change", encoding="int8", target=lacking(y))


@pytest.mark.parametrize(("name", "encoding"), [("leaky", "uint8"), ("leaky", "int16"), ("hard swish", "uint8")])
def test_other_integer_types(name, encoding):
    expands(FUNCTIONS[name](tensor(16, 8)), without=[Prelu], encoding=encoding, requantize=True)


def test_a_quantized_log_softmax():
    x = tensor(16, 8, dtype=INT8, quant=Quantization.of(0.05, 3))
    expands(LogSoftmax(x).typed(x.type.with_quant(Quantization.of(1 / 16, 127))), requantize=True)


def test_a_wrong_expansion_would_be_caught():
    @rule
    def without_the_shift(op: HardSwish, m: Match):
        return Mul(op.x, Mul(Relu6(op.x), Const(1 / 6)))

    y = HardSwish(tensor(4, 8))
    catches(without_the_shift, y, target=lacking(y))


def test_a_leaky_relu_takes_the_cheapest_form_that_is_left():
    y = LeakyRelu(tensor(4, 8), 0.1)
    expands(y, [Prelu])
    expands(y, [Mul, Maximum], without=[Prelu])
    expands(LeakyRelu(tensor(4, 8), 3.0), [Relu, Mul, Mul, Sub], without=[Prelu])
    expands(y, [Relu, Mul, Mul, Sub], without=[Prelu], encoding="int8", requantize=True)


def test_a_quantized_gelu_stays_in_integers_if_it_is_coarse_enough():
    def gelu(scale):
        x = tensor(16, 8, dtype=INT8, quant=Quantization.of(scale))
        return Gelu(x).typed(TensorType(x.type.shape, INT8, Quantization.covering(-0.17, 127 * scale, INT8)))

    expands(gelu(0.06), [Mul, Logistic, Mul], requantize=True)
    stays(functions.approximate_gelu, gelu(0.02), "too finely", requantize=True)
    assert isinstance(next(expands(gelu(0.02), requantize=True).ops()), Dequantize)


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_the_beta_of_a_softmax_becomes_a_product(encoding):
    applies(
        EXPAND, Softmax(tensor(4, 8), 0.5), leaving=[Mul, Softmax], target="gpu", encoding=encoding, requantize=True
    )


def test_one_slope_becomes_one_for_each_channel():
    y = Prelu(tensor(4, 8), Const([0.3]))
    expands(y, [Prelu], target=refusing(y))


@pytest.mark.parametrize("kind", [Neg, Abs, Square, Elu, Relu, Relu6, Relu0To1, ReluN1To1])
def test_simple_functions(kind):
    expands(kind(tensor(4, 8)))


def test_more_arithmetic():
    x, y = tensor(4, 8), tensor(8)
    expands(Rsqrt(Add(Abs(x), positive(8))))
    expands(Sub(x, y), [Neg, Add])
    expands(SquaredDifference(x, y), [Sub, Mul], without=[Square])
    expands(Opaque((x, tensor(4, 8), tensor(4, 8)), "ADD_N").typed(x.type), [Add, Add])


def test_arg_min():
    y = ArgMin(tensor(16, 8), Const(1))
    expands(y, [Neg, ArgMax])
    expands(y, [Dequantize, Neg, ArgMax], encoding="int8")


@pytest.mark.parametrize(("kind", "dtype"), [(ArgMax, BOOL), (ArgMax, INT32), (ArgMin, INT32)])
def test_the_first_of_equal_integers_is_found_without_the_op(kind, dtype):
    expands(kind(tensor(4, 30, 3, dtype=dtype), Const(-2)))


@pytest.mark.parametrize("exponent", [4.0, 5.0, 6.0, -1.0, -2.0])
def test_a_whole_power_is_multiplied_out(exponent):
    result = expands(Pow(tensor(5), Const(exponent)))
    x = np.float32([-3, -0.5, 1e-3, 1e6, np.nan])
    assert np.allclose(run(result, x), x**exponent, atol=0, equal_nan=True)


@pytest.mark.parametrize(("base", "exponent"), [(None, 1.5), (None, 0.0), (-2.0, None), (1.0, None)])
def test_other_powers_stay(base, exponent):
    y = Pow(*(tensor(5) if value is None else Const(value) for value in (base, exponent)))
    declines(functions.expand_power, y, target=lacking(y))
