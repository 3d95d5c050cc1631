"""Text from a model stays text: no markup, no escape sequences."""

from rich import box
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Control characters and bytes that are not UTF-8 become visible escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def table(*headers: str, numeric: int = 0) -> Table:
    """The last `numeric` columns are aligned right."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        result.add_column(header, justify="right" if index >= len(headers) - numeric else "left", overflow="fold")
    return result
