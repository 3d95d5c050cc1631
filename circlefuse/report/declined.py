"""The rewrites that nearly applied, on the terminal."""

from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter

from rich.text import Text

from circlefuse.names import shortened
from circlefuse.report.terminal import grouped, plain, without_numbers
from circlefuse.rewrite import Declined


def render_declined(declined: Sequence[Declined]) -> Iterator[Text]:
    """Each op once, and under it first what a flag would allow. Ops with like answers are shown as one."""
    by_op = grouped(declined, lambda entry: (entry.subgraph, entry.op))
    for entries, *others in grouped(by_op, _answers):
        subgraph = f" (subgraph {entries[0].subgraph})" if entries[0].subgraph else ""
        more = f" and {len(others):,} more like it" if others else ""
        yield plain(shortened(entries[0].op) + subgraph, "bold") + plain(more, "not bold")
        for alike in grouped(sorted(entries, key=lambda entry: entry.flag is None), attrgetter("reason", "flag")):
            rules, flag = ", ".join(entry.rule for entry in alike), f" [{alike[0].flag}]" if alike[0].flag else ""
            yield plain(f"    {rules}: {alike[0].reason}") + plain(flag, "green")
    if not declined:
        yield plain("No rewrite was declined.")


def _answers(entries: Sequence[Declined]) -> Hashable:
    """What was said about an op, less the op's name and the numbers that count layers."""
    return tuple((entry.rule, without_numbers(entry.reason.replace(entry.op, "")), entry.flag) for entry in entries)
