"""What `check` found, with a line for each finding."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType

from circlefuse.report.op_groups import groups_of, ops_by_kind
from circlefuse.report.terminal import plain


def render_check(check: Mapping[str, Any]) -> Iterator[RenderableType]:
    for group in groups_of(check["unsupported"]):
        first, more = group[0], f" and {len(group) - 1:,} more" if group[1:] else ""
        yield plain(
            f"Fails: {check['target']} cannot run the {first['kind']} {first['name']!r}{more}: {first['reason']}", "red"
        )
    if not check["unsupported"]:
        yield plain(f"Holds: {check['target']} runs every op", "green")
    yield from (plain(f"Fails: {fault}", "red") for fault in check["faults"])
    for row in check["budgets"]:
        word, style = ("Holds", "green") if row["value"] <= row["most"] else ("Fails", "red")
        yield plain(f"{word}: {row['value']:,} {row['unit']}; --max-{row['budget']} is {row['most']:,}", style)
        if row["budget"] == "fallbacks" and word == "Fails":
            yield ops_by_kind(check["fallbacks"])
