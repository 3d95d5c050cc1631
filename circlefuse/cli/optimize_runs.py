"""How `optimize` runs on one model, on a bundle and on many, and what it writes and shows for each."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from circlefuse import api
from circlefuse.api.batch import optimize_planned
from circlefuse.api.overwrites import require_no_loss
from circlefuse.batch.planning import plan_batch
from circlefuse.cli import console
from circlefuse.cli.c_array import files_of, notes_on
from circlefuse.driver.mismatch import MismatchError
from circlefuse.formats.files import format_of, require_writable
from circlefuse.report.batch import render_batch
from circlefuse.report.bundle import render_bundle
from circlefuse.report.text import render_report

_Job = partial[api.Result]
"""`api.optimize` with the command's options."""

_Views = list[tuple[Path, str]]
"""The files to write beside the model, each with the method of `Result` that gives its content."""


def run_on_one(job: _Job, model: Path, output: Path, views: _Views, c_array: Path | None, is_profiled: bool) -> None:

    reports = [*(path for path, _ in views), *files_of(c_array)]
    require_no_loss([(model, output)], reports, job.keywords)
    for path in (output, *reports):
        require_writable(path)
    with console.working(f"Optimizing {model.name}") as progress:
        try:
            result = job(model, format=format_of(output), progress=progress)
        except MismatchError as mismatch:
            for path in (path for path, view in views if view == "html"):
                console.write_text(path, mismatch.html())
            raise
        report = result.report()
        times = _profile_of(result, job.keywords) if is_profiled else None
        for path, view in views:
            content = result.html(times) if view == "html" else getattr(result, view)()
            console.write_text(path, content if isinstance(content, str) else console.as_json(content))
        if c_array is not None:
            api.save_c_array(result.model, c_array, format=result.format)
        result.save(output)  # last, so that after any error the destination is as it was
    console.show(render_report(report | {"notes": [*report["notes"], *notes_on(output)]}))


def _profile_of(result: api.Result, options: Mapping[str, Any]) -> dict[str, Any]:

    shared = {name: options[name] for name in ("inputs", "vela_options")}
    return api.profile(result.source, result.model, on=options["target"], **shared)


def run_on_bundle(job: _Job, bundle: Path, output: Path, reports: list[Path]) -> None:

    require_no_loss([(bundle, output)], reports, job.keywords)
    for path in reports:
        require_writable(path)
    with console.working(f"Optimizing {bundle.name}") as progress:
        listing = api.optimize_bundle(bundle, output, progress=progress, **job.keywords)
    for path in reports:
        console.write_text(path, console.as_json(listing))
    console.show(render_bundle(listing))


def run_on_many(job: _Job, models: list[Path], folder: Path, reports: list[Path], jobs: int | None) -> None:

    plan = plan_batch(models, folder)
    require_no_loss(plan.distinct_jobs, reports, job.keywords)
    to_be_made = {
        os.path.realpath(parent) for _, output in plan.jobs for parent in output.parents if not parent.exists()
    }
    for path in reports:
        if os.path.realpath(path.parent) not in to_be_made:
            require_writable(path)
    with console.counting("Optimizing") as progress:
        outcomes = optimize_planned(plan, job.keywords, jobs, progress)
    entries = [
        {"source": str(o.source), "output": str(o.output), "report": o.report, "error": o.error and str(o.error)}
        for o in outcomes
    ]
    summary = {"format": "circlefuse-batch", "version": 1, "models": entries, "notes": plan.notes}
    console.show(render_batch(summary))
    statuses = [console.complain(outcome.error) for outcome in outcomes if outcome.error]
    for path in reports:
        console.write_text(path, console.as_json(summary))
    sys.exit(min(statuses, default=0))
