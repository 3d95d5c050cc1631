"""The entry point: the list of commands, and the one place where errors become exit statuses."""

import gc
import io
import sys
from typing import Annotated

import typer

from circlefuse import __version__
from circlefuse.cli import bench, circle2circle, convert, diff, edit, explain, inspect, optimize, rules, trace, verify
from circlefuse.cli.console import complain
from circlefuse.cli.limits import with_limits
from circlefuse.cli.signals import stoppable
from circlefuse.errors import CirclefuseError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    optimize.optimize,
    convert.convert,
    verify.verify,
    rules.rules,
    explain.explain,
    trace.trace,
    inspect.inspect,
    edit.edit,
    diff.diff,
    bench.bench,
):
    app.command()(command if command is rules.rules else with_limits(command))
app.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})(
    with_limits(circle2circle.circle2circle)
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"circlefuse {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A verifying optimizer for TFLite and Circle models."""


def main() -> None:
    gc.disable()  # a command makes next to no cycles, and a large graph would be walked again and again
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with stoppable():
            app(prog_name="circlefuse")
    except CirclefuseError as error:
        sys.exit(complain(error))
    finally:
        gc.freeze()  # or the exit walks it all once more
