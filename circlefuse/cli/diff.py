from pathlib import Path
from typing import Annotated

import typer

from circlefuse.cli import console, options


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="The reference.", readable=False)],
    second: Annotated[Path, typer.Argument(metavar="B", help="The model to hold against it.", readable=False)],
    values: Annotated[bool, typer.Option(help="Run both, and compare them layer by layer.")] = True,
    tolerance: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The error, relative to a layer's size, that still agrees.")
    ] = None,
    every_layer: Annotated[bool, typer.Option("--layers", help="List every layer that was compared.")] = False,
    inputs: options.Inputs = None,
    as_json: options.Json = False,
) -> None:
    """Show what differs between two models, and the first layer where their values part."""
    from circlefuse import api
    from circlefuse.report.differences import render_differences

    with console.working("Comparing"):
        differences = api.diff(first, second, values=values, tolerance=tolerance, inputs=inputs)
    if as_json:
        console.show_json(differences)
    else:
        console.show(render_differences(differences, every_layer))
