"""The form that every built-in target has: a list of limits, and a price."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from circlefuse.ir import Op

Limit: TypeAlias = Callable[[Op], str | None]
"""Says why a runtime does not take an op, or gives None."""


@dataclass(frozen=True)
class Profile:
    """A `Target` that can say why it does not support an op."""

    name: str
    limits: tuple[Limit, ...]
    price: Callable[[Op], float]

    def why_unsupported(self, op: Op) -> str | None:
        return next(filter(None, (limit(op) for limit in self.limits)), None)

    def supports(self, op: Op) -> bool:
        return self.why_unsupported(op) is None

    def cost(self, op: Op) -> int:
        return round(self.price(op))

    def derive(
        self, name: str, *, limits: Iterable[Limit] = (), cost: Callable[[Op, int], float] = lambda _, cost: cost
    ) -> "Profile":
        """A target like this one, with further limits. `cost` is given each op and what it costs here."""
        return Profile(name, (*self.limits, *limits), lambda op: cost(op, self.cost(op)))
