"""The main job."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from circlefuse.api.arguments import TargetLike, listed, release_named, require_count, target_of
from circlefuse.api.converting import convert
from circlefuse.api.files import ModelLike, load, require_format
from circlefuse.api.settings import Names, all_rules, settings_for
from circlefuse.driver.finishing import as_file, held_against_framework, scored
from circlefuse.driver.optimizing import optimized
from circlefuse.driver.result import Result
from circlefuse.driver.runs import Runs
from circlefuse.errors import UsageError
from circlefuse.formats.files import StrPath
from circlefuse.ir import Format
from circlefuse.rewrite import Pass, Rule
from circlefuse.runtimes.runtime import Runtime
from circlefuse.verify.accuracy import require_measurable
from circlefuse.verify.labels import Labels
from circlefuse.verify.samples import Samples


def optimize(
    model: ModelLike,
    *,
    format: Format | None = None,
    precision: str | None = None,
    target: TargetLike = "portable",
    requantize: bool = False,
    only: Names = (),
    skip: Names = (),
    enable: Names = (),
    rules: Iterable[Rule | Pass | StrPath] = (),
    max_rewrites: int | None = None,
    embed_origin: bool = False,
    verify: bool = True,
    verify_each: bool = False,
    inputs: Samples | None = None,
    runtimes: Iterable[Runtime] = (),
    tune: bool = False,
    max_memory: int | None = None,
    progress: Callable[[str], None] | None = None,
    no_new_ops: bool = False,
    minimize: str | None = None,
    runtime_version: str | None = None,
    without_ops: Iterable[str] = (),
    vela_options: Mapping[str, str] | None = None,
    labels: Labels | None = None,
    max_accuracy_drop: float | None = None,
    strip_names: bool = False,
) -> Result:
    """Rewrite a model until no rule applies, and check the result against it.

    `format` is the one to be written: the model's own, unless the result has ops that only Circle has.
    A Keras file or a SavedModel folder is first converted to `precision`, float32 unless given.
    `no_new_ops` keeps to the kinds and versions of op that the source has.
    `runtime_version`, such as "2.11", keeps to what that release of LiteRT reads, and lowers what it does not.
    `minimize="memory"` gives the least memory within 5% more multiply-accumulates, and `max_memory` the fastest
    model that fits.
    `without_ops` names kinds of op that the target lacks, which are then expanded.
    `strip_names` leaves the names of inner tensors out of the file.
    """
    require_format(format)
    release, chosen = release_named(runtime_version), target_of(target, without_ops, vela_options)
    if max_rewrites is not None and max_rewrites < 0:
        raise UsageError(f"the most rewrites must be 0 or more, not {max_rewrites}")
    require_count("max_memory", max_memory, "bytes")
    require_measurable(inputs, labels, max_accuracy_drop)
    if labels is not None and not verify:
        raise UsageError("with --no-verify, nothing would run to be compared with --labels")
    settings = replace(
        settings_for(all_rules(rules), chosen, requantize, only, skip, enable, no_new_ops, release),
        max_rewrites=max_rewrites,
        on_rewrite=progress and (lambda patch: progress(f"{patch.rule} on {patch.root.name}")),
    )
    runs = Runs(verify, verify_each, listed(runtimes), tune, max_memory, progress, minimize)
    converted = convert(model, precision, inputs, verify)
    source, samples = (load(model), inputs) if converted is None else (converted.model, converted.samples)
    result = optimized(source, settings, runs, samples, embed_origin)
    result = as_file(result, format or result.format, strip_names, release, samples)
    if converted is not None:
        result = held_against_framework(result, converted)
    return result if inputs is None or samples is None else scored(result, samples, labels, max_accuracy_drop)
