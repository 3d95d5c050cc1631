"""The engine's handling of the root's fused activation, so that no rule can drop one."""

from dataclasses import replace

from circlefuse.ir import Op, TensorType, Value
from circlefuse.ops import Activation, Fusable, clamp
from circlefuse.ops.ranges import is_implied
from circlefuse.rewrite.target import Target


def without_activation(op: Op) -> Op:
    if not isinstance(op, Fusable) or op.activation is Activation.NONE:
        return op
    return replace(op, activation=Activation.NONE).typed(op.type)


def with_activation(value: Value, activation: Activation, type: TensorType, target: Target) -> Value:
    """Clamp `value`, which is to have `type`: for free where the target allows, else by an op."""
    if activation is Activation.NONE:
        return value
    if isinstance(value, Op) and not value.outputs:
        value = value.typed(value.type.with_quant(value.type.quant or type.quant))
        if isinstance(value, Fusable) and (both := value.activation.then(activation)):
            fused = replace(value, activation=both).typed(value.type)
            if target.supports(fused):
                return fused
    return value if is_implied(activation, value.type) else clamp(value, activation)
