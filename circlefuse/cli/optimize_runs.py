"""How `optimize` runs on one model, on a bundle and on many, and what it writes and shows for each."""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from circlefuse import api
from circlefuse.api.batch import optimize_planned
from circlefuse.api.overwrites import require_no_loss
from circlefuse.batch.planning import plan_batch
from circlefuse.cli import console
from circlefuse.cli.c_array import files_of, notes_on
from circlefuse.driver.mismatch import MismatchError
from circlefuse.errors import UsageError
from circlefuse.formats.files import format_of, require_writable
from circlefuse.report.batch import render_batch
from circlefuse.report.bundle import render_bundle
from circlefuse.report.text import render_report

_Job = partial[api.Result]
"""`api.optimize` with the command's options."""


class SideFiles(NamedTuple):
    """The files to write beside the model."""

    reports: list[Path]
    pages: list[Path]
    trace: Path | None
    node_data: Path | None
    c_array: Path | None

    @property
    def paths(self) -> list[Path]:
        return [*self.reports, *self.pages, *filter(None, [self.trace, self.node_data]), *files_of(self.c_array)]


def run_on_one(job: _Job, model: Path, output: Path, side_files: SideFiles, is_profiled: bool) -> None:
    require_no_loss([(model, output)], side_files.paths, job.keywords)
    for path in (output, *side_files.paths):
        require_writable(path)
    with console.working(f"Optimizing {model.name}") as progress:
        try:
            result = job(model, format=format_of(output), progress=progress)
        except MismatchError as mismatch:
            for path in side_files.pages:
                console.write_text(path, mismatch.html())
            raise
        result, times = _profiled(result, job) if is_profiled else (result, None)
        report = result.report()
        _write_json(report, *side_files.reports)
        for path in side_files.pages:
            console.write_text(path, result.html(times))
        if side_files.trace:
            _write_json(result.trace(), side_files.trace)
        if side_files.node_data:
            _write_json(result.node_data(), side_files.node_data)
        if side_files.c_array:
            api.save_c_array(result.model, side_files.c_array, format=result.format)
        result.save(output)  # last, so that after any error the destination is as it was
    console.show(render_report(report | {"notes": [*report["notes"], *notes_on(output)]}))


def _profiled(result: api.Result, job: _Job) -> tuple[api.Result, dict[str, Any] | None]:
    """The result with its profile, or with a note on why it has none. That is no reason to lose it."""
    target, inputs, vela_options = (job.keywords[name] for name in ("target", "inputs", "vela_options"))
    try:
        return result, api.profile(result.source, result.model, on=target, inputs=inputs, vela_options=vela_options)
    except UsageError as error:
        return replace(result, notes=(*result.notes, f"The page shows no times: {error}.")), None


def run_on_bundle(job: _Job, bundle: Path, output: Path, reports: list[Path]) -> None:
    require_no_loss([(bundle, output)], reports, job.keywords)
    for path in reports:
        require_writable(path)
    with console.working(f"Optimizing {bundle.name}") as progress:
        listing = api.optimize_bundle(bundle, output, progress=progress, **job.keywords)
    _write_json(listing, *reports)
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
    _write_json(summary, *reports)
    sys.exit(min(statuses, default=0))


def _write_json(data: object, *paths: Path) -> None:
    for path in paths:
        console.write_text(path, console.as_json(data))
