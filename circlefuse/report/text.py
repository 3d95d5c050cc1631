"""A report on the terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from circlefuse.report.half_precision import render_half_precision
from circlefuse.report.measurements import render_tuning
from circlefuse.report.op_groups import advice, ops_by_kind
from circlefuse.report.terminal import counted, plain, table, whole
from circlefuse.report.verification import render_verification

_Data = Mapping[str, Any]
_Change = tuple[str, int, int]


def render_report(report: _Data) -> Iterator[RenderableType]:
    yield before_and_after(report["before"], report["after"], further=_on_target(report))
    yield ""
    if rules := Counter(rewrite["rule"] for rewrite in report["rewrites"]):
        yield plain("Applied " + ", ".join(f"{rule} ×{count}" for rule, count in rules.most_common()))
    yield from map(plain, hints(report))
    yield from (plain(note, "yellow") for note in report["notes"])
    if report["verification"]["status"] == "unchanged":
        yield plain("No op was rewritten." if report["unsupported"] else "Nothing to gain: no op was rewritten.")
    yield from render_verification(report["verification"])
    if report["unsupported"]:
        yield ""
        yield plain(f"{cannot_run(report)}:", "red")
        yield ops_by_kind(report["unsupported"])
        yield from map(whole, advice(report["unsupported"]))
    if report["half_precision"]:
        yield from render_half_precision(report["half_precision"])
    if tuning := report["tuning"]:
        yield ""
        yield from render_tuning(tuning)


def _on_target(report: _Data) -> Iterator[_Change]:
    if memory := report["memory"]:
        yield memory["name"], memory["before"], memory["after"]
    if compiled := report["compiled"]:
        yield "NPU cycles", compiled["cycles"]["before"], compiled["cycles"]["after"]


def cannot_run(report: _Data) -> str:
    return f"The {report['target']} target cannot run {len(report['unsupported']):,} of the result's ops"


def hints(report: _Data) -> Iterator[str]:
    if compiled := report["compiled"]:
        yield f"The SRAM and cycles are those of: {compiled['command']}"
    if kinds := report["new_ops"]:
        yield f"New kinds of op: {', '.join(kinds)}. --no-new-ops keeps to those of the source."
    before, after = (report["min_runtime_version"][side] for side in ("before", "after"))
    if _numbers(after) > _numbers(before):
        yield f"min_runtime_version rises from {before} to {after}."
    if more := report["more_with_requantize"]:
        yield f"--requantize would allow about {counted(more, 'more rewrite')}."


def _numbers(release: str) -> list[int]:
    return list(map(int, release.split(".")))


def before_and_after(
    before: _Data, after: _Data, headers: Sequence[str] = ("before", "after"), further: Iterable[_Change] = ()
) -> Table:
    rows = table("", *headers, "change", numeric=3)

    def add(label: str, old: int, new: int, style: str = "") -> None:
        rows.add_row(plain(label), f"{old:,}", f"{new:,}", f"{new - old:+,}" if new != old else "", style=style)

    for kind in sorted(before["ops"] | after["ops"]):
        old, new = before["ops"].get(kind, 0), after["ops"].get(kind, 0)
        add(kind, old, new, "dim" if old == new else "")
    add("compute ops", before["compute_ops"], after["compute_ops"], "bold")
    add("bytes", before["bytes"], after["bytes"], "bold")
    for change in further:
        add(*change, "bold")
    return rows
