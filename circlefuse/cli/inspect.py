from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from circlefuse.cli import console, options


def inspect(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A TFLite or Circle file, or a .task or .litertlm bundle.", readable=False)
    ],
    target: Annotated[str | None, options.target_option("List the ops that this target cannot take.")] = None,
    runtime_version: options.RuntimeVersion = None,
    ops: Annotated[bool, Option("--ops", help="Also print the graph, with one line for each op.")] = False,
    without_op: options.WithoutOp = [],
    as_json: options.Json = False,
    limit: options.Limit = [],
) -> None:
    """Show a model's interface, ops, weights, arithmetic, memory and metadata."""
    from circlefuse import api
    from circlefuse.report.bundle import render_bundle
    from circlefuse.report.inspection import render_inspection

    facts = api.inspect(model, target=target, ops=ops, without_ops=without_op, runtime_version=runtime_version)
    console.present(facts, render_bundle(facts) if "members" in facts else render_inspection(facts), as_json)
