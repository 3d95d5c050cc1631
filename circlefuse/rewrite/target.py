"""Rules say what is equal; a target says what is better."""

from typing import Protocol

from circlefuse.ir import Op


class Target(Protocol):
    @property
    def name(self) -> str: ...

    def supports(self, op: Op) -> bool:
        """Whether a model with this op runs correctly. An op that falls back to a slower processor does, at a cost."""

    def cost(self, op: Op) -> int:
        """The time the op takes, in any unit. Whole and never negative, so that rewriting must end."""
