"""Optimizing many models at once."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from circlefuse.api.arguments import listed
from circlefuse.api.bundles import optimize_bundle
from circlefuse.api.optimizing import optimize
from circlefuse.api.overwrites import require_no_loss
from circlefuse.batch.execution import Outcome, Report, run_batch
from circlefuse.batch.planning import Plan, plan_batch
from circlefuse.bundles.walking import is_bundle
from circlefuse.errors import ModelError, UsageError
from circlefuse.formats.files import StrPath, format_of
from circlefuse.importers.recognition import is_framework_model

_LISTS = ("only", "skip", "enable", "rules", "runtimes", "without_ops")


def optimize_many(
    models: Iterable[StrPath],
    folder: StrPath,
    *,
    jobs: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> list[Outcome]:
    """Optimize models, and all those in folders, into `folder`. `options` are those of `optimize`.

    `progress` is told how many are done, and of how many. Each folder that is skipped gives a warning.
    """
    plan = plan_batch(map(Path, listed(models)), Path(folder))
    for note in plan.notes:
        warnings.warn(note, stacklevel=2)
    return optimize_planned(plan, options, jobs, progress)


def optimize_planned(
    plan: Plan, options: Mapping[str, Any], jobs: int | None, progress: Callable[[int, int], None] | None
) -> list[Outcome]:
    options = {name: listed(value) if name in _LISTS else value for name, value in options.items()}
    _require_sound(options)
    if jobs is not None and jobs < 1:
        raise UsageError(f"the number of jobs must be 1 or more, not {jobs}")
    require_no_loss(plan.distinct_jobs, [], options)
    work = partial(_optimize_file, options=options)
    return run_batch(plan, work, jobs or os.cpu_count() or 1, progress or (lambda done, total: None))


def _optimize_file(source: Path, output: Path, options: dict[str, Any]) -> Report:
    own_options = options if is_framework_model(source) else options | {"precision": None}
    if is_bundle(source):
        return optimize_bundle(source, output, **own_options)
    result = optimize(source, format=format_of(output), **own_options)
    result.save(output)
    return result.report()


def _require_sound(options: dict[str, Any]) -> None:
    """Raise once for a wrong option, and not for each model."""
    if "format" in options:
        raise UsageError("with many models, the name of each picks its format")
    try:
        inspect.signature(optimize).bind("", **options)
    except TypeError as error:
        raise UsageError(f"the options must be those of `optimize`: {error}") from None
    with suppress(ModelError):  # it looks at its options before it finds that the model is empty
        optimize(b"", **options)
