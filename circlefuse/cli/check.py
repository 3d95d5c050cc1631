import sys
from typing import Annotated

from typer import Option

from circlefuse.cli import console, options, runtime_options
from circlefuse.cli.runtime_options import byte_count

_BUDGETS = "Budgets"


def check(
    model: options.Model,
    target: Annotated[str, options.target_option(f"The runtime to ship on: {options.TARGETS}.")] = "portable",
    without_op: options.WithoutOp = [],
    runtime_version: options.RuntimeVersion = None,
    max_size: Annotated[
        int | None, Option(metavar="BYTES", help="Of the file.", parser=byte_count, rich_help_panel=_BUDGETS)
    ] = None,
    max_memory: Annotated[
        int | None,
        Option(metavar="BYTES", help="Of arena, SRAM or activations.", parser=byte_count, rich_help_panel=_BUDGETS),
    ] = None,
    max_fallbacks: Annotated[
        int | None, Option(metavar="N", min=0, help="Ops left to the CPU.", rich_help_panel=_BUDGETS)
    ] = None,
    max_cycles: Annotated[
        int | None, Option(metavar="N", min=0, help="On an Ethos-U, by Vela's estimate.", rich_help_panel=_BUDGETS)
    ] = None,
    vela_option: runtime_options.VelaOptions = [],
    as_json: options.Json = False,
    limit: options.Limit = [],
) -> None:
    """Check that a model runs on a target, within budgets.

    Exits with 1 if it does not.
    """
    from circlefuse import api
    from circlefuse.report.budgets import render_check

    found = api.check(
        model,
        target=target,
        without_ops=without_op,
        runtime_version=runtime_version,
        max_size=max_size,
        max_memory=max_memory,
        max_fallbacks=max_fallbacks,
        max_cycles=max_cycles,
        vela_options=runtime_options.vela_options(vela_option),
    )
    console.present(found, render_check(found), as_json)
    sys.exit(0 if found["passed"] else 1)
