"""What delegates took, what `bench` measured and what tuning kept, on the terminal."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rich.console import RenderableType

from circlefuse.report.op_groups import ops_by_kind
from circlefuse.report.terminal import plain, table

_Data = Mapping[str, Any]


def render_delegation(delegation: _Data) -> Iterator[RenderableType]:
    placements = {side: delegation[side] for side in ("before", "after")}
    rows = table("", *placements, numeric=2)
    for cells in placement_rows(placements.values()):
        rows.add_row(*cells)
    yield plain(f"On {delegation['runtime']}:", "bold")
    yield rows
    yield from _fallbacks(placements)


def render_bench(bench: _Data) -> Iterator[RenderableType]:
    models = bench["models"]
    labels = "AB"[: len(models)]
    rows = table("", *labels, numeric=len(models))
    if models[0]["seconds"]:
        times = [model["seconds"] for model in models]
        rows.add_row("median, ms", *(milliseconds(time["median"]) for time in times), style="bold")
        spreads = (f"{milliseconds(t['lower_quartile'])}–{milliseconds(t['upper_quartile'])}" for t in times)
        rows.add_row("quartiles, ms", *spreads)
    else:
        rows.add_row("cycles", *(f"{model['cycles']:,}" for model in models), style="bold")
    rows.add_row(f"{bench['memory_name']}, bytes", *(f"{model['memory']:,}" for model in models))
    placements = {f"in {label}": m["placement"] for label, m in zip(labels, models, strict=True) if m["placement"]}
    for cells in placement_rows(placements.values()) if placements else ():
        rows.add_row(*cells)
    yield plain(f"On {bench['measured_on']} ({bench['method']}):")
    yield rows
    yield from _fallbacks(placements)
    if ratio := bench["ratio"]:
        is_timed = bool(models[0]["seconds"])
        if not is_timed and any(placement["fallbacks"] for placement in placements.values()):
            verdict = "for the ops on the NPU alone"
        elif ratio["low"] <= 1 <= ratio["high"]:
            verdict = "which is within the noise" if is_timed else "which is the same"
        else:
            verdict = "which is faster" if ratio["value"] < 1 else "which is slower"
        yield plain(f"B ÷ A = {with_interval(ratio)}, {verdict}", "bold")


def render_tuning(tuning: _Data) -> Iterator[RenderableType]:
    yield plain(f"Tuned on {tuning['measured_on']} ({tuning['method']}):")
    if tuning["attempts"]:
        rows = table("rules", "applied", "kept", "why", "rewrites", "time ratio", tuning["memory_name"], numeric=3)
        for attempt in tuning["attempts"]:
            rows.add_row(
                plain(", ".join(attempt["rules"])),
                attempt["mode"],
                "yes" if attempt["kept"] else "no",
                plain(attempt["reason"]),
                str(attempt["rewrites"]),
                with_interval(attempt["ratio"]) if attempt["ratio"] else "",
                "" if attempt["memory"] is None else f"{attempt['memory']:,}",
                style="" if attempt["kept"] else "dim",
            )
        yield rows
    else:
        yield plain("No rule whose gain is in doubt applies to this model.")
    outcome = tuning["outcome"]
    measured = f"result ÷ input = {with_interval(outcome['ratio'])}, " if outcome["ratio"] else ""
    if not outcome["kept"]:
        yield plain(f"The input was kept as it is: {measured}{outcome['reason']}", "bold yellow")
    elif outcome["rewrites"]:
        yield plain(f"In all: {measured}{outcome['reason']}", "bold")


def placement_rows(placements: Collection[_Data]) -> Iterator[tuple[str, ...]]:
    yield "delegated ops", *(f"{placement['delegated']:,}" for placement in placements)
    yield "partitions", *(f"{placement['partitions']:,}" for placement in placements)
    yield "CPU fallbacks", *(f"{len(placement['fallbacks']):,}" for placement in placements)


def _fallbacks(placements: Mapping[str, _Data]) -> Iterator[RenderableType]:
    for where, placement in placements.items():
        if fallbacks := placement["fallbacks"]:
            yield ""
            yield plain(f"CPU fallbacks {where}:")
            yield ops_by_kind(fallbacks)


def with_interval(ratio: _Data) -> str:
    interval = "" if ratio["low"] == ratio["high"] else f" ({ratio['low']:.2f}–{ratio['high']:.2f})"
    return f"{ratio['value']:.3f}{interval}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 1 else f"{seconds * 1e3:.4g}"
