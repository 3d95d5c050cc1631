"""Ops whose every output element depends on one element of each operand, and those that have a single operand."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from circlefuse.ir import FLOAT32, INT32, INT64, Array, AxisMap, Decline, DType, Op, TensorType, Value, record, require
from circlefuse.ops.activation import Activation

_erf = np.vectorize(math.erf, otypes=[np.float64])


class Elementwise(Op):
    """Operands broadcast against each other, and no axis is special."""

    formula: ClassVar[Callable[..., Any] | None] = None

    def evaluate(self, *data: Array) -> Array:
        if (formula := type(self).formula) is None:
            raise Decline
        return np.asarray(formula(*data))

    def axis_map(self) -> AxisMap:
        return AxisMap.of(self.data_operands)


@record()
class Unary(Elementwise):
    x: Value

    def infer(self) -> TensorType:
        return self.x.type.with_quant(None)


class Clamp(Unary):
    """An activation that stands as an op of its own."""

    is_exact = True
    bounds: ClassVar[Activation]

    def evaluate(self, *data: Array) -> Array:
        return self.bounds.applied(data[0])


@record("RELU")
class Relu(Clamp):
    bounds = Activation.RELU


@record("RELU6")
class Relu6(Clamp):
    bounds = Activation.RELU6


@record("RELU_N1_TO_1")
class ReluN1To1(Clamp):
    bounds = Activation.RELU_N1_TO_1


def real(x: Array) -> Array:
    """In float64, for an op whose formula holds only for real numbers."""
    require(x.dtype.kind == "f")
    return x.astype(np.float64)


def clamp(x: Value, activation: Activation) -> Value:
    """Spell an activation out."""
    spelled = {op.bounds: op for op in (Relu, Relu6, ReluN1To1)}.get(activation)
    if spelled is None:
        return x
    require(x.type.dtype not in (INT32, INT64), f"integers can take a {activation.name} only as a fused activation")
    return spelled(x).typed(x.type)


@record("RELU_0_TO_1")
class Relu0To1(Unary):
    formula = staticmethod(lambda x: np.clip(x, 0, 1))
    is_exact = True


@record("LOGISTIC")
class Logistic(Unary):
    formula = staticmethod(lambda x: 1 / (1 + np.exp(-x)))
    fixed_range = 0.0, 1.0


@record("TANH")
class Tanh(Unary):
    formula = np.tanh
    fixed_range = -1.0, 1.0


@record("HARD_SWISH")
class HardSwish(Unary):
    formula = staticmethod(lambda x: x * np.clip(x + 3, 0, 6) / 6)


@record("ELU")
class Elu(Unary):
    formula = staticmethod(lambda x: np.where(x < 0, np.expm1(x), x))


@record("ABS")
class Abs(Unary):
    formula = np.abs
    is_exact = True


@record("NEG")
class Neg(Unary):
    formula = np.negative
    is_exact = True


@record("SQRT")
class Sqrt(Unary):
    formula = np.sqrt


@record("RSQRT")
class Rsqrt(Unary):
    formula = staticmethod(lambda x: 1 / np.sqrt(x))


@record("SQUARE")
class Square(Unary):
    formula = np.square
    is_exact = may_overflow = True


@record("EXP")
class Exp(Unary):
    formula = np.exp


@record("LOG")
class Log(Unary):
    formula = np.log


@record("SIN")
class Sin(Unary):
    formula = np.sin


@record("COS")
class Cos(Unary):
    formula = np.cos


@record("FLOOR")
class Floor(Unary):
    formula = np.floor
    is_exact = True


@record("CEIL")
class Ceil(Unary):
    formula = np.ceil
    is_exact = True


@record("ROUND")
class Round(Unary):
    formula = np.rint
    is_exact = True


@record("LEAKY_RELU", "LeakyReluOptions")
class LeakyRelu(Unary):
    alpha: float

    def evaluate(self, *data: Array) -> Array:
        x = real(data[0])
        return np.where(x < 0, x * self.alpha, x)


@record("GELU", "GeluOptions")
class Gelu(Unary):
    approximate: bool = False

    def evaluate(self, *data: Array) -> Array:
        x = real(data[0])
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if self.approximate else _erf(x / math.sqrt(2))
        return np.asarray(x / 2 * (1 + gate))


class Conversion(Unary):
    """The result's element type is the output tensor's: give it with `typed`."""

    def infer(self) -> TensorType:
        declared = self.types[0] if self.outputs else None
        if declared is None:
            raise Decline(f"the result type of {self.kind} is not given")
        return declared.with_shape(self.x.type.shape)


@record("CAST", "CastOptions")
class Cast(Conversion):
    formula = staticmethod(np.asarray)
    is_exact = True

    in_data_type: DType = FLOAT32
    out_data_type: DType = FLOAT32
    """Kernels ignore both, and most files leave them out."""


@record("QUANTIZE")
class Quantize(Conversion): ...


@record("DEQUANTIZE")
class Dequantize(Unary):
    def infer(self) -> TensorType:
        return TensorType(self.x.type.shape)
