"""What comes of rewriting a model, before it is made ready for a file."""

from typing import Any, NamedTuple

from circlefuse.driver.tuning import Tuning
from circlefuse.formats import finished
from circlefuse.ir import Model
from circlefuse.rewrite import Journal
from circlefuse.verify.outcome import Verification


class Memory(NamedTuple):
    """The bytes of the memory that counts on a target, such as its arena."""

    name: str
    before: int
    after: int


class Rewritten(NamedTuple):
    model: Model
    """As the rewrites left it, and not yet `finished`."""
    journal: Journal
    verification: Verification | None = None
    tuning: Tuning | None = None
    memory: Memory | None = None
    notes: tuple[str, ...] = ()
    compiled: dict[str, Any] | None = None

    def or_source(self, source: Model) -> Model:
        """The model as it would be written, which is the source itself if nothing changed."""
        return finished(self.model)[0] if self.journal.changed else source
