import os
from pathlib import Path
from typing import Annotated, Any

import typer

from circlefuse.cli import console, options, runtime_options
from circlefuse.collector import leave_to_exit
from circlefuse.errors import UsageError

_OUTPUT = "Output"
_Models = Annotated[
    list[Path],
    typer.Argument(
        metavar="MODEL", help="TFLite, Circle or Keras files, SavedModels, or folders of them.", readable=False
    ),
]
_Output = Annotated[
    str, typer.Option("--output", "-o", metavar="PATH", help="A file, whose extension picks the format, or a folder/.")
]
_Precision = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="For Keras and SavedModels: float32, float16, dynamic, or int8 from --inputs."),
]
_Jobs = Annotated[int | None, typer.Option("--jobs", "-j", metavar="N", min=1, help="Models to work on at once.")]
_Reports = Annotated[
    list[Path] | None,
    typer.Option("--report", metavar="FILE", help="Also write a report, .json or .html.", rich_help_panel=_OUTPUT),
]
_Trace = Annotated[
    Path | None, typer.Option(metavar="FILE.json", help="Also write each op's origin.", rich_help_panel=_OUTPUT)
]
_NodeData = Annotated[
    Path | None,
    typer.Option(metavar="FILE.json", help="Also write the origins for Model Explorer.", rich_help_panel=_OUTPUT),
]
_EmbedOrigin = Annotated[
    bool, typer.Option("--embed-origin", help="Keep the origins in the model.", rich_help_panel=_OUTPUT)
]


def optimize(
    models: _Models,
    output: _Output,
    precision: _Precision = None,
    jobs: _Jobs = None,
    reports: _Reports = None,
    trace: _Trace = None,
    node_data: _NodeData = None,
    embed_origin: _EmbedOrigin = False,
    target: options.Target = "portable",
    requantize: options.Requantize = False,
    only: options.Only = None,
    skip: options.Skip = None,
    enable: options.Enable = None,
    rules: options.RuleFiles = None,
    max_rewrites: options.MaxRewrites = None,
    verify: options.Verify = True,
    verify_each: options.VerifyEach = False,
    inputs: options.Inputs = None,
    delegate: runtime_options.Delegate = None,
    delegate_option: runtime_options.DelegateOptions = None,
    accelerator: runtime_options.Accelerator = None,
    accelerator_option: runtime_options.AcceleratorOptions = None,
    tune: runtime_options.Tune = False,
    max_memory: runtime_options.MaxMemory = None,
) -> None:
    """Rewrite models, check the results on the interpreter, and write them."""
    from circlefuse.api.converting import is_framework_model

    settings = {
        "precision": precision,
        "target": target,
        "requantize": requantize,
        "only": options.names(only),
        "skip": options.names(skip),
        "enable": options.names(enable),
        "rules": rules or (),
        "embed_origin": embed_origin,
        "max_rewrites": max_rewrites,
        "verify": verify,
        "verify_each": verify_each,
        "inputs": inputs,
        "runtimes": runtime_options.runtimes(delegate, delegate_option, accelerator, accelerator_option),
        "tune": tune,
        "max_memory": runtime_options.byte_count(max_memory),
    }
    asked = [(path, "html" if path.suffix.lower() in (".html", ".htm") else "report") for path in reports or ()]
    asked += [(path, view) for path, view in ((trace, "trace"), (node_data, "node_data")) if path]
    _require_apart([path for path, _ in asked], [*models, Path(output), *(rules or ()), *filter(None, [inputs])])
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
    models: list[Path], folder: Path, jobs: int | None, views: dict[Path, str], settings: dict[str, Any]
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
    raise typer.Exit(min(statuses, default=0))
