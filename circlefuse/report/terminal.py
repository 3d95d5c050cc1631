"""Text from a model stays text: no markup, no escape sequences, and no name that fills the screen."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from rich import box
from rich.table import Table
from rich.text import Text

from circlefuse.names import LONGEST_NAME, shortened

_T = TypeVar("_T")


def printable(text: str) -> str:
    """Control characters and bytes that are not UTF-8 become visible escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def with_short_names(text: str, longest: int = LONGEST_NAME) -> str:
    """A sentence with each word shortened that has more than `longest` characters."""
    return re.sub(r"\S+", lambda word: shortened(word[0]) if len(word[0]) > longest else word[0], text)


def plain(text: object, style: str = "") -> Text:
    """Text for the terminal, with long names shortened."""
    return whole(with_short_names(str(text)), style)


def whole(text: object, style: str = "") -> Text:
    """Text for the terminal that the reader needs all of, such as a path."""
    return Text(printable(str(text)), style)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    """The items that share a key, in the order of each group's first."""
    groups: dict[Hashable, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def without_numbers(text: str) -> str:
    """A key that is equal for the like names of a model's repeated layers."""
    return re.sub(r"\d+", "", text)


def table(*headers: str, numeric: int = 0) -> Table:
    """The last `numeric` columns are aligned right."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        result.add_column(header, justify="right" if index >= len(headers) - numeric else "left", overflow="fold")
    return result
