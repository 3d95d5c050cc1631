from pathlib import Path
from typing import Any

from circlefuse.cli import console, options
from circlefuse.cli.declaring import command, option, path_argument


@command("Compare two models layer by layer.")
@path_argument("first", "A")
@path_argument("second", "B")
@option("--values/--no-values", None, "Run both, and compare them layer by layer; on by default.", default=True)
@option("--tolerance", "SHARE", "The error, relative to a layer's size, that still agrees.", type=float)
@option("--layers every_layer", None, "List every layer that was compared.")
@options.inputs
@options.as_json
@options.limits
def diff(first: Path, second: Path, every_layer: bool, as_json: bool, **settings: Any) -> None:
    """Show how the model B differs from A, and the first layer where their values part."""
    from circlefuse import api
    from circlefuse.report.differences import render_differences

    with console.working("Comparing"):
        differences = api.diff(first, second, **settings)
    if as_json:
        console.show_json(differences)
    else:
        console.show(render_differences(differences, every_layer))
