"""Patches that misread or lack quantization parameters."""

from circlefuse.ir import QUANTIZED_TYPES, require
from circlefuse.ops import Movement
from circlefuse.rewrite.patch import Patch

_NO_RANGE = "the range of a new intermediate result is unknown; a rule gives it by `with_range`"


def require_sound_quantization(patch: Patch) -> None:
    for op in patch.matched:
        # Kernels copy the bytes all the same, so such an op does not keep the real values.
        if isinstance(op, Movement) and op.outputs:
            require(
                op.x.type.quant == op.type.quant or op.x.type.dtype is not op.type.dtype, f"{op.name} changes scale"
            )
    for op in patch.new:
        for result in op.outputs:
            if result.type.dtype in QUANTIZED_TYPES and result.type.quant is None:
                operands = [tensor for tensor in op.input_tensors if tensor.type.dtype is op.type.dtype]
                require(not any(t.type.quant for t in operands), _NO_RANGE)
