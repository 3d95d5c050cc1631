from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from circlefuse.cli import console, options, runtime_options


def diff(
    first: options.First,
    second: Annotated[
        Path | None, Argument(metavar="B", help="The model to compare with it; by default, A.", readable=False)
    ] = None,
    values: Annotated[bool, Option(help="Run both, and compare them layer by layer.")] = True,
    tolerance: Annotated[
        float | None, Option(metavar="SHARE", help="The error, relative to a layer's size, that still agrees.")
    ] = None,
    layers: Annotated[bool, Option("--layers", help="List every layer that was compared.")] = False,
    inputs: options.Inputs = None,
    target: Annotated[str | None, options.target_option("Run B on the runtime of this target.")] = None,
    delegate: runtime_options.Delegate = None,
    delegate_option: runtime_options.DelegateOptions = [],
    accelerator: runtime_options.Accelerator = None,
    accelerator_option: runtime_options.AcceleratorOptions = [],
    as_json: options.Json = False,
    limit: options.Limit = [],
) -> None:
    """Show how two models differ, and the first layer where their values do.

    With a delegate, an accelerator or a target, show where that runtime first differs from the CPU.
    """
    from circlefuse import api
    from circlefuse.report.differences import render_differences

    runtimes = runtime_options.runtimes(delegate, delegate_option, accelerator, accelerator_option)
    on = runtime_options.only_one(runtimes, target)
    with console.working("Comparing"):
        differences = api.diff(first, second, values=values, tolerance=tolerance, inputs=inputs, on=on)
    console.present(differences, render_differences(differences, layers), as_json)
