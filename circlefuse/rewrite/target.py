"""Rules say what is equal; a target says what is better."""

from collections.abc import Sequence
from typing import Protocol

from circlefuse.ir import Op, Opaque
from circlefuse.ir.sealed import assign
from circlefuse.ops import Composite
from circlefuse.rewrite.gates import GateMaker
from circlefuse.rewrite.match import is_rewritable


class Target(Protocol):
    @property
    def name(self) -> str: ...

    def supports(self, op: Op) -> bool:
        """Whether a model with this op runs correctly. An op that falls back to a slower processor does, at a cost."""

    def cost(self, op: Op) -> int:
        """The time the op takes, in any unit. Whole and never negative, so that rewriting must end."""


class GatedTarget(Target, Protocol):
    """What the engine is given. A user's plain `Target` gets the common gates on its way there."""

    @property
    def gates(self) -> Sequence[GateMaker]:
        """For the faults of the runtimes that its models meet."""

    @property
    def other_machines(self) -> Sequence[Target]:
        """The same runtime as measured elsewhere. Each supports only the ops that it has prices for."""

    def why_fallback(self, op: Op) -> str | None:
        """Why this op runs on a slower processor, if it does."""


def as_shown(op: Op) -> Op:
    """Targets read shapes as rules do. So of an op that no rule may see, they are shown only the kind."""
    if op._is_cleared or is_rewritable(op) or isinstance(op, (Opaque, Composite)):
        return op
    shown = Opaque(op.inputs, op.kind)
    assign(shown, outputs=op.outputs, version=op.version)
    return shown
