"""The main job."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from circlefuse.api.files import ModelLike, load
from circlefuse.api.result import Result
from circlefuse.formats.metadata import follow_rewrites
from circlefuse.ir import Model
from circlefuse.rewrite import Journal, Rule, Settings, Target, rewrite
from circlefuse.rewrite.gates import REQUANTIZE
from circlefuse.rules import PIPELINE
from circlefuse.targets import target_named
from circlefuse.verify.outcome import Verification
from circlefuse.verify.runtimes import Runtime
from circlefuse.verify.samples import Samples
from circlefuse.verify.verifier import CPU_RUNTIMES, Verifier
from circlefuse.verify.worker import Worker


def optimize(
    model: ModelLike,
    *,
    target: str | Target = "portable",
    requantize: bool = False,
    only: Collection[str] = (),
    skip: Collection[str] = (),
    enable: Collection[str] = (),
    rules: Iterable[Rule] = (),
    max_rewrites: int | None = None,
    verify: bool = True,
    verify_each: bool = False,
    inputs: Samples | None = None,
    runtimes: Iterable[Runtime] = (),
    progress: Callable[[str], None] | None = None,
) -> Result:
    """Rewrite a model until no rule applies, and check the result against it."""
    settings = Settings(
        PIPELINE.with_rules(rules).select(only, skip, enable),
        target_named(target) if isinstance(target, str) else target,
        requantize,
        max_rewrites,
        on_rewrite=progress and (lambda patch: progress(f"{patch.rule} on {patch.root.name}")),
    )
    source = load(model)
    verification = Verification() if verify else None
    if source.frozen is not None:
        note = f"The model was left as it is, since {source.frozen}."
        return Result(source, source, verification, (note,), settings.target.name, Journal())
    if verify:
        with Worker() as worker:
            result, journal, verification = Verifier(
                source, worker, (*CPU_RUNTIMES, *runtimes), inputs, verify_each
            ).rewrite(settings)
    else:
        result, journal = rewrite(source, settings)
    more = _more_with_requantize(result, journal, settings)
    if not journal.changed:
        return Result(source, source, verification, (), settings.target.name, journal, more)
    notes = follow_rewrites(result)
    return Result(source, result, verification, tuple(notes), settings.target.name, journal, more)


def _more_with_requantize(result: Model, journal: Journal, settings: Settings) -> int:
    """Declined rewrites overlap, so counting them would promise too much."""
    if not any(declined.flag == REQUANTIZE for declined in journal.declined):
        return 0
    return len(rewrite(result, replace(settings, requantize=True, on_rewrite=None))[1].patches)
