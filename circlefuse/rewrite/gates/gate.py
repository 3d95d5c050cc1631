"""The form of every check that stands between a patch and the graph."""

from collections.abc import Callable
from typing import ClassVar, TypeAlias

from circlefuse.ir import Model
from circlefuse.rewrite.patch import Patch


class Gate:
    """Made anew for each run, from the model that the run is about to change in place."""

    judges_forms: ClassVar[bool] = False
    """It looks at what the new ops are and not at their numbers, so it need not check a patch that only reweights."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def check(self, patch: Patch) -> None:
        """Decline the patch, or return. The graph is as it stands before the patch."""
        raise NotImplementedError

    def commit(self, patch: Patch) -> None:
        """Learn of a patch that has just been applied."""

    def revert(self, patch: Patch) -> None:
        """Learn that the last patch was only a trial. A gate that merely grew more careful by it need do nothing."""


GateMaker: TypeAlias = Callable[[Model], Gate]


def gate_of(check: Callable[[Patch], None]) -> GateMaker:
    """A gate that needs nothing but the patch."""

    class Stateless(Gate):
        def check(self, patch: Patch) -> None:
            check(patch)

    return Stateless
