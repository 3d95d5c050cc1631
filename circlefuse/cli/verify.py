import sys
from pathlib import Path
from typing import Any

from circlefuse.cli import console, options, runtime_options
from circlefuse.cli.declaring import command, option, path_argument

_STATUSES = {"passed": 0, "failed": 1, "inconclusive": 3}


@command("Check that two models compute the same.")
@path_argument("source", "A")
@path_argument("result", "B")
@option("--target", "NAME", "Also compare on this target's own runtime.", default="portable")
@options.requantize
@options.inputs
@runtime_options.runtimes
@options.as_json
@options.limits
def verify(source: Path, result: Path, as_json: bool, **settings: Any) -> None:
    """Check that the model B computes what A does. Exits with 1 if not, and with 3 if that cannot be told."""
    from circlefuse import api
    from circlefuse.report.text import render_verification

    with console.working("Comparing"):
        verification = api.compare(source, result, **settings)
    data = {"format": "circlefuse-verification", "version": 1, **verification.to_data()}
    if as_json:
        console.show_json(data)
    else:
        console.show(render_verification(data))
    sys.exit(_STATUSES[verification.status])
