"""Ops that only Circle has. LiteRT cannot run them, so each carries its definition."""

from circlefuse.ir import Const, Op, TensorType, Value, record
from circlefuse.ops.activation import Activation, Fusable
from circlefuse.ops.elementwise import Add, Mul, Rsqrt, Square, Sub
from circlefuse.ops.movement import reshape, vector
from circlefuse.ops.reduction import Mean


@record("INSTANCE_NORM", "InstanceNormOptions")
class InstanceNorm(Fusable):
    """Normalizes each channel of an NHWC image, or each row of an [N, C, L] tensor."""

    x: Value
    gamma: Value
    beta: Value
    epsilon: float
    activation: Activation = Activation.NONE

    def infer(self) -> TensorType:
        return self.x.type.with_quant(None)

    def definition(self) -> Value:
        is_image = self.x.type.rank == 4
        axes, per_channel = vector((1, 2) if is_image else (2,)), (-1,) if is_image else (-1, 1)
        centred = Sub(self.x, Mean(self.x, axes, keep_dims=True))
        scaled = Mul(_normalized(centred, axes, self.epsilon), reshape(self.gamma, per_channel))
        return Add(scaled, reshape(self.beta, per_channel), self.activation)


@record("RMS_NORM", "RmsNormOptions")
class RmsNorm(Op):
    """Along the last axis."""

    x: Value
    gamma: Value
    epsilon: float

    def infer(self) -> TensorType:
        return self.x.type.with_quant(None)

    def definition(self) -> Value:
        return Mul(_normalized(self.x, vector((-1,)), self.epsilon), self.gamma)


def _normalized(x: Value, axes: Value, epsilon: float) -> Value:
    return Mul(x, Rsqrt(Add(Mean(Square(x), axes, keep_dims=True), Const(epsilon))))
