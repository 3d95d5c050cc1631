"""What was measured, on the page: its headline, and the tables of delegates and of tuning."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from circlefuse.names import shortened
from circlefuse.report.measurements import milliseconds, placement_rows, with_interval
from circlefuse.report.op_groups import groups_of
from circlefuse.report.page.markup import Markup, row, signed, table, tag, trend

_Data = Mapping[str, Any]

VERDICTS = {
    "passed": "Verified",
    "partly": "Partly verified",
    "failed": "Mismatch",
    "inconclusive": "Not verified",
    "skipped": "Not verified",
    "unchanged": "Unchanged",
}


def headline(report: _Data, profile: _Data | None, is_refused: bool) -> Iterator[str]:
    """The target's own figures come first."""
    if compiled := report["compiled"]:
        yield _change("Cycles", compiled["cycles"]["before"], compiled["cycles"]["after"])
    elif profile is not None:
        old, new = (model["total"] for model in profile["models"])
        is_timed = profile["unit"] == "seconds"
        yield _change("Time, ms", old, new, milliseconds) if is_timed else _change(profile["unit"].title(), old, new)
    if (tuning := report["tuning"]) and tuning["outcome"]["kept"] and (ratio := tuning["outcome"]["ratio"]):
        yield _figure("Time ratio", with_interval(ratio))
    if memory := report["memory"]:
        yield _change(f"Bytes of {memory['name']}", memory["before"], memory["after"])
    yield _change("Compute ops", report["before"]["compute_ops"], report["after"]["compute_ops"])
    yield _change("Bytes", report["before"]["bytes"], report["after"]["bytes"])
    yield _figure("Rewrites", f"{len(report['rewrites']):,}")
    status = "failed" if is_refused else report["verification"]["status"]
    if status == "passed" and any(check["status"] != "passed" for check in report["verification"]["model"]):
        status = "partly"
    yield _figure("Outputs", VERDICTS[status], style=status)


def measurements(report: _Data) -> Iterator[str]:
    yield from map(_delegation, report["verification"]["delegates"])
    if report["tuning"]:
        yield _tuning(report["tuning"])


def ops_by_kind(ops: Sequence[_Data]) -> Markup:
    """A row for each kind and reason, with a button that finds its first op."""
    has_reasons = any(op.get("reason") for op in ops)
    rows = []
    for first, *others in groups_of(ops):
        why = [first.get("reason") or ""] * has_reasons
        finder = tag("button", shortened(first["name"]), title=first["name"], data_search=first["name"])
        rows.append(row(first["kind"], *why, finder, f"{len(others) + 1:,}"))
    return table(("Op", *["Why"] * has_reasons, "The first", "Count"), rows, "ops")


def _change(label: str, old: float, new: float, spelled: Callable[[float], str] = "{:,.0f}".format) -> Markup:
    change = tag("small", signed((new - old) / old, ".1%") if old else "", class_=trend(old, new))
    return _figure(label, f"{spelled(old)} → {spelled(new)} ", change)


def _figure(label: str, *content: str, style: str = "") -> Markup:
    return tag("div", tag("dt", label), tag("dd", *content, class_=style))


def _delegation(delegation: _Data) -> Markup:
    counts = (row(*cells) for cells in placement_rows([delegation["before"], delegation["after"]]))
    parts = [table(("", "Before", "After"), counts, "numbers")]
    for side in ("before", "after"):
        if fallbacks := delegation[side]["fallbacks"]:
            parts += [tag("h3", f"CPU fallbacks {side}"), ops_by_kind(fallbacks)]
    return tag("section", tag("h2", f"On {delegation['runtime']}"), *parts)


def _tuning(tuning: _Data) -> Markup:
    attempts = [(f"{', '.join(attempt['rules'])} ({attempt['mode']})", attempt) for attempt in tuning["attempts"]]
    rows = [
        row(
            label,
            "yes" if attempt["kept"] else "no",
            attempt["reason"],
            with_interval(attempt["ratio"]) if attempt["ratio"] else "",
            "" if attempt["memory"] is None else f"{attempt['memory']:,}",
        )
        for label, attempt in (*attempts, ("the result against the input", tuning["outcome"]))
    ]
    headers = "Rules", "Kept", "Why", "Time ratio", f"Bytes of {tuning['memory_name']}"
    return tag("section", tag("h2", f"Tuned on {tuning['measured_on']} ({tuning['method']})"), table(headers, rows, ""))
