"""The entry point: the list of commands, and the one place where errors become exit statuses."""

import gc
import io
import os
import sys

import click

from circlefuse import __version__
from circlefuse.cli import bench, circle2circle, convert, diff, edit, explain, inspect, optimize, rules, trace, verify
from circlefuse.cli.console import complain
from circlefuse.cli.signals import stoppable
from circlefuse.errors import CirclefuseError

_COMMANDS = (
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
    circle2circle.circle2circle,
)


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_InOrder, commands=_COMMANDS, context_settings={"max_content_width": 120})
@click.version_option(__version__, message="circlefuse %(version)s")
def _circlefuse() -> None:
    """A verifying optimizer for TFLite and Circle models."""


def main() -> None:
    gc.disable()  # a command makes next to no cycles, and a large graph would be walked again and again
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or importing numpy sets a thread spinning on each core
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with stoppable():
            _circlefuse(prog_name="circlefuse")
    except CirclefuseError as error:
        sys.exit(complain(error))
    finally:
        gc.freeze()  # or the exit walks it all once more
