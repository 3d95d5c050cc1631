from pathlib import Path
from typing import Annotated

import typer

from circlefuse.cli import console, options

_Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[--SWITCH...] [IN OUT]", help="The switches of circle2circle or -O1, and the two paths."),
]
_Configuration = Annotated[
    Path | None, typer.Option("--config", "-C", metavar="FILE", help="An onecc configuration.", readable=False)
]


def circle2circle(
    arguments: _Arguments = None,
    configuration: _Configuration = None,
    requantize: options.Requantize = False,
    verify: options.Verify = True,
    inputs: options.Inputs = None,
) -> None:
    """Optimize as the switches of Samsung ONE's circle2circle ask, and check the result."""
    from circlefuse.api.one import parse_job, run_job
    from circlefuse.report.text import render_report

    job = parse_job(arguments or (), configuration)
    with console.working(f"Optimizing {job.source.name}"):
        report = run_job(job, requantize=requantize, verify=verify, inputs=inputs).report()
    console.show(render_report(report))
