"""The option `--limit`, which every command that reads a model takes."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from circlefuse.cli.options import names
from circlefuse.errors import UsageError
from circlefuse.limits import Limits, limited

_HELP = "Change a limit: {}. Memory is in GiB, and time in seconds.".format(
    ", ".join(f"{name}={value}" for name, value in Limits()._asdict().items())
)
_Option = Annotated[list[str] | None, typer.Option("--limit", metavar="NAME=VALUE", help=_HELP)]


def with_limits(command: Callable[..., None]) -> Callable[..., None]:
    """The command with one more option, run under the limits that it gives."""

    @wraps(command)
    def run(*, limit: list[str] | None = None, **arguments: Any) -> None:
        with limited(**dict(map(_parsed, names(limit)))):
            command(**arguments)

    signature = inspect.signature(command)
    option = inspect.Parameter("limit", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_Option)
    vars(run)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), option])
    run.__annotations__ = {**command.__annotations__, "limit": _Option}
    return run


def _parsed(setting: str) -> tuple[str, float]:
    name, _, value = setting.partition("=")
    try:
        return name.strip().lower(), float(value)
    except ValueError:
        raise UsageError(f"--limit takes a name and a number, such as time=600, not {setting!r}") from None
