"""One summary of many runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType

from circlefuse.report.half_precision import verdict
from circlefuse.report.terminal import counted, plain, table, whole
from circlefuse.report.text import cannot_run

_VERIFIED = {"passed": "verified", "inconclusive": "not verified", "skipped": "not verified", "unchanged": "unchanged"}


def render_batch(summary: Mapping[str, Any]) -> Iterator[RenderableType]:
    entries = [model for entry in summary["models"] for model in _models_of(entry)]
    rows = table("model", "result", "ops before", "ops after", "bytes before", "bytes after", numeric=4)
    reports = [entry["report"] for entry in entries if entry["report"]]
    for entry in entries:
        if report := entry["report"]:
            figures = (f"{report[side][key]:,}" for key in ("compute_ops", "bytes") for side in ("before", "after"))
            rows.add_row(whole(entry["source"]), _VERIFIED[report["verification"]["status"]], *figures)
        else:
            rows.add_row(whole(entry["source"]), plain("failed", "red"))
    yield rows
    yield ""
    for entry in entries:
        for note in (entry["report"] or {}).get("notes", ()):
            yield whole(f"{entry['source']}: ", "yellow") + plain(note, "yellow")
        if (report := entry["report"]) and (kinds := sorted({op["kind"] for op in report["unsupported"]})):
            yield whole(f"{entry['source']}: ", "red") + plain(f"{cannot_run(report)}: {', '.join(kinds)}.", "red")
        if report and (beyond := report["half_precision"]) and beyond["tensors"]:
            yield whole(f"{entry['source']}: ", "yellow") + plain(verdict(beyond), "yellow")
    yield from (whole(note, "yellow") for note in summary["notes"])
    removed = sum(report["before"]["compute_ops"] - report["after"]["compute_ops"] for report in reports)
    yield plain(f"{len(reports)} of {len(entries)} models written; {counted(removed, 'compute op')} removed.")


def _models_of(entry: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The entry itself, or one for each model of a bundle."""
    members = (entry["report"] or {}).get("members", ())
    inner = [{"source": f"{entry['source']}/{m['name']}", "report": m["report"]} for m in members if "report" in m]
    return [*inner] or [entry]
