from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from circlefuse.cli import console, options

_OP = "INDEX, SUBGRAPH:INDEX, or a name or part of one."


def trace(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A file from --trace, or a model with embedded origins.", readable=False)
    ],
    op: Annotated[str | None, Option("--op", metavar="OP", help=f"What made this op of the result? {_OP}")] = None,
    source: Annotated[str | None, Option(metavar="OP", help=f"Where did this source op go? {_OP}")] = None,
    as_json: options.Json = False,
    limit: options.Limit = [],
) -> None:
    """Show which source ops and rules made each op, and what was eliminated."""
    from circlefuse.api.tracing import load_trace, trace_data
    from circlefuse.report.origins import fate_of, made_from, render_trace

    answer, notes = load_trace(file)
    if source is not None:
        answer = fate_of(answer, source)
    if op is not None:
        answer = made_from(answer, op)
    console.present(trace_data(answer, notes), render_trace(answer, notes), as_json)
