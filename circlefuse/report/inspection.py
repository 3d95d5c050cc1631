"""The facts about a model on the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from circlefuse.names import shortened
from circlefuse.report.interface import render_interface
from circlefuse.report.op_groups import advice, ops_by_kind
from circlefuse.report.terminal import counted, plain, table, whole

_Data = Mapping[str, Any]


def render_inspection(facts: _Data) -> Iterator[RenderableType]:
    ops = counted(facts["compute_ops"], "op")
    subgraphs = f" in {facts['subgraphs']} subgraphs" if facts["subgraphs"] > 1 else ""
    yield plain(f"{facts['file_format']}, {facts['bytes']:,} bytes, {ops}{subgraphs}", "bold")
    if facts["frozen"]:
        yield plain(f"It can only be copied, since {facts['frozen']}.", "yellow")
    yield from (plain(note, "yellow") for note in facts["notes"])
    weights = [[row[key] for key in ("encoding", "tensors", "elements", "bytes")] for row in facts["weights"]]
    sections = (
        render_interface(facts),
        _counts(["op", "count"], sorted(facts["ops"].items(), key=lambda item: -item[1])),
        _counts(["weights", "tensors", "elements", "bytes"], weights),
        _counts(["metadata", "bytes"], [(entry["name"], entry["bytes"]) for entry in facts["metadata"]]),
        _counts(["attached file", "bytes"], [(file["name"], file["bytes"]) for file in facts["attached_files"]]),
    )
    for section in sections:
        yield from ("", section) if section.rows else ()
    yield ""
    for cost in facts["costs"]:
        yield from _cost(cost, f"Subgraph {cost['subgraph']}: " if len(facts["costs"]) > 1 else "")
    if facts["target"] is not None:
        yield from _target(facts["target"])
    for index, graph in enumerate(facts["graphs"] or ()):
        yield ""
        yield plain(f"Subgraph {index}:", "bold")
        yield from map(whole, graph.split("\n"))


def _counts(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    counts = table(*headers, numeric=len(headers) - 1)
    for label, *numbers in rows:
        counts.add_row(plain(label), *(f"{number:,}" for number in numbers))
    return counts


def _cost(cost: _Data, prefix: str) -> Iterator[RenderableType]:
    without = f", not counting {', '.join(cost['uncounted_ops'])}" if cost["uncounted_ops"] else ""
    yield plain(f"{prefix}{cost['multiply_accumulates']:,} multiply-accumulates{without}")
    where = f", at {shortened(cost['peak_at'])}" if cost["peak_at"] else ""
    yield plain(f"{prefix}{cost['peak_activation_bytes']:,} bytes of activations at the peak{where}")
    if cost["is_dynamic"]:
        yield plain(f"{prefix}Some sizes are known only at run time, and count as 1.", "dim")


def _target(target: _Data) -> Iterator[RenderableType]:
    yield ""
    if not target["unsupported"] and not target["fallback"]:
        yield plain(f"The {target['name']} target takes every op.", "green")
    for key, heading, style in (("unsupported", "cannot run", "red"), ("fallback", "does not accelerate", "yellow")):
        if target[key]:
            yield plain(f"The {target['name']} target {heading} these:", style)
            yield ops_by_kind(target[key])
            yield from map(whole, advice(target[key]))
