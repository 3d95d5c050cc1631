"""From a source to its `Result`."""

from dataclasses import replace

from circlefuse.driver.mismatch import shown_with
from circlefuse.driver.result import Result
from circlefuse.driver.rewritten import Rewritten
from circlefuse.driver.runs import Runs
from circlefuse.formats import default_format, finished
from circlefuse.formats.origin_tables import has_own_table
from circlefuse.ir import Model
from circlefuse.passes.memory import MEMORY
from circlefuse.rewrite import Journal, Settings, Tag, rewrite
from circlefuse.rewrite.gates.rounding import REQUANTIZE
from circlefuse.targets import as_profile
from circlefuse.targets.fit import fit_of
from circlefuse.verify.half_precision import beyond_half_precision
from circlefuse.verify.samples import Samples


def optimized(source: Model, settings: Settings, runs: Runs, samples: Samples | None, embed_origin: bool) -> Result:
    target, journal = as_profile(settings.target), Journal(formulas=settings.pipeline.formulas)
    untouched = Result(source, source, source.format, verification=None, notes=(), target=target.name, journal=journal)
    with shown_with(untouched):
        outcome = runs.rewrite(source, settings, samples)
    more = 0 if outcome.tuning else _more_with_requantize(outcome.model, outcome.journal, settings)
    model, notes = _as_written(source, outcome, embed_origin)
    notes += outcome.notes
    if outcome.verification is None and any(patch.requantizes for patch in outcome.journal.patches):
        notes.append("Requantizing rewrites were not run, so one that drops a saturation may be far off.")
    computes_in_half = Tag.HALF_PRECISION in target.wants
    return Result(
        source=source,
        model=model,
        format=default_format(model),
        verification=outcome.verification,
        notes=tuple(notes),
        target=target.name,
        journal=outcome.journal,
        more_with_requantize=more,
        tuning=outcome.tuning,
        unsupported=tuple(fit_of(model, target)["unsupported"]),
        half_precision=beyond_half_precision(model, samples, run=runs.verify) if computes_in_half else None,
        memory=outcome.memory,
        _compiled=outcome.compiled,
    )


def _as_written(source: Model, outcome: Rewritten, embed_origin: bool) -> tuple[Model, list[str]]:
    """The model for the file, which is the source itself if nothing changes, and notes on it."""
    if source._copy_only is not None:
        return source, [f"The model was left as it is, since {source._copy_only}."]
    if outcome.journal.changed:
        return finished(outcome.model, embed_origin)
    if embed_origin and not has_own_table(source):
        return finished(source._copy()._with(_offsets=source._offsets), embed_origin)
    return source, []


def _more_with_requantize(result: Model, journal: Journal, settings: Settings) -> int:
    """Declined rewrites overlap, so counting them would promise too much."""
    if not any(declined.flag == REQUANTIZE for declined in journal.declined):
        return 0
    pipeline = settings.pipeline.without(MEMORY.rules)
    return len(rewrite(result, replace(settings, pipeline=pipeline, requantize=True, on_rewrite=None))[1].patches)
