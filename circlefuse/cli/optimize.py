import os
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from circlefuse.cli import console, options, runtime_options
from circlefuse.cli.c_array import CArray
from circlefuse.cli.options import RULES, VERIFICATION
from circlefuse.errors import UsageError

EXAMPLES = """[bold]Examples[/]

Optimize a model, and check the result against it:
  circlefuse optimize model.tflite -o fused.tflite

For an NPU, where quantized outputs need not stay bit-exact:
  circlefuse optimize m.tflite -o o.tflite --target ethos-u55 --requantize

Check on your own samples, and write a page that shows what changed:
  circlefuse optimize m.tflite -o o.tflite --inputs x.npz --report o.html

Every model in a folder:
  circlefuse optimize models/ -o optimized/"""

_MODELS = "A TFLite, Circle or Keras file, a SavedModel, a folder of them, or a .task or .litertlm bundle."
_OUTPUT = "A file, whose extension picks the format, or a folder/."
_PRECISION = "For Keras and SavedModels: float32, float16, dynamic, or int8 from --inputs."
_REPORTS = "Reports and origins"

_ReportFiles = Annotated[
    list[Path],
    Option(metavar="FILE", help="Also write a report, .json or .html.", readable=False, rich_help_panel=_REPORTS),
]
_Profile = Annotated[
    bool, Option("--profile", help="Colour the ops of the HTML report by their time.", rich_help_panel=_REPORTS)
]
_TraceFile = Annotated[
    Path | None,
    Option(metavar="FILE.json", help="Also write each op's origin.", readable=False, rich_help_panel=_REPORTS),
]
_NodeDataFile = Annotated[
    Path | None,
    Option(metavar="FILE.json", help="The same, for Model Explorer.", readable=False, rich_help_panel=_REPORTS),
]
_EmbedOrigin = Annotated[
    bool, Option("--embed-origin", help="Keep the origins in the model.", rich_help_panel=_REPORTS)
]
_MaxRewrites = Annotated[
    int | None, Option(metavar="N", min=0, help="Stop after N rewrites, for bisecting.", rich_help_panel=RULES)
]
_VerifyEach = Annotated[
    bool, Option("--verify-each", help="Also run every rewrite by itself.", rich_help_panel=VERIFICATION)
]


def optimize(
    models: Annotated[list[Path], Argument(metavar="MODEL", help=_MODELS, readable=False)],
    output: Annotated[str, Option("--output", "-o", metavar="PATH", help=_OUTPUT)],
    precision: Annotated[str | None, Option(metavar="NAME", help=_PRECISION)] = None,
    jobs: Annotated[int | None, Option("--jobs", "-j", metavar="N", min=1, help="Models to work on at once.")] = None,
    c_array: CArray = None,
    strip_names: options.StripNames = False,
    target: options.Target = "portable",
    requantize: options.Requantize = False,
    no_new_ops: options.NoNewOps = False,
    runtime_version: options.RuntimeVersion = None,
    without_op: options.WithoutOp = [],
    only: options.Only = [],
    skip: options.Skip = [],
    enable: options.Enable = [],
    rules: options.RuleFiles = [],
    max_rewrites: _MaxRewrites = None,
    verify: options.Verify = True,
    verify_each: _VerifyEach = False,
    inputs: options.Inputs = None,
    labels: options.Labels = None,
    max_accuracy_drop: options.MaxAccuracyDrop = None,
    report: _ReportFiles = [],
    profile: _Profile = False,
    trace: _TraceFile = None,
    node_data: _NodeDataFile = None,
    embed_origin: _EmbedOrigin = False,
    delegate: runtime_options.Delegate = None,
    delegate_option: runtime_options.DelegateOptions = [],
    accelerator: runtime_options.Accelerator = None,
    accelerator_option: runtime_options.AcceleratorOptions = [],
    vela_option: runtime_options.VelaOptions = [],
    tune: runtime_options.Tune = False,
    max_memory: runtime_options.MaxMemory = None,
    minimize: runtime_options.Minimize = None,
    limit: options.Limit = [],
) -> None:
    """Rewrite models, verify the results, and write them."""
    from circlefuse import api
    from circlefuse.batch.planning import is_model_folder
    from circlefuse.bundles.walking import is_bundle
    from circlefuse.cli.optimize_runs import SideFiles, run_on_bundle, run_on_many, run_on_one

    job = partial(
        api.optimize,
        precision=precision,
        target=target,
        requantize=requantize,
        no_new_ops=no_new_ops,
        runtime_version=runtime_version,
        without_ops=without_op,
        only=only,
        skip=skip,
        enable=enable,
        rules=rules,
        max_rewrites=max_rewrites,
        embed_origin=embed_origin,
        strip_names=strip_names,
        verify=verify,
        verify_each=verify_each,
        inputs=inputs,
        runtimes=runtime_options.runtimes(delegate, delegate_option, accelerator, accelerator_option),
        tune=tune,
        max_memory=max_memory,
        minimize=minimize,
        vela_options=runtime_options.vela_options(vela_option),
        labels=labels,
        max_accuracy_drop=max_accuracy_drop,
    )
    pages = [path for path in report if path.suffix.lower() in (".html", ".htm")]
    side_files = SideFiles([path for path in report if path not in pages], pages, trace, node_data, c_array)
    console.leave_stdout_to([Path(output), *side_files.paths])
    is_batch = len(models) > 1 or is_model_folder(models[0]) or output.endswith(("/", os.sep))
    if (is_batch or is_bundle(models[0])) and side_files.paths != side_files.reports:
        raise UsageError(
            "a trace, node data, a page or a C array is for one model; for many there is --report FILE.json"
        )
    if profile and not pages:
        raise UsageError("--profile is for the page of --report FILE.html; `circlefuse profile` prints a profile")
    if is_batch:
        run_on_many(job, models, Path(output), side_files.reports, jobs)
    elif is_bundle(models[0]):
        run_on_bundle(job, models[0], Path(output), side_files.reports)
    else:
        run_on_one(job, models[0], Path(output), side_files, profile)
