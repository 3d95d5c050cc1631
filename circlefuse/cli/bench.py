from pathlib import Path
from typing import Annotated

import typer

from circlefuse.cli import console, options, runtime_options
from circlefuse.errors import UsageError


def bench(
    first: Annotated[Path, typer.Argument(metavar="A", help="A TFLite or Circle model.", readable=False)],
    second: Annotated[Path | None, typer.Argument(metavar="B", help="One to compare.", readable=False)] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="xnnpack (the default), builtin, tflm, circle, ethos-u55, -u65 or -u85."),
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="N", help="About how long to run each model for.")] = 2.0,
    inputs: options.Inputs = None,
    delegate: runtime_options.Delegate = None,
    delegate_option: runtime_options.DelegateOptions = None,
    accelerator: runtime_options.Accelerator = None,
    accelerator_option: runtime_options.AcceleratorOptions = None,
    as_json: options.Json = False,
) -> None:
    """Measure the time, the memory and the CPU fallbacks of one model, or of two against each other."""
    from circlefuse import api
    from circlefuse.report.measurements import render_bench

    runtimes = runtime_options.runtimes(delegate, delegate_option, accelerator, accelerator_option)
    if len(runtimes) + (target is not None) > 1:
        raise UsageError("give only one of --target, --delegate and --accelerator")
    with console.working("Measuring"):
        on = runtimes[0] if runtimes else target or "xnnpack"
        data = api.bench(first, second, on=on, seconds=seconds, inputs=inputs)
    if as_json:
        console.show_json(data)
    else:
        console.show(render_bench(data))
