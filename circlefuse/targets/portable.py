"""The default target, and Circle's: nothing that a mainstream runtime refuses or ignores, at a generic cost."""

from circlefuse import ops
from circlefuse.ir import Const, Op
from circlefuse.targets.profile import Profile

# Costs count elements moved through memory.
_DISPATCH = 64
_MULTIPLY_ACCUMULATES_PER_ELEMENT = 8


def generic_cost(op: Op) -> int:
    written = sum(type.size for type in op.types)
    if isinstance(op, ops.Reshape):
        return _DISPATCH + written // 4  # a block copy at worst
    read = sum(value.type.size for value in op.inputs if value is not None and not isinstance(value, Const))
    if isinstance(op, ops.Linear | ops.BatchMatMul):
        return _DISPATCH + read + written + op.multiply_accumulates // _MULTIPLY_ACCUMULATES_PER_ELEMENT
    return _DISPATCH + read + written


def only_builtins(op: Op) -> str | None:
    return "LiteRT has no kernel for it" if op.has_definition else None


def only_circle_ops(op: Op) -> str | None:
    return "it needs a custom kernel" if op.has_definition and op.kind.startswith("CUSTOM:") else None


def no_composites(op: Op) -> str | None:
    return "composites are not supported" if op.kind == ops.Composite.kind else None


def plain_transpose_conv(op: Op) -> str | None:
    """Some GPU delegates refuse the activation, and TFLite Micro ignored it."""
    is_fused = isinstance(op, ops.TransposeConv) and op.activation is not ops.Activation.NONE
    return "not every runtime applies its fused activation" if is_fused else None


PORTABLE = Profile("portable", (only_builtins, plain_transpose_conv), generic_cost)
CIRCLE = Profile("circle", (only_circle_ops, no_composites, plain_transpose_conv), generic_cost)
