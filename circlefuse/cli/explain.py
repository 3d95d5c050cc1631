from pathlib import Path
from typing import Any

from circlefuse.cli import console, options
from circlefuse.cli.declaring import command


@command("Say why rewrites do not apply.")
@options.model
@options.rule_choice
@options.as_json
@options.limits
def explain(model: Path, as_json: bool, **settings: Any) -> None:
    """List each rewrite that nearly applies, why it does not, and the flag that would allow it."""
    from circlefuse import api
    from circlefuse.report.declined import render_declined

    with console.working(f"Reading {model.name}"):
        declined = api.explain(model, **settings)
    if as_json:
        entries = [entry._asdict() for entry in declined]
        console.show_json({"format": "circlefuse-explanation", "version": 1, "declined": entries})
    else:
        console.show(render_declined(declined))
