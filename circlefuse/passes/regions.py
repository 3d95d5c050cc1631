"""Rewrites of groups of ops that are found in one sweep over the graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from circlefuse.ir import Graph, Op
from circlefuse.rewrite import Pass, Rewriter
from circlefuse.rewrite.gain import is_supported, require_supported
from circlefuse.rewrite.rewriter import Judge
from circlefuse.rewrite.trades import on_every_machine


@dataclass(frozen=True, eq=False)
class Regions(Pass):
    """Gives its rules each group that `find` yields as their `region`, with its first op as the root.

    It ends as the rules leave nothing of a group to be found again.
    """

    find: Callable[[Graph], Iterable[Sequence[Op]]]
    legalizes: bool = False
    """Only groups with an op that the target lacks are rewritten, and by force."""
    judge: Judge = require_supported

    repeats = True

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        judge = on_every_machine(self.judge, graph)
        for region in self.find(graph):
            if not self.legalizes or not all(is_supported(op, rewriter.target) for op in region):
                rewriter.apply(self.rules, region[0], graph, judge=judge, forced=self.legalizes, region=region)
