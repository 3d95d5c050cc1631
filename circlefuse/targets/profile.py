"""The form that every built-in target has: limits, a price, gates, and the runtime that it stands for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from circlefuse.ir import Op
from circlefuse.rewrite import Tag
from circlefuse.rewrite.gates import GateMaker
from circlefuse.runtimes.compiler import Compiler
from circlefuse.runtimes.runtime import Runtime
from circlefuse.targets.gates import COMMON_GATES

Limit: TypeAlias = Callable[[Op], str | None]
"""Says why a back end does not take an op, or gives None."""


def objection(limits: Iterable[Limit], op: Op) -> str | None:
    """The reason of the first limit that the op is beyond."""
    for limit in limits:
        if reason := limit(op):
            return reason
    return None


@dataclass(frozen=True)
class Profile:
    """A `Target` that gives its reasons.

    An op beyond the limits goes to the host if there is one. That is a matter of cost and not of
    support, so that a rewrite which avoids a fallback must still be worth its price.
    """

    name: str
    limits: tuple[Limit, ...]
    price: Callable[[Op], float]
    host: "Profile | None" = None
    """Runs what an accelerator leaves. Its costs are in the accelerator's unit."""
    avoids: Tag = Tag.NONE
    """Rules with any of these tags run for this target only when they are asked for by name."""
    runtime: Runtime | None = None
    """Results are checked on it, after the CPU."""
    meter: Runtime | Compiler | None = None
    """What `bench` and tuning measure on, if that is not `runtime`."""
    gates: tuple[GateMaker, ...] = COMMON_GATES
    wants: Tag = Tag.NONE
    """Rules with any of these tags run for this target though they are opt-in."""
    gpu_faults: tuple[Limit, ...] = ()
    """Ops beyond these must not come into ML Drift's partition, where the source keeps them out of it."""
    other_machines: "tuple[Profile, ...]" = ()
    """The same runtime as measured elsewhere. A rewrite that trades kinds of work must not be slower on these."""

    @property
    def has_arena(self) -> bool:
        return self.runtime is not None and self.runtime.has_arena

    def supports(self, op: Op) -> bool:
        return self.why_unsupported(op) is None

    def cost(self, op: Op) -> int:
        return self.host.cost(op) if self.host and self._objection(op) else round(self.price(op))

    def why_unsupported(self, op: Op) -> str | None:
        """Why a model with this op does not run here at all."""
        reason = self._objection(op)
        return self.host.why_unsupported(op) if self.host and reason else reason

    def why_fallback(self, op: Op) -> str | None:
        """Why this op runs on the host, which splits the graph."""
        return self._objection(op) if self.host and self.host.supports(op) else None

    def derive(
        self, name: str, *, limits: Iterable[Limit] = (), cost: Callable[[Op, float], float] = lambda _, cost: cost
    ) -> "Profile":
        """A target like this one, with further limits. `cost` is given each op and its price here."""
        derived = replace(self, name=name, limits=(*self.limits, *limits), price=lambda op: cost(op, self.price(op)))
        return replace(derived, other_machines=())  # they know nothing of its limits and costs

    def refusing(self, limit: Limit) -> "Profile":
        """This target without some ops. Unlike a limit of `derive`, this one leaves them no CPU to fall back to."""
        return replace(self, limits=(*self.limits, limit), host=self.host and self.host.refusing(limit))

    def _objection(self, op: Op) -> str | None:
        return objection(self.limits, op)
