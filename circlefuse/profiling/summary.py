"""Timings by op and by source layer, as schema/profile.schema.json has them."""

from collections.abc import Mapping
from typing import Any

from circlefuse.ir import Decode, Model
from circlefuse.ir.trace import Trace, op_data
from circlefuse.profiling.layers import layer_of
from circlefuse.profiling.timings import Timings

_Data = Mapping[str, Any]


def summarize(model: Model, timings: Timings, trace: Trace) -> dict[str, Any]:
    total = timings.total
    ops = []
    layers: dict[str, dict[str, Any]] = {}
    for op, (place, sources, _) in zip(model.graphs[0].nodes(), trace.ops, strict=False):  # the main graph is first
        time, layer = timings.times.get(op, 0), layer_of(place, sources)
        if time or not isinstance(op, Decode):
            facts = {"time": time, "share": time / (total or 1), "delegated": op in timings.delegated, "layer": layer}
            ops.append(op_data(place) | facts | {"sources": list(map(op_data, sources))})
            entry = layers.setdefault(layer, {"layer": layer, "time": 0, "share": 0, "ops": []})
            entry["time"] += time
            entry["share"] = min(entry["time"] / (total or 1), 1)
            entry["ops"].append(place.position)
    return {
        "method": timings.method,
        "total": total,
        "unattributed": timings.unattributed,
        "ops": ops,
        "layers": sorted(layers.values(), key=lambda entry: -entry["time"]),
        "notes": [*timings.notes, *_left_out(model)],
    }


def _left_out(model: Model) -> list[str]:
    others = [repr(signature.key) for signature in model.signatures if signature.subgraph]
    return [f"Only the main graph is profiled, and not the signature {' or '.join(others)}."] if others else []


def savings(source: _Data, result: _Data) -> list[dict[str, Any]]:
    before, after = ({entry["layer"]: entry["time"] for entry in side["layers"]} for side in (source, result))
    times = ((layer, before.get(layer, 0), after.get(layer, 0)) for layer in before | after)
    rows = [{"layer": layer, "before": old, "after": new, "saved": old - new} for layer, old, new in times]
    return sorted(rows, key=lambda row: -row["saved"])
