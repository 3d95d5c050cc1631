"""Gates for what a runtime gets wrong, where no limit on a single op of the target can state it."""

from circlefuse.rewrite.gates import GateMaker
from circlefuse.targets.gates.aliasing import OverwritingGate, SingleReadGate
from circlefuse.targets.gates.depthwise import WideDepthwiseGate
from circlefuse.targets.gates.onert import KeptAxesGate

__all__ = ["COMMON_GATES"]

COMMON_GATES: tuple[GateMaker, ...] = (KeptAxesGate, OverwritingGate, SingleReadGate, WideDepthwiseGate)
"""Any file may meet LiteRT, where it is verified, and a Circle file may meet onert."""
