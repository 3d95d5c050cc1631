"""A fault of LiteRT's builtin depthwise kernel, which runs wherever no delegate does."""

from circlefuse.ir import FLOAT32, Op, require
from circlefuse.ops import DepthwiseConv2D
from circlefuse.rewrite.gates.gate import Gate
from circlefuse.rewrite.patch import Patch

MOST_FLOAT_CHANNELS = 4832
"""The float kernel has this many accumulators, and loops for ever if one pixel needs more."""


class WideDepthwiseGate(Gate):
    judges_forms = True

    def check(self, patch: Patch) -> None:
        if any(map(_hangs, patch.new)):
            reason = f"LiteRT would hang on a depthwise convolution of over {MOST_FLOAT_CHANNELS} float channels"
            require(any(map(_hangs, patch.old)), reason)


def _hangs(op: Op) -> bool:
    is_float = isinstance(op, DepthwiseConv2D) and op.weights.type.dtype is FLOAT32
    return is_float and op.type.shape[-1:] > (MOST_FLOAT_CHANNELS,)
