"""The default target: nothing that a mainstream runtime refuses or ignores, at a generic cost."""

from circlefuse import ops
from circlefuse.ir import Const, Op

# Costs count elements moved through memory.
_DISPATCH = 64
_MULTIPLY_ACCUMULATES_PER_ELEMENT = 8


class Portable:
    name = "portable"

    def supports(self, op: Op) -> bool:
        if isinstance(op, ops.TransposeConv):
            return op.activation is ops.Activation.NONE  # some GPU delegates refuse it; TFLite Micro ignored it
        return not isinstance(op, ops.InstanceNorm | ops.RmsNorm)

    def cost(self, op: Op) -> int:
        written = sum(type.size for type in op.types)
        if isinstance(op, ops.Reshape):
            return _DISPATCH + written // 4  # a block copy at worst
        read = sum(value.type.size for value in op.inputs if value is not None and not isinstance(value, Const))
        if isinstance(op, ops.Linear | ops.BatchMatMul):
            return _DISPATCH + read + written + op.multiply_accumulates // _MULTIPLY_ACCUMULATES_PER_ELEMENT
        return _DISPATCH + read + written
