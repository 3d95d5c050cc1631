"""A bundle on the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType

from circlefuse.report.inspection import render_inspection
from circlefuse.report.terminal import plain, table
from circlefuse.report.text import render_report


def render_bundle(listing: Mapping[str, Any]) -> Iterator[RenderableType]:
    """Each model's report or inspection, and then all the members."""
    is_optimized = any("report" in member for member in listing["members"])
    rows = table("member", "bytes before" if is_optimized else "bytes", numeric=1)
    for member in listing["members"]:
        rows.add_row(plain(member["name"]), f"{member['bytes']:,}")
        for key, render in (("report", render_report), ("inspection", render_inspection)):
            if key in member:
                yield from (plain(member["name"], "bold underline"), *render(member[key]), "")
    yield rows
