"""Whether a model runs on a target and keeps within budgets, as schema/check.schema.json has it."""

from collections.abc import Mapping
from typing import Any

from circlefuse.analysis.arena import arena_of
from circlefuse.analysis.buffers import peak_memory
from circlefuse.driver.inspection import storage_notes
from circlefuse.driver.sram import estimated
from circlefuse.formats import pieces_of, size_of
from circlefuse.ir import Model
from circlefuse.ops.releases import Release
from circlefuse.runtimes.compiler import Compiler
from circlefuse.runtimes.worker import Worker
from circlefuse.targets import Profile
from circlefuse.targets.fit import fit_of

CHECK_VERSION = 1


def checked(model: Model, target: Profile, release: Release | None, budgets: Mapping[str, int]) -> dict[str, Any]:
    fit, faults = fit_of(model, target), storage_notes(model, release)
    fallbacks = [{key: op[key] for key in ("kind", "name", "reason")} for op in fit["fallback"]]
    figures = {"size": (size_of(pieces_of(model)), "bytes in the file")}
    if isinstance(target.meter, Compiler) and budgets.keys() - {"size"}:
        with Worker() as worker:
            cycles, memory, placement = estimated(model, target.meter, worker)
        fallbacks = [op.to_data() for op in placement.fallbacks]
        figures["memory"] = memory, f"bytes of {target.meter.memory_name}"
        figures["cycles"] = cycles, "cycles on the NPU, without the ops on the CPU" if fallbacks else "cycles"
    elif "memory" in budgets:
        figures["memory"] = _memory(model, target)
    figures["fallbacks"] = len(fallbacks), "ops on the CPU"
    is_within_budgets = all(figures[name][0] <= most for name, most in budgets.items())
    return {
        "format": "circlefuse-check",
        "version": CHECK_VERSION,
        "target": target.name,
        "passed": is_within_budgets and not (fit["unsupported"] or faults),
        "unsupported": fit["unsupported"],
        "fallbacks": fallbacks,
        "faults": faults,
        "budgets": [
            {"budget": name, "most": most, "value": figures[name][0], "unit": figures[name][1]}
            for name, most in budgets.items()
        ],
    }


def _memory(model: Model, target: Profile) -> tuple[int, str]:
    if target.has_arena:
        return arena_of(model).total, "bytes of arena"
    return max(peak_memory(graph)[0] for graph in model.graphs), "bytes of live activations"
