"""How commands and their options are declared: click, with the help in sections."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeAlias

import click

Function: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[Function], Function]


class _Option(click.Option):
    def __init__(self, *arguments: Any, section: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(parameter.section if isinstance(parameter, _Option) else "Options", []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def command(short_help: str, **context: Any) -> Callable[[Function], click.Command]:
    return click.command(cls=_Command, short_help=short_help, context_settings=context)


def path_argument(name: str, metavar: str, **settings: Any) -> Decorator:
    """The API looks at paths itself, and says in one line what is wrong with one."""
    return click.argument(name, metavar=metavar, type=Path, **settings)


def option(names: str, metavar: str | None, help: str, section: str = "Options", **settings: Any) -> Decorator:
    """Without a `metavar`, it is a flag."""
    form: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
    return click.option(*names.split(), cls=_Option, help=help, section=section, **form, **settings)


def together(*decorators: Decorator) -> Decorator:
    return lambda function: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)
