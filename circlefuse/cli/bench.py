from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from circlefuse.cli import console, options, runtime_options

_TARGETS = "xnnpack (the default), builtin, gpu, tflm, circle, ethos-u55, ethos-u65, ethos-u85, or a FILE.py."


def bench(
    first: options.First,
    second: Annotated[Path | None, Argument(metavar="B", help="A model to compare with it.", readable=False)] = None,
    target: Annotated[str | None, options.target_option(_TARGETS)] = None,
    seconds: Annotated[float, Option(metavar="N", help="About how long to run each model for.")] = 2.0,
    inputs: options.Inputs = None,
    delegate: runtime_options.Delegate = None,
    delegate_option: runtime_options.DelegateOptions = [],
    accelerator: runtime_options.Accelerator = None,
    accelerator_option: runtime_options.AcceleratorOptions = [],
    vela_option: runtime_options.VelaOptions = [],
    as_json: options.Json = False,
    limit: options.Limit = [],
) -> None:
    """Measure time, memory and CPU fallbacks on a target."""
    from circlefuse import api
    from circlefuse.report.measurements import render_bench

    runtimes = runtime_options.runtimes(delegate, delegate_option, accelerator, accelerator_option)
    on = runtime_options.only_one(runtimes, target) or "xnnpack"
    with console.working("Measuring"):
        data = api.bench(
            first, second, on=on, seconds=seconds, inputs=inputs, vela_options=runtime_options.vela_options(vela_option)
        )
    console.present(data, render_bench(data), as_json)
