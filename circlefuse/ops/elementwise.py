"""Ops whose every output element depends on one element of each operand."""

from typing import ClassVar

from circlefuse.ir import BOOL, FLOAT32, Decline, DType, Op, TensorType, Value, record
from circlefuse.ir.types import broadcast_shapes
from circlefuse.ops.activation import Activation, Fusable


class Elementwise(Op):
    """Operands broadcast against each other, and no axis is special."""


@record()
class Unary(Elementwise):
    x: Value

    def infer(self) -> TensorType:
        return self.x.type.with_quant(None)


class Clamp(Unary):
    """An activation that stands as an op of its own."""

    bounds: ClassVar[Activation]


@record("RELU")
class Relu(Clamp):
    bounds = Activation.RELU


@record("RELU6")
class Relu6(Clamp):
    bounds = Activation.RELU6


@record("RELU_N1_TO_1")
class ReluN1To1(Clamp):
    bounds = Activation.RELU_N1_TO_1


def clamp(x: Value, activation: Activation) -> Value:
    """Spell an activation out."""
    spelled = {op.bounds: op for op in (Relu, Relu6, ReluN1To1)}.get(activation)
    return x if spelled is None else spelled(x).typed(x.type)


@record("RELU_0_TO_1")
class Relu0To1(Unary): ...


@record("LOGISTIC")
class Logistic(Unary): ...


@record("TANH")
class Tanh(Unary): ...


@record("HARD_SWISH")
class HardSwish(Unary): ...


@record("ELU")
class Elu(Unary): ...


@record("ABS")
class Abs(Unary): ...


@record("NEG")
class Neg(Unary): ...


@record("SQRT")
class Sqrt(Unary): ...


@record("RSQRT")
class Rsqrt(Unary): ...


@record("SQUARE")
class Square(Unary): ...


@record("EXP")
class Exp(Unary): ...


@record("LOG")
class Log(Unary): ...


@record("SIN")
class Sin(Unary): ...


@record("COS")
class Cos(Unary): ...


@record("FLOOR")
class Floor(Unary): ...


@record("CEIL")
class Ceil(Unary): ...


@record("ROUND")
class Round(Unary): ...


@record("LEAKY_RELU", "LeakyReluOptions")
class LeakyRelu(Unary):
    alpha: float


@record("GELU", "GeluOptions")
class Gelu(Unary):
    approximate: bool = False


class Conversion(Unary):
    """The result's element type is the output tensor's: give it with `typed`."""

    def infer(self) -> TensorType:
        declared = self.types[0] if self.outputs else None
        if declared is None:
            raise Decline(f"the result type of {self.kind} is not given")
        return declared.with_shape(self.x.type.shape)


@record("CAST", "CastOptions")
class Cast(Conversion):
    in_data_type: DType = FLOAT32
    out_data_type: DType = FLOAT32
    """Kernels ignore both, and most files leave them out."""


@record("QUANTIZE")
class Quantize(Conversion): ...


@record("DEQUANTIZE")
class Dequantize(Unary):
    def infer(self) -> TensorType:
        return TensorType(self.x.type.shape)


@record()
class Binary(Elementwise):
    a: Value
    b: Value

    def infer(self) -> TensorType:
        a = self.a.type
        return TensorType.plain(broadcast_shapes(a.shape, self.b.type.shape), a.dtype)


@record()
class Arithmetic(Binary, Fusable):
    activation: Activation = Activation.NONE


@record("ADD", "AddOptions")
class Add(Arithmetic):
    pot_scale_int16: bool = False


@record("SUB", "SubOptions")
class Sub(Arithmetic):
    pot_scale_int16: bool = False


@record("MUL", "MulOptions")
class Mul(Arithmetic): ...


@record("DIV", "DivOptions")
class Div(Arithmetic): ...


@record("MAXIMUM")
class Maximum(Binary): ...


@record("MINIMUM")
class Minimum(Binary): ...


@record("POW")
class Pow(Binary): ...


@record("SQUARED_DIFFERENCE")
class SquaredDifference(Binary): ...


@record("FLOOR_DIV")
class FloorDiv(Binary): ...


@record("FLOOR_MOD")
class FloorMod(Binary): ...


@record("PRELU")
class Prelu(Binary): ...


class Comparison(Binary):
    def infer(self) -> TensorType:
        return TensorType(super().infer().shape, BOOL)


@record("EQUAL")
class Equal(Comparison): ...


@record("NOT_EQUAL")
class NotEqual(Comparison): ...


@record("GREATER")
class Greater(Comparison): ...


@record("GREATER_EQUAL")
class GreaterEqual(Comparison): ...


@record("LESS")
class Less(Comparison): ...


@record("LESS_EQUAL")
class LessEqual(Comparison): ...


@record("SELECT_V2")
class SelectV2(Elementwise):
    condition: Value
    a: Value
    b: Value

    def infer(self) -> TensorType:
        shape = broadcast_shapes(self.a.type.shape, self.b.type.shape)
        return self.a.type.with_shape(broadcast_shapes(shape, self.condition.type.shape))


@record("SELECT")
class Select(Op):
    """Not elementwise in general: a condition of rank 1 picks whole slices of the first axis."""

    condition: Value
    a: Value
    b: Value

    def infer(self) -> TensorType:
        return self.a.type
