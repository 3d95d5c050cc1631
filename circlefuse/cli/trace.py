from pathlib import Path

from circlefuse.cli import console, options
from circlefuse.cli.declaring import command, option, path_argument

_OP = "INDEX, SUBGRAPH:INDEX, or a name or part of one."


@command("Show where each op came from.")
@path_argument("file", "FILE")
@option("--op", "OP", f"What made this op of the result? {_OP}")
@option("--source", "OP", f"Where did this source op go? {_OP}")
@options.as_json
@options.limits
def trace(file: Path, op: str | None, source: str | None, as_json: bool) -> None:
    """Show which source ops and rules made each op, and what was eliminated.

    FILE is a dump from --trace, or a model with origin tables.
    """
    from circlefuse.api.tracing import load_trace
    from circlefuse.report.origins import fate_of, made_from, render_trace

    answer = load_trace(file)
    if source is not None:
        answer = fate_of(answer, source)
    if op is not None:
        answer = made_from(answer, op)
    if as_json:
        console.show_json(answer.to_data())
    else:
        console.show(render_trace(answer))
