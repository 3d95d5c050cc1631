"""Whether a model can ship on a target."""

from collections.abc import Iterable, Mapping
from typing import Any

from circlefuse.analysis.arena import arena_of
from circlefuse.analysis.buffers import peak_memory
from circlefuse.api.arguments import TargetLike, release_named, require_count, target_of
from circlefuse.api.files import ModelLike, load
from circlefuse.api.inspecting import storage_notes
from circlefuse.driver.sram import estimated
from circlefuse.errors import UsageError
from circlefuse.formats import pieces_of, size_of
from circlefuse.ir import Model
from circlefuse.runtimes.compiler import Compiler
from circlefuse.runtimes.worker import Worker
from circlefuse.targets import Profile
from circlefuse.targets.fit import fit_of

CHECK_VERSION = 1


def check(
    model: ModelLike,
    *,
    target: TargetLike = "portable",
    max_size: int | None = None,
    max_memory: int | None = None,
    max_fallbacks: int | None = None,
    max_cycles: int | None = None,
    vela_options: Mapping[str, str] | None = None,
    without_ops: Iterable[str] = (),
    runtime_version: str | None = None,
) -> dict[str, Any]:
    """Whether a model runs on a target and keeps within budgets, in the format of schema/check.schema.json."""
    release = release_named(runtime_version)
    chosen = target_of(target, without_ops, vela_options, release)
    given = {"size": max_size, "memory": max_memory, "fallbacks": max_fallbacks, "cycles": max_cycles}
    budgets = {name: most for name, most in given.items() if most is not None}
    for name, most in budgets.items():
        require_count(f"max_{name}", most, {"fallbacks": "ops", "cycles": "cycles"}.get(name, "bytes"))
    if "cycles" in budgets and not isinstance(chosen.meter, Compiler):
        raise UsageError(f"--max-cycles is for an Ethos-U target, since nothing counts cycles for {chosen.name}")
    loaded = load(model)
    fit = fit_of(loaded, chosen)
    fallbacks = [{key: op[key] for key in ("kind", "name", "reason")} for op in fit["fallback"]]
    figures = {"size": (size_of(pieces_of(loaded)), "bytes in the file")}
    if isinstance(chosen.meter, Compiler) and budgets.keys() - {"size"}:
        with Worker() as worker:
            cycles, memory, placement = estimated(loaded, chosen.meter, worker)
        fallbacks = [op.to_data() for op in placement.fallbacks]
        figures["memory"] = memory, f"bytes of {chosen.meter.memory_name}"
        figures["cycles"] = cycles, "cycles on the NPU, without the ops on the CPU" if fallbacks else "cycles"
    elif "memory" in budgets:
        figures["memory"] = _memory(loaded, chosen)
    figures["fallbacks"] = len(fallbacks), "ops on the CPU"
    faults = storage_notes(loaded, release)
    is_within_budgets = all(figures[name][0] <= most for name, most in budgets.items())
    rows = [
        {"budget": name, "most": most, "value": figures[name][0], "unit": figures[name][1]}
        for name, most in budgets.items()
    ]
    return {
        "format": "circlefuse-check",
        "version": CHECK_VERSION,
        "target": chosen.name,
        "passed": is_within_budgets and not (fit["unsupported"] or faults),
        "unsupported": fit["unsupported"],
        "fallbacks": fallbacks,
        "faults": faults,
        "budgets": rows,
    }


def _memory(model: Model, target: Profile) -> tuple[int, str]:
    if target.has_arena:
        return arena_of(model).total, "bytes of arena"
    return max(peak_memory(graph)[0] for graph in model.graphs), "bytes of live activations"
