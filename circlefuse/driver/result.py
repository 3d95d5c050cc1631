"""What `optimize` gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from circlefuse.collector import collector_paused
from circlefuse.driver.rewritten import Memory
from circlefuse.driver.tuning import Tuning
from circlefuse.errors import UsageError
from circlefuse.formats import Pieces, pieces_of, size_of
from circlefuse.formats.files import StrPath, format_of, write_file
from circlefuse.formats.metadata import min_runtime_version
from circlefuse.formats.subgraphs import called_by
from circlefuse.ir import Format, Model
from circlefuse.ir.trace import Trace
from circlefuse.report.explorer import node_data
from circlefuse.report.page import Run, render_page
from circlefuse.report.summary import summarize
from circlefuse.rewrite import Journal
from circlefuse.verify.outcome import Verification, described


@dataclass(frozen=True)
class Result:
    """An optimized model, with what was done to it and how that was verified."""

    source: Model = field(repr=False)
    model: Model = field(repr=False)
    """The optimized model; the source itself if there was nothing to gain."""
    format: Format
    """The one that the report gives the size in, and that `save` writes unless the extension asks for the other."""
    verification: Verification | None
    """None if it was turned off."""
    notes: tuple[str, ...]
    target: str
    journal: Journal = field(repr=False)
    more_with_requantize: int = field(default=0, repr=False)
    tuning: Tuning | None = field(default=None, repr=False)
    unsupported: tuple[dict[str, Any], ...] = field(default=(), repr=False)
    """The ops of `model` that the target cannot run, as `inspect` lists them."""
    half_precision: dict[str, Any] | None = field(default=None, repr=False)
    """The tensors of `model` that float16 cannot hold, if the target computes in it."""
    memory: Memory | None = field(default=None, repr=False)
    """The bytes before and after, if the target or an option says which memory counts."""
    _compiled: dict[str, Any] | None = field(default=None, repr=False)
    """The compiler's command that `memory` holds for, and its cycles before and after."""

    @collector_paused()
    def report(self) -> dict[str, Any]:
        """The run as data, in the format of schema/report.schema.json."""
        sizes = size_of(pieces_of(self.source)), size_of(self._pieces)
        verification = described(self.verification)
        if self.verification is not None and not self.journal.changed:
            verification["status"] = "unchanged"
        return summarize(self.source, self.model, self.journal, sizes) | {
            "target": self.target,
            "min_runtime_version": {
                "before": min_runtime_version(self.source),
                "after": min_runtime_version(self.model),
            },
            "unsupported": list(self.unsupported),
            "memory": self.memory and self.memory._asdict(),
            "compiled": self._compiled,
            "half_precision": self.half_precision,
            "more_with_requantize": self.more_with_requantize,
            "notes": list(self.notes),
            "verification": verification,
            "tuning": self.tuning and self.tuning.to_data(),
        }

    def trace(self) -> dict[str, Any]:
        """Where each op came from, in the format of schema/trace.schema.json."""
        return Trace.of(self.model.graphs, self.model._eliminated).to_data()

    def html(self, profile: Mapping[str, Any] | None = None) -> str:
        """The report and both graphs, as one page that needs no network. A `profile` of both colours their ops."""
        if profile is not None and len(profile["models"]) != 2:
            raise UsageError("the page takes a profile of two models: profile(result.source, result.model)")
        return self._page(profile=profile)

    def node_data(self) -> dict[str, Any]:
        """Where each op came from, for Google's Model Explorer to lay over the optimized model."""
        return node_data(self.model)

    def save(self, path: StrPath) -> None:
        """Replace the file at `path` atomically. Its extension picks the format."""
        format = format_of(path) or self.format
        write_file(path, self._pieces if format == self.format else pieces_of(self.model, format))

    def _page(self, **shown: Any) -> str:
        path = self.source._source and self.source._source.path
        run = Run(self.source, self.model, self.journal, self.report(), **shown)
        return render_page(run, Path(path or "").name, called_by)

    @cached_property
    def _pieces(self) -> Pieces:
        """Serialized once, for both the report and the file."""
        return pieces_of(self.model, self.format)
