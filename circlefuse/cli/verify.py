from pathlib import Path
from typing import Annotated

import typer

from circlefuse.cli import console, options, runtime_options

_STATUSES = {"passed": 0, "failed": 1, "inconclusive": 3}


def verify(
    source: Annotated[Path, typer.Argument(metavar="A", help="The reference.", readable=False)],
    result: Annotated[Path, typer.Argument(metavar="B", help="The model to check.", readable=False)],
    requantize: options.Requantize = False,
    inputs: options.Inputs = None,
    target: Annotated[
        str, typer.Option(metavar="NAME", help="Also compare on this target's own runtime.")
    ] = "portable",
    delegate: runtime_options.Delegate = None,
    delegate_option: runtime_options.DelegateOptions = None,
    accelerator: runtime_options.Accelerator = None,
    accelerator_option: runtime_options.AcceleratorOptions = None,
    as_json: options.Json = False,
) -> None:
    """Check that two models compute the same. Exits with 1 if not, and with 3 if that cannot be told."""
    from circlefuse import api
    from circlefuse.report.text import render_verification

    runtimes = runtime_options.runtimes(delegate, delegate_option, accelerator, accelerator_option)
    with console.working("Comparing"):
        verification = api.compare(
            source, result, inputs=inputs, requantize=requantize, target=target, runtimes=runtimes
        )
    data = {"format": "circlefuse-verification", "version": 1, **verification.to_data()}
    if as_json:
        console.show_json(data)
    else:
        console.show(render_verification(data))
    raise typer.Exit(_STATUSES[verification.status])
