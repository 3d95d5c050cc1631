"""What `optimize` gives back."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from circlefuse.api.files import save
from circlefuse.api.tuning import Tuning
from circlefuse.formats import Pieces, size_of, write_model
from circlefuse.formats.files import StrPath, format_of, write_file
from circlefuse.ir import Model
from circlefuse.ir.trace import Trace
from circlefuse.report.explorer import node_data
from circlefuse.report.page import render_page
from circlefuse.report.summary import summarize
from circlefuse.rewrite import Journal
from circlefuse.verify.outcome import Verification


@dataclass(frozen=True)
class Result:
    source: Model
    model: Model
    """The optimized model; the source itself if there was nothing to gain."""
    verification: Verification | None
    """None if it was turned off."""
    notes: tuple[str, ...]
    target: str
    journal: Journal
    more_with_requantize: int = 0
    tuning: Tuning | None = None

    def report(self) -> dict[str, Any]:
        """The run as data, in the format of schema/report.schema.json."""
        report = summarize(
            self.source, self.model, self.journal, (size_of(_pieces_of(self.source)), size_of(self._pieces))
        )
        checked = self.verification
        verification: dict[str, Any] = {"status": "skipped", "model": [], "rewrites": [], "delegates": []}
        if checked is not None:
            verification = {
                "status": checked.status if self.journal.changed else "unchanged",
                "model": [asdict(check) for check in checked.model],
                "rewrites": [asdict(check) for check in checked.rewrites],
                "delegates": [delegation.to_data() for delegation in checked.delegates],
            }
        extras = {"target": self.target, "more_with_requantize": self.more_with_requantize, "notes": list(self.notes)}
        return report | extras | {"verification": verification, "tuning": self.tuning and self.tuning.to_data()}

    def trace(self) -> dict[str, Any]:
        """Where each op came from, in the format of schema/trace.schema.json."""
        return Trace.of(self.model.graphs, self.model.eliminated).to_data()

    def html(self) -> str:
        """The report and both graphs, as one page that needs no network."""
        path = self.source.source and self.source.source.path
        return render_page(self.source, self.model, self.journal, self.report(), Path(path or "").name)

    def node_data(self) -> dict[str, Any]:
        """Where each op came from, for Google's Model Explorer to lay over the optimized model."""
        return node_data(self.model)

    def save(self, path: StrPath) -> None:
        """As `circlefuse.save(result.model, path)`, but the model is serialized once for this and the report."""
        if format_of(path) in (None, self.model.format):
            write_file(path, self._pieces)
        else:
            save(self.model, path)

    @cached_property
    def _pieces(self) -> Pieces:
        return _pieces_of(self.model)


def _pieces_of(model: Model) -> Pieces:
    return write_model(model) if model.source is None else [model.source.blob]
