"""A report on the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from circlefuse.report.measurements import render_delegation, render_tuning
from circlefuse.report.terminal import plain, table

_Data = Mapping[str, Any]

_STYLES = {"passed": "green", "failed": "red", "inconclusive": "yellow"}
_WORDS = {"passed": "Verified", "failed": "Mismatch", "inconclusive": "Not verified"}


def render_report(report: _Data) -> Iterator[RenderableType]:
    yield before_and_after(report["before"], report["after"])
    yield ""
    if rules := Counter(rewrite["rule"] for rewrite in report["rewrites"]):
        yield plain("Applied " + ", ".join(f"{rule} ×{count}" for rule, count in rules.most_common()))
    yield from map(plain, hints(report))
    yield from (plain(note, "yellow") for note in report["notes"])
    yield from render_verification(report["verification"])
    if tuning := report["tuning"]:
        yield ""
        yield from render_tuning(tuning)


def hints(report: _Data) -> Iterator[str]:
    if more := report["more_with_requantize"]:
        yield f"--requantize would allow about {more} more {'rewrite' if more == 1 else 'rewrites'}."


def render_verification(verification: _Data) -> Iterator[RenderableType]:
    if verification["status"] == "skipped":
        yield plain("Not verified: verification is off.", "yellow")
    elif verification["status"] == "unchanged":
        yield plain("Nothing to gain: no op was rewritten.")
    for check in verification["model"]:
        where = f" on {check['runtime']}" if check["runtime"] else ""
        yield plain(
            f"{_WORDS[check['status']]}: {check['subject']}{where}: {check['detail']}", _STYLES[check["status"]]
        )
    yield from _single_rewrites(verification["rewrites"])
    for delegation in verification["delegates"]:
        yield ""
        yield from render_delegation(delegation)


def _single_rewrites(checks: Sequence[_Data]) -> Iterator[RenderableType]:
    if passed := [check for check in checks if check["status"] == "passed"]:
        steps = [check["error"] for check in passed if check["in_steps"]]
        worst = f"; the worst is {max(steps):.1f} steps from the real-valued result" if steps else ""
        yield plain(f"Verified: {len(passed)} of {len(checks)} rewrites that were run one by one{worst}", "green")
    for check in checks:
        if check["status"] != "passed":
            yield plain(f"{_WORDS[check['status']]}: {check['subject']}: {check['detail']}", _STYLES[check["status"]])


def before_and_after(before: _Data, after: _Data, headers: Sequence[str] = ("before", "after")) -> Table:
    rows = table("", *headers, "change", numeric=3)

    def add(label: str, old: int, new: int, style: str = "") -> None:
        rows.add_row(plain(label), f"{old:,}", f"{new:,}", f"{new - old:+,}" if new != old else "", style=style)

    for kind in sorted(before["ops"] | after["ops"]):
        old, new = before["ops"].get(kind, 0), after["ops"].get(kind, 0)
        add(kind, old, new, "dim" if old == new else "")
    add("compute ops", before["compute_ops"], after["compute_ops"], "bold")
    add("bytes", before["bytes"], after["bytes"], "bold")
    return rows
