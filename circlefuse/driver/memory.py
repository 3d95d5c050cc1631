"""What `optimize` promises of memory: the goal that it is given, and an arena that never grows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from circlefuse.analysis.arena import arena_of
from circlefuse.analysis.buffers import lifetimes, live_bytes, peak_memory
from circlefuse.driver.rewritten import Memory, Rewritten
from circlefuse.errors import ConversionError, LimitError
from circlefuse.ir import Model
from circlefuse.passes.memory import Goal
from circlefuse.passes.memory.options import multiply_accumulates
from circlefuse.rewrite import Settings
from circlefuse.runtimes.runnable import stage
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.targets import as_profile
from circlefuse.targets.fit import fit_of
from circlefuse.targets.gates.arena import ArenaGate

_MOST_WORK = 1.05
_NAMED_TENSORS = 4


def goal_for(source: Model, minimize: bool, limit: int | None) -> Goal:
    return Goal(int(_MOST_WORK * multiply_accumulates(source.graphs[0].nodes())) if minimize else None, limit)


def arena_size(model: Model, runtime: Runtime | None, worker: Worker) -> int:
    """By the runtime's own account, if it is given and installed and takes the model."""
    if runtime is not None and not (runtime.extra and runtime.extra.absence):
        with suppress(RunError, ConversionError, LimitError):
            return worker.call(runtime.arena_bytes, stage(model, runtime.format, "arena", worker))
    return arena_of(model).total


def without_growth(
    source: Model,
    settings: Settings,
    rewritten: Callable[[Settings], Rewritten],
    unchanged: Callable[[], Rewritten],
    size_of: Callable[[Model], int],
) -> Rewritten:
    """The first of these whose arena is no larger than the source's: all rewrites, those that add no memory, none.

    Only a result that the target runs more of may be larger.
    """
    before, target = size_of(source), as_profile(settings.target)

    def measured(outcome: Rewritten) -> tuple[Rewritten, int, int]:
        after = size_of(outcome.or_source(source)) if outcome.journal.changed else before
        return outcome._replace(memory=Memory("arena", before, after)), after, unsupported(outcome.model)

    def unsupported(model: Model) -> int:
        return len(fit_of(model, target)["unsupported"])

    def tried(settings: Settings) -> tuple[Rewritten, int, int]:
        outcome, after, lacking = measured(rewritten(settings))
        only_replans = source._offsets and all(patch.offsets for patch in outcome.journal.patches)
        return measured(unchanged()) if only_replans and after == before else (outcome, after, lacking)

    whole, size, lacking = tried(settings)
    if size <= before:
        return whole
    gate = partial(ArenaGate, target=target, most=arena_of(source).total)
    lean, lean_size, lean_lacking = tried(replace(settings, gates=(*settings.gates, gate)))
    if lean_size > before and min(lacking, lean_lacking) >= unsupported(source):
        note = f"The model was left as it is, since rewritten it needs an arena of {min(size, lean_size):,} bytes."
        return measured(unchanged())[0]._replace(notes=(note,))
    return whole if (lacking, size) <= (lean_lacking, lean_size) else lean


def with_activations(source: Model, outcome: Rewritten) -> Rewritten:
    """For a target without an arena."""
    before, after = (peak_memory(model.graphs[0])[0] for model in (source, outcome.model))
    return outcome._replace(memory=Memory("peak activations", before, after))


def require_fit(outcome: Rewritten, limit: int) -> None:
    if (memory := outcome.memory) and memory.after > limit:
        raise LimitError(
            f"nothing fits in --max-memory {limit}: the least reached is {memory.after:,} bytes of {memory.name}, "
            f"and the tensors at its peak are {_at_peak(outcome.model)}"
        )


def _at_peak(model: Model) -> str:
    graph = model.graphs[0]
    tensors = lifetimes(graph.nodes(), graph.inputs, graph.exposed)
    live = live_bytes(tensors.values())
    step = live.index(max(live))
    held = sorted((t for t, (_, first, last) in tensors.items() if first <= step <= last), key=lambda t: -t.type.nbytes)
    named = ", ".join(f"{tensor.name!r} ({tensor.type.nbytes:,})" for tensor in held[:_NAMED_TENSORS])
    return named + (f" and {more} more" if (more := len(held[_NAMED_TENSORS:])) else "")
