"""Runs a pipeline over every subgraph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np

from circlefuse.collector import collector_paused
from circlefuse.errors import CirclefuseError, RuleError
from circlefuse.ir import Graph, Model
from circlefuse.ops.composite import OWN_PREFIX
from circlefuse.rewrite.buffers import equal_buffers, is_worthwhile
from circlefuse.rewrite.gates import GateMaker, gate_of
from circlefuse.rewrite.gates.quantization import require_sound_quantization
from circlefuse.rewrite.gates.rounding import RoundingGate
from circlefuse.rewrite.gates.size import SizeGate
from circlefuse.rewrite.journal import Journal
from circlefuse.rewrite.passes import Pass
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.pipeline import Pipeline
from circlefuse.rewrite.rewriter import Rewriter
from circlefuse.rewrite.target import GatedTarget


@dataclass(frozen=True)
class Settings:
    pipeline: Pipeline
    target: GatedTarget
    requantize: bool = False
    max_rewrites: int | None = None
    gates: Sequence[GateMaker] = ()
    """Run after the engine's own, on patches that would otherwise be applied."""
    on_rewrite: Callable[[Patch], None] | None = None

    @property
    def all_gates(self) -> Sequence[GateMaker]:
        return (
            gate_of(require_sound_quantization),
            *self.target.gates,
            SizeGate,
            partial(RoundingGate, requantize=self.requantize),
            *self.gates,
        )


class LatePass(Pass):
    """It repeats, but has its turn only when the others have nothing left to do."""

    repeats = True


class _Enough(BaseException):
    """Ends a run at `max_rewrites`, from inside whatever pass."""


@collector_paused()
def rewrite(source: Model, settings: Settings) -> tuple[Model, Journal]:
    """The source is left as it is."""
    model, journal, limit = source._copy(), Journal(formulas=settings.pipeline.formulas), settings.max_rewrites

    def on_kept(patches: Sequence[Patch]) -> None:
        for patch in patches:
            if settings.on_rewrite is not None:
                settings.on_rewrite(patch)
        if limit is not None and len(journal.patches) >= limit:
            raise _Enough

    # Weights may be anything; rules check what they make of them.
    with np.errstate(all="ignore"), suppress(_Enough):
        on_kept([])
        gates = [make(model) for make in settings.all_gates]
        rewriter = Rewriter(source, model, settings.target, gates, journal, on_kept)
        # Back ends rely on our own composites being as specified.
        graphs = [graph for graph in model.graphs if not (graph._decomposes or "").startswith(OWN_PREFIX)]
        for graph in graphs:
            journal.dropped_tensors += len(graph._spare)
            graph._spare = ()
            rewriter.remove_dead_code(graph)
            _run_to_fixpoint([step for step in settings.pipeline.passes if step.repeats], graph, rewriter, journal)
        for step in settings.pipeline.passes:
            for graph in () if step.repeats else graphs:
                _run(step, graph, rewriter)
        model._equal_buffers = equal_buffers(model)
        journal.shares_buffers = is_worthwhile(model._equal_buffers, source)
    if limit is not None and len(journal.patches) > limit:  # the last trial went past it
        del journal.patches[limit:]
        model = replay(source, journal.patches)
    model._offsets = journal.patches[-1].offsets if journal.patches else {}
    journal.forget_replaced_ops(model)
    model._eliminated = {**source._eliminated, **journal.eliminated(model)}
    return model, journal


def replay(source: Model, patches: Sequence[Patch]) -> Model:
    """The model as it stood after these first patches of a journal."""
    model = source._copy()
    for patch in patches:
        patch.apply(model.graphs[patch.subgraph])
        model._offsets = patch.offsets
    return model


def _run_to_fixpoint(passes: Sequence[Pass], graph: Graph, rewriter: Rewriter, journal: Journal) -> None:
    def changes(step: Pass) -> bool:
        count = len(journal.patches)
        _run(step, graph, rewriter)
        return len(journal.patches) > count

    late = [step for step in passes if isinstance(step, LatePass)]
    eager = [step for step in passes if step not in late]
    while True:
        quiet, turns = 0, cycle(eager)
        while quiet < len(eager):
            quiet = 0 if changes(next(turns)) else quiet + 1
        if not any(map(changes, late)):
            return


def _run(step: Pass, graph: Graph, rewriter: Rewriter) -> None:
    try:
        step.run(graph, rewriter)
    except (CirclefuseError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise RuleError(f"the pass {step.name} failed: {error!r}") from error
