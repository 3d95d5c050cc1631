import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from circlefuse.cli import console, options, runtime_options
from circlefuse.cli.declaring import command, option, path_argument
from circlefuse.collector import leave_to_exit
from circlefuse.errors import UsageError

_OUTPUT = "Output"


@command("Rewrite models, verify the results, and write them.")
@path_argument("models", "MODEL...", nargs=-1, required=True)
@option("--output -o", "PATH", "A file, whose extension picks the format, or a folder/.", required=True)
@option("--precision", "NAME", "For Keras and SavedModels: float32, float16, dynamic, or int8 from --inputs.")
@option("--jobs -j", "N", "Models to work on at once.", type=click.IntRange(1))
@option("--report reports", "FILE", "Also write a report, .json or .html.", _OUTPUT, type=Path, multiple=True)
@option("--trace", "FILE.json", "Also write each op's origin.", _OUTPUT, type=Path)
@option("--node-data", "FILE.json", "Also write the origins for Model Explorer.", _OUTPUT, type=Path)
@option("--embed-origin", None, "Keep the origins in the model.", _OUTPUT)
@options.rule_choice
@options.max_rewrites
@options.verify
@options.verify_each
@options.inputs
@runtime_options.runtimes
@runtime_options.tuning
@options.limits
def optimize(
    models: Sequence[Path],
    output: str,
    jobs: int | None,
    reports: Sequence[Path],
    trace: Path | None,
    node_data: Path | None,
    **settings: Any,
) -> None:
    """Rewrite models, check the results on the interpreter, and write them.

    A MODEL is a TFLite, Circle or Keras file, a SavedModel, or a folder of them.
    """
    from circlefuse.api.converting import is_framework_model

    asked = [(path, "html" if path.suffix.lower() in (".html", ".htm") else "report") for path in reports]
    asked += [(path, view) for path, view in ((trace, "trace"), (node_data, "node_data")) if path]
    others = [*models, Path(output), *settings["rules"], *filter(None, [settings["inputs"]])]
    _require_apart([path for path, _ in asked], others)
    views = dict(asked)
    first = models[0]
    if len(models) > 1 or (first.is_dir() and not is_framework_model(first)) or output.endswith(("/", os.sep)):
        _optimize_many(models, Path(output), jobs, views, settings)
    else:
        _optimize_one(first, Path(output), views, settings)


def _require_apart(reports: list[Path], others: list[Path]) -> None:
    taken = set(map(os.path.realpath, others))
    for path in reports:
        if os.path.realpath(path) in taken:
            raise UsageError(f"{path} is named twice, and would be overwritten by a report")
        taken.add(os.path.realpath(path))


def _optimize_one(model: Path, output: Path, views: dict[Path, str], settings: dict[str, Any]) -> None:
    from circlefuse import api
    from circlefuse.formats.files import format_of, require_writable
    from circlefuse.report.text import render_report

    for path in (output, *views):
        require_writable(path)
    with console.working(f"Optimizing {model.name}") as progress:
        result = api.optimize(model, format=format_of(output), progress=progress, **settings)
        report = result.report()
        for path, view in views.items():
            content = getattr(result, view)()
            console.write_text(path, content if isinstance(content, str) else console.as_json(content))
        result.save(output)  # last, so that after any error the destination is as it was
    console.show(render_report(report))
    leave_to_exit(result)


def _optimize_many(
    models: Sequence[Path], folder: Path, jobs: int | None, views: dict[Path, str], settings: dict[str, Any]
) -> None:
    from circlefuse import api
    from circlefuse.formats.files import require_writable
    from circlefuse.report.batch import render_batch

    if set(views.values()) - {"report"}:
        raise UsageError("a trace, node data or an HTML report is for one model; for many there is --report FILE.json")
    for path in views:
        if not path.parent.resolve().is_relative_to(folder.resolve()):  # that one is yet to be made
            require_writable(path)
    with console.counting("Optimizing") as progress:
        outcomes = api.optimize_many(models, folder, jobs=jobs, progress=progress, **settings)
    entries = [
        {"source": str(o.source), "output": str(o.output), "report": o.report, "error": o.error and str(o.error)}
        for o in outcomes
    ]
    console.show(render_batch(entries))
    statuses = [console.complain(outcome.error) for outcome in outcomes if outcome.error]
    for path in views:
        console.write_text(path, console.as_json({"format": "circlefuse-batch", "version": 1, "models": entries}))
    sys.exit(min(statuses, default=0))
