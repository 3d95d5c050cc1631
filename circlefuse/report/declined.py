"""The rewrites that nearly applied, on the terminal."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from circlefuse.report.terminal import plain
from circlefuse.rewrite import Declined


def render_declined(declined: Sequence[Declined]) -> Iterator[Text]:
    """Each op once, and under it first what a flag would allow."""
    by_op: dict[tuple[int, str], list[Declined]] = {}
    for entry in declined:
        by_op.setdefault((entry.subgraph, entry.op), []).append(entry)
    for (subgraph, op), entries in by_op.items():
        yield plain(f"{op} (subgraph {subgraph})" if subgraph else op, "bold")
        for entry in sorted(entries, key=lambda entry: entry.flag is None):
            flag = f" [{entry.flag}]" if entry.flag else ""
            yield plain(f"    {entry.rule}: {entry.reason}") + plain(flag, "green")
    if not declined:
        yield plain("No rewrite was declined.")
