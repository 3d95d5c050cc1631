"""Memory on an Ethos-U, where Vela has the last word: it may cascade layers by itself, and tiles may then only cost."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from circlefuse.driver.rewritten import Memory, Rewritten
from circlefuse.errors import LimitError, UsageError
from circlefuse.ir import Model
from circlefuse.passes.memory import with_peak_below
from circlefuse.rewrite import Settings, Tag, rewrite
from circlefuse.runtimes.compiler import Compiler, Estimate
from circlefuse.runtimes.vela import Vela
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.targets import as_profile

_SHARES_OF_THE_PEAK = (0.7, 0.5, 0.35, 0.25)


class _Candidate(NamedTuple):
    settings: Settings
    estimate: Estimate


def within_sram(
    source: Model, settings: Settings, vela: Vela, limit: int | None, worker: Worker, progress: Callable[[str], None]
) -> Settings:
    """The rules and Vela's options for the fastest model within `limit`; without one, or if none is, the smallest."""
    found: list[_Candidate] = []
    seen = set()
    for variant in _variants(settings):
        model = Rewritten(*rewrite(source, replace(variant, on_rewrite=None))).or_source(source)
        if (work := tuple((op.kind, op.types) for op in model.ops())) in seen:
            continue
        seen.add(work)
        for compiler in _configurations(vela, limit):
            progress(f"trying {compiler.command}")
            estimate = estimated(model, compiler, worker)
            if not found or len(estimate.placement.fallbacks) <= len(found[0].estimate.placement.fallbacks):
                target = replace(as_profile(variant.target), meter=compiler)
                found.append(_Candidate(replace(variant, target=target), estimate))
            if limit is not None and found[0].estimate.memory <= limit:
                return found[0].settings
        if fitting := [each for each in found if limit is not None and each.estimate.memory <= limit]:
            return min(fitting, key=lambda each: each.estimate.cycles).settings
    return min(found, key=lambda each: (each.estimate.memory, each.estimate.cycles)).settings


def with_sram(source: Model, outcome: Rewritten, vela: Vela, worker: Worker, is_needed: bool) -> Rewritten:
    """With Vela's figures for the source and the result. Unless they are needed, a failure is only noted."""
    if absence := vela.extra.absence:
        return outcome._replace(notes=(*outcome.notes, f"The SRAM is not shown, since {absence}."))
    result = outcome.or_source(source)
    try:
        after = estimated(result, vela, worker)
        before = after if result is source else estimated(source, vela, worker)
    except (UsageError, LimitError) as error:
        if is_needed or vela.options:
            raise
        return outcome._replace(notes=(*outcome.notes, f"The SRAM is not shown: {error}"))
    memory = Memory(vela.memory_name, before.memory, after.memory)
    compiled = {"command": vela.command, "cycles": {"before": before.cycles, "after": after.cycles}}
    return outcome._replace(memory=memory, compiled=compiled)


def estimated(model: Model, compiler: Compiler, worker: Worker) -> Estimate:
    if compiler.extra is not None:
        compiler.extra.require()
    try:
        return compiler.estimate(model, worker)
    except RunError as error:
        raise UsageError(f"the model does not compile for {compiler.name}: {error}") from None


def _variants(settings: Settings) -> Iterator[Settings]:
    """The fastest first. A rule that trades one kind of work for another may be what takes the memory."""
    yield settings
    pipeline = settings.pipeline
    yield replace(settings, pipeline=pipeline.without([rule for rule in pipeline.rules if Tag.TRADE_OFF in rule.tags]))
    yield from (with_peak_below(settings, share) for share in _SHARES_OF_THE_PEAK)


def _configurations(vela: Vela, limit: int | None) -> list[Vela]:
    """An option that the user gave stays as it is."""
    given = dict(vela.options)
    if "optimise" in given:
        return [vela]
    smallest = vela.with_options({"optimise": "Size"})
    if limit is None:
        return [smallest]
    aimed = [] if "arena-cache-size" in given else [vela.with_options({"arena-cache-size": str(limit)})]
    return [vela, *aimed, smallest]
