"""A profile on the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from rich.console import RenderableType
from rich.table import Table

from circlefuse.report.terminal import plain, table

_Data = Mapping[str, Any]

_MOST_SOURCES = 4


def render_profile(profile: _Data, by: Literal["op", "layer"], top: int) -> Iterator[RenderableType]:
    """The `top` rows that matter most, or all if that is 0, and one for the others together."""
    models, unit = profile["models"], profile["unit"]
    prefixes = ["Source:", "Result:"] if models[1:] else [""]
    yield plain(f"On {profile['measured_on']} ({'; '.join(dict.fromkeys(model['method'] for model in models))}):")
    if profile["savings"] is not None and by == "layer":
        yield _savings(profile["savings"], models, unit, top)
    else:
        for model, prefix in zip(models, prefixes, strict=True):
            yield from ("", plain(prefix, "bold")) if prefix else ()
            yield (_ops if by == "op" else _layers)(model, unit, top)
    for model, prefix in zip(models, prefixes, strict=True):
        for note in model["notes"]:
            if any(note not in other["notes"] for other in models):
                yield plain(f"{prefix} {note}", "yellow")
            elif model is models[0]:
                yield plain(note, "yellow")


def _ops(model: _Data, unit: str, top: int) -> Table:
    ops = sorted(model["ops"], key=lambda op: -op["time"])
    has_origins = any(_sources(op["sources"]) != str(op["index"]) for op in ops)
    rows = table("op", "type", "layer", *["source ops"] * has_origins, "delegated", _heading(unit), "share", numeric=2)
    for op in ops[: top or None]:
        sources = [_sources(op["sources"])] * has_origins
        cells = op["index"], op["type"], op["layer"], *sources, "yes" if op["delegated"] else "no"
        rows.add_row(*map(plain, cells), *_time_and_share(op["time"], model, unit))
    return _with_totals(rows, ops[top or len(ops) :], model, unit, column=1)


def _layers(model: _Data, unit: str, top: int) -> Table:
    layers, ops = model["layers"], {op["index"]: op for op in model["ops"]}
    rows = table("layer", "ops", "delegated", _heading(unit), "share", numeric=4)
    for layer in layers[: top or None]:
        counts = len(layer["ops"]), sum(ops[index]["delegated"] for index in layer["ops"])
        rows.add_row(plain(layer["layer"]), *map(str, counts), *_time_and_share(layer["time"], model, unit))
    return _with_totals(rows, layers[top or len(layers) :], model, unit, column=0)


def _with_totals(rows: Table, rest: Sequence[_Data], model: _Data, unit: str, column: int) -> Table:
    def add(label: str, time: float, style: str) -> None:
        cells = [label if index == column else "" for index in range(len(rows.columns) - 2)]
        rows.add_row(*cells, *_time_and_share(time, model, unit), style=style)

    if rest:
        add(f"{len(rest):,} more", sum(entry["time"] for entry in rest), "dim")
    if model["unattributed"]:
        add("unattributed", model["unattributed"], "dim")
    add("total", model["total"], "bold")
    return rows


def _savings(savings: Sequence[_Data], models: Sequence[_Data], unit: str, top: int) -> Table:
    rows = table("layer", *(f"{side}, {_heading(unit)}" for side in ("source", "result", "saved")), numeric=3)

    def add(label: str, before: float, after: float, style: str = "") -> None:
        rows.add_row(plain(label), *(_time(time, unit) for time in (before, after, before - after)), style=style)

    changes = sorted(savings, key=lambda row: -abs(row["saved"]))  # a layer that got slower matters as much
    for row in sorted(changes[: top or None], key=lambda row: -row["saved"]):
        add(row["layer"], row["before"], row["after"])
    if rest := changes[top or len(changes) :]:
        add(f"{len(rest):,} more", sum(row["before"] for row in rest), sum(row["after"] for row in rest), "dim")
    source, result = models
    if source["unattributed"] or result["unattributed"]:
        add("unattributed", source["unattributed"], result["unattributed"], "dim")
    add("total", source["total"], result["total"], "bold")
    return rows


def _sources(sources: Sequence[_Data]) -> str:
    """By the numbers that `trace --source` takes."""
    places = [f"{op['subgraph']}:{op['index']}".removeprefix("0:") for op in sources]
    return ", ".join(places[:_MOST_SOURCES] + ["…"] * (len(places) > _MOST_SOURCES))


def _heading(unit: str) -> str:
    return "µs" if unit == "seconds" else unit


def _time(time: float, unit: str) -> str:
    return f"{time * 1e6:z,.1f}" if unit == "seconds" else f"{time:z,.0f}"


def _time_and_share(time: float, model: _Data, unit: str) -> tuple[str, str]:
    return _time(time, unit), f"{time / (model['total'] or 1):.1%}"
