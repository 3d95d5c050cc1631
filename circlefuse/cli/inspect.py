from pathlib import Path

from circlefuse.cli import console, options
from circlefuse.cli.declaring import command, option


@command("Show what a model holds and costs.")
@options.model
@option("--target", "NAME", "List the ops that this runtime cannot take.")
@options.as_json
@options.limits
def inspect(model: Path, target: str | None, as_json: bool) -> None:
    """Show a model's interface, ops, weights, arithmetic, memory and metadata."""
    from circlefuse import api
    from circlefuse.report.inspection import render_inspection

    facts = api.inspect(model, target=target)
    if as_json:
        console.show_json(facts)
    else:
        console.show(render_inspection(facts))
