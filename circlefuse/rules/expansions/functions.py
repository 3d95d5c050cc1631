"""Activations and normalizations from their parts."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from circlefuse import ops
from circlefuse.ir import DYNAMIC, FLOAT32, INT32, Const, Decline, Opaque, Value, constant, require
from circlefuse.ops import Activation, Add, Div, Logistic, Maximum, Minimum, Mul, Relu, Sub
from circlefuse.ops.normalization import LEAST_NORM
from circlefuse.rewrite import Match, rule
from circlefuse.rules.expansions.calibration import calibrated, levels_of

_Formula = Callable[[Value], Value]

# Φ(x) = logistic(x·P(x²/16)), with P's highest power first. The first is a minimax fit, with which GELU is
# within 1e-7 of its definition. The second is the tanh form. Neither has a coefficient that float16 would lose.
_GELU_ERF = (0.0607122357, -0.280278412, 0.520764108, -0.452836991, -0.016872819, 1.16268516, 1.59576899)
_GELU_TANH = (16 * 0.044715 * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi))
_GELU_SLOPE = 1.702


@rule
def leaky_relu_to_prelu(op: ops.LeakyRelu, m: Match) -> Value:
    """leaky_relu(x, α)  ⇒  prelu(x, α for each channel)"""
    require(op.type.rank and op.type.shape[-1] != DYNAMIC)
    m.exact = op.type.dtype is FLOAT32
    return ops.Prelu(op.x, Const(np.full(op.type.shape[-1], op.alpha)))


@rule
def rectifier_to_maximum(op: ops.LeakyRelu | ops.Prelu, m: Match) -> Value:
    """prelu(x, α), with 0 < α ≤ 1  ⇒  max(x, α·x)"""
    x, slopes = _rectified(op)
    values = constant(slopes).values
    require(op.type.dtype is FLOAT32 and values.size and 0 < values.min() <= values.max() <= 1)
    m.exact = True
    return Maximum(x, Mul(x, slopes))


@rule
def expand_rectifier(op: ops.LeakyRelu | ops.Prelu, m: Match) -> Value:
    """prelu(x, α)  ⇒  relu(x) − α·relu(−x)"""
    x, slopes = _rectified(op)
    m.exact = op.type.dtype is FLOAT32
    return _spelled(lambda x: Sub(Relu(x), Mul(Mul(x, Const(-1.0), Activation.RELU), slopes)), x)


@rule
def expand_hard_swish(op: ops.HardSwish, m: Match) -> Value:
    """hard_swish(x)  ⇒  x·(relu6(x + 3)/6)"""
    return _spelled(lambda x: Mul(x, Mul(Add(x, Const(3.0), Activation.RELU6), Const(1 / 6))), op.x)


@rule
def approximate_gelu(op: ops.Gelu, m: Match) -> Value:
    """gelu(x), quantized  ⇒  x·logistic(1.702·x)

    Only where the two differ by less than one step of the result, for every input.
    """
    if op.type.quant is None or op.x.type.quant is None:
        raise Decline
    x = levels_of(op.x.type)
    error = np.abs(op.evaluate(x) - x / (1 + np.exp(-_GELU_SLOPE * x))).max()
    require(error < op.type.quant.scale, "its result is quantized too finely for that approximation")
    return _spelled(lambda x: Mul(x, Logistic(Mul(x, Const(_GELU_SLOPE)))), op.x)


@rule
def expand_gelu(op: ops.Gelu, m: Match) -> Value:
    """gelu(x)  ⇒  x·logistic(x·P(x²))

    The polynomial P keeps it within float32's rounding. A quantized one is computed in float.
    """
    coefficients: list[Value] = list(map(Const, _GELU_TANH if op.approximate else _GELU_ERF))

    def gelu(x: Value) -> Value:
        square = Mul(Mul(x, Const(1 / 16)), x)
        polynomial = reduce(lambda total, term: Add(Mul(square, total), term), coefficients)
        return Mul(x, Logistic(Mul(x, polynomial)))

    return _in_float(gelu, op)


@rule
def scale_before_softmax(op: ops.Softmax, m: Match) -> Value:
    """softmax(x, β)  ⇒  softmax(β·x)"""
    require(op.beta != 1)
    return ops.Softmax(Mul(op.x, Const(op.beta)).with_range(*sorted(op.beta * end for end in op.x.type.real_range)))


@rule
def expand_softmax(op: ops.Softmax, m: Match) -> Value:
    """softmax(x, β)  ⇒  e/Σe, with e = exp(β·(x − max x))

    A quantized one is computed in float, since eight bits do not hold the sum.
    """
    require(op.beta > 0)

    def softmax(x: Value) -> Value:
        powers = ops.Exp(_below_maximum(x) if op.beta == 1 else Mul(_below_maximum(x), Const(op.beta)))
        return Div(powers, _along_last_axis(ops.Sum, powers))

    return _in_float(softmax, op)


@rule
def expand_log_softmax(op: ops.LogSoftmax, m: Match) -> Value:
    """log_softmax(x)  ⇒  d − log Σ exp(d), with d = x − max x"""

    def log_softmax(x: Value) -> Value:
        shifted = _below_maximum(x)
        return Sub(shifted, ops.Log(_along_last_axis(ops.Sum, ops.Exp(shifted))))

    return _in_float(log_softmax, op)


@rule
def expand_l2_normalization(op: ops.L2Normalization, m: Match) -> Value:
    """l2_normalize(x)  ⇒  x / max(√Σx², 10⁻⁶)"""
    return _in_float(lambda x: Div(x, Maximum(ops.Sqrt(_along_last_axis(ops.Sum, Mul(x, x))), Const(LEAST_NORM))), op)


@rule(when=lambda op, _: op.type.dtype is FLOAT32 or (op.type.dtype is INT32 and isinstance(op, Sub)))
def expand_arithmetic(op: ops.Unary | Sub | ops.SquaredDifference, m: Match) -> Value:
    """−x, |x|, x², 1/√x, a − b, (a − b)², elu(x) or a clamp  ⇒  other arithmetic"""
    m.exact = not isinstance(op, ops.Rsqrt | ops.Elu)
    match op:
        case ops.Neg():
            return Mul(op.x, Const(-1.0))
        case ops.Abs():
            return Maximum(op.x, ops.Neg(op.x))
        case ops.Square():
            return Mul(op.x, op.x)
        case ops.Rsqrt():
            return Div(Const(1.0), ops.Sqrt(op.x))
        case ops.Elu():
            return Add(Relu(op.x), Sub(ops.Exp(Minimum(op.x, Const(0.0))), Const(1.0)))
        case Relu():
            return Maximum(op.x, Const(0.0))
        case ops.Relu6() | ops.Relu0To1():
            return Minimum(Relu(op.x), Const(6.0 if isinstance(op, ops.Relu6) else 1.0))
        case ops.ReluN1To1():
            return Minimum(Maximum(op.x, Const(-1.0)), Const(1.0))
        case Sub():
            return Add(op.a, ops.Neg(op.b))
        case ops.SquaredDifference():
            return ops.Square(Sub(op.a, op.b))
    raise Decline


@rule
def expand_power(op: ops.Pow, m: Match) -> Value:
    """xⁿ, for a whole n  ⇒  x·x·…, by repeated squaring

    Also cˣ ⇒ exp(x·ln c), for a positive c.
    """
    require(op.type.dtype in (FLOAT32, INT32) and not op.type.quant)
    m.exact = op.type.dtype is INT32
    if isinstance(op.a, Const):
        require(op.type.dtype is FLOAT32 and np.all((op.a.values > 0) & (op.a.values != 1) & (op.a.values < np.inf)))
        return ops.Exp(Mul(op.b, Const(np.log(op.a.values))))
    exponents = np.unique(constant(op.b).values)
    require(exponents.size == 1 and op.a.type.shape == op.type.shape and float(exponents[0]).is_integer())
    exponent = int(exponents[0])
    require(exponent > 0 or (exponent < 0 and op.type.dtype is FLOAT32))
    result = x = op.a if exponent > 0 else Div(Const(1.0), op.a)
    for bit in f"{abs(exponent):b}"[1:]:
        result = Mul(Mul(result, result), x) if bit == "1" else Mul(result, result)
    return result


@rule(when=lambda op, _: op.kind == "ADD_N")
def expand_add_n(op: Opaque, m: Match) -> Value:
    """add_n(a, b, c)  ⇒  (a + b) + c"""
    require(op.input_tensors and not op.type.quant)
    m.exact = op.type.dtype is not FLOAT32  # the kernel shares the terms out among its threads
    return reduce(Add, op.data_operands)


@rule(exact=True)
def arg_min_to_arg_max(op: ops.ArgMin, m: Match) -> Value:
    """arg_min(x)  ⇒  arg_max(−x)"""
    require(op.x.type.is_real)
    return ops.ArgMax(ops.Neg(ops.Dequantize(op.x) if op.x.type.quant else op.x), op.axis, op.output_type)


def _rectified(op: ops.LeakyRelu | ops.Prelu) -> tuple[Value, Value]:
    return (op.a, op.b) if isinstance(op, ops.Prelu) else (op.x, Const(op.alpha))


def _spelled(formula: _Formula, x: Value) -> Value:
    require(x.type.is_real)
    return calibrated(formula, x) if x.type.quant else formula(x)


def _in_float(formula: _Formula, op: ops.Gelu | ops.Softmax | ops.LogSoftmax | ops.L2Normalization) -> Value:
    require(op.x.type.is_real and op.type.is_real)
    result = formula(ops.Dequantize(op.x) if op.x.type.quant else op.x)
    return ops.Quantize(result).typed(op.type) if op.type.quant else result


def _along_last_axis(reduction: type[ops.Reduction], x: Value) -> Value:
    require(x.type.rank)
    return reduction(x, ops.vector((x.type.rank - 1,)), keep_dims=True)


def _below_maximum(x: Value) -> Value:
    return Sub(x, _along_last_axis(ops.ReduceMax, x))
