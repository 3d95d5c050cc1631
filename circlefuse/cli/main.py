"""The entry point: the list of commands, and the one place where errors become exit statuses."""

import io
import os
import sys
from typing import Annotated

from typer import Exit, Option, Typer

from circlefuse import __version__
from circlefuse.cli import (
    bench,
    check,
    circle2circle,
    convert,
    diff,
    edit,
    explain,
    inspect,
    optimize,
    profile,
    rules,
    trace,
    verify,
)
from circlefuse.cli.console import complain, show
from circlefuse.cli.signals import stoppable
from circlefuse.collector import collect_seldom
from circlefuse.errors import CirclefuseError

_WRITE, _RUN, _LOOK = "Write a model", "Run and compare", "Look inside"

app = Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command(rich_help_panel=_WRITE, epilog=optimize.EXAMPLES)(optimize.optimize)
app.command(rich_help_panel=_WRITE)(convert.convert)
app.command(rich_help_panel=_WRITE)(edit.edit)
app.command(rich_help_panel=_WRITE, context_settings={"ignore_unknown_options": True})(circle2circle.circle2circle)
app.command(rich_help_panel=_RUN)(verify.verify)
app.command(rich_help_panel=_RUN)(diff.diff)
app.command(rich_help_panel=_RUN)(bench.bench)
app.command(rich_help_panel=_RUN)(profile.profile)
app.command(rich_help_panel=_RUN)(check.check)
app.command(rich_help_panel=_LOOK)(inspect.inspect)
app.command(rich_help_panel=_LOOK)(explain.explain)
app.command(rich_help_panel=_LOOK)(trace.trace)
app.command(rich_help_panel=_LOOK)(rules.rules)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        show([f"circlefuse {__version__}"])
        raise Exit


@app.callback()
def _circlefuse(
    version: Annotated[
        bool, Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """A verifying optimizer for TFLite and Circle models."""


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or importing numpy sets a thread spinning on each core
    collect_seldom()
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()  # a closed one is None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with stoppable():
            app(prog_name="circlefuse")
    except CirclefuseError as error:
        sys.exit(complain(error))
