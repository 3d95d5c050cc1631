from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from circlefuse.cli import console, options, runtime_options
from circlefuse.errors import UsageError

_TARGETS = "xnnpack (the default), builtin, tflm, circle, ethos-u55, ethos-u65, ethos-u85, or a FILE.py."
_FROM = "Read a device's profile: of benchmark_model, TFLite Micro or Vela. Give one for each model."


def profile(
    model: options.Model,
    result: Annotated[
        Path | None, Argument(metavar="RESULT", help="What optimize made of it, with origins.", readable=False)
    ] = None,
    target: Annotated[str | None, options.target_option(_TARGETS)] = None,
    by: Annotated[
        Literal["op", "layer"] | None, Option(help="What a row is: by default an op, and with RESULT a source layer.")
    ] = None,
    top: Annotated[int, Option(metavar="N", min=0, help="How many rows to show; 0 for all.")] = 20,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Origins, from optimize --trace.", readable=False)
    ] = None,
    logs: Annotated[list[Path], Option("--from", metavar="FILE", help=_FROM, readable=False)] = [],
    seconds: Annotated[float, Option(metavar="N", help="About how long to run each model for.")] = 1.0,
    inputs: options.Inputs = None,
    vela_option: runtime_options.VelaOptions = [],
    as_json: options.Json = False,
    limit: options.Limit = [],
) -> None:
    """Show which ops and source layers take the time, and what optimizing saved."""
    from circlefuse import api
    from circlefuse.report.profile import render_profile

    if logs and (target or inputs or vela_option):
        raise UsageError("--from runs nothing, so it takes no --target, --inputs or --vela-option")
    with console.working("Profiling"):
        data = api.profile(
            model,
            result,
            on=target or "xnnpack",
            seconds=seconds,
            inputs=inputs,
            vela_options=runtime_options.vela_options(vela_option),
            trace=trace,
            logs=logs,
        )
    console.present(data, render_profile(data, by or ("op" if result is None else "layer"), top), as_json)
