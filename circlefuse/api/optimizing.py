"""The main job."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from circlefuse.api.converting import convert
from circlefuse.api.files import ModelLike, load
from circlefuse.api.result import Result
from circlefuse.api.running import Runs
from circlefuse.api.settings import Names, all_rules, settings_for
from circlefuse.formats import finished
from circlefuse.formats.files import StrPath
from circlefuse.formats.origin_tables import has_own_table
from circlefuse.ir import Model
from circlefuse.rewrite import Journal, Rule, Settings, Target, rewrite
from circlefuse.rewrite.gates import REQUANTIZE
from circlefuse.verify.runtimes import Runtime
from circlefuse.verify.samples import Samples


def optimize(
    model: ModelLike,
    *,
    precision: str | None = None,
    target: str | Target = "portable",
    requantize: bool = False,
    only: Names = (),
    skip: Names = (),
    enable: Names = (),
    rules: Iterable[Rule | StrPath] = (),
    max_rewrites: int | None = None,
    embed_origin: bool = False,
    verify: bool = True,
    verify_each: bool = False,
    inputs: Samples | None = None,
    runtimes: Iterable[Runtime] = (),
    tune: bool = False,
    max_memory: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> Result:
    """Rewrite a model until no rule applies, and check the result against it.

    A Keras file or a SavedModel folder is first converted to `precision`, float32 unless given.
    """
    settings = replace(
        settings_for(all_rules(rules), target, requantize, only, skip, enable),
        max_rewrites=max_rewrites,
        on_rewrite=progress and (lambda patch: progress(f"{patch.rule} on {patch.root.name}")),
    )
    runs = Runs(verify, verify_each, tuple(runtimes), tune, max_memory, progress)
    converted = convert(model, precision, inputs, verify)
    source, samples = (load(model), inputs) if converted is None else (converted.model, converted.samples)
    result = _optimize(source, settings, embed_origin, runs, samples)
    return result if converted is None else converted.checked(result)


def _optimize(source: Model, settings: Settings, embed_origin: bool, runs: Runs, samples: Samples | None) -> Result:
    result, journal, verification, tuning = runs.rewrite(source, settings, samples)
    if source.frozen is not None:
        note = f"The model was left as it is, since {source.frozen}."
        return Result(source, source, verification, (note,), settings.target.name, journal)
    more = 0 if tuning else _more_with_requantize(result, journal, settings)
    if not journal.changed and not (embed_origin and not has_own_table(source)):
        return Result(source, source, verification, (), settings.target.name, journal, more, tuning)
    result, notes = finished(result, embed_origin)
    return Result(source, result, verification, tuple(notes), settings.target.name, journal, more, tuning)


def _more_with_requantize(result: Model, journal: Journal, settings: Settings) -> int:
    """Declined rewrites overlap, so counting them would promise too much."""
    if not any(declined.flag == REQUANTIZE for declined in journal.declined):
        return 0
    return len(rewrite(result, replace(settings, requantize=True, on_rewrite=None))[1].patches)
