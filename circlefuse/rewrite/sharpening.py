"""Learning more of dynamic shapes as rewrites make operands known."""

from operator import attrgetter

from circlefuse.ir import Graph, Op
from circlefuse.ops.shapes import sharpen_types
from circlefuse.rewrite.patch import Patch


class Sharpener:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._is_needed = not all(map(attrgetter("type.is_static"), graph.results()))
        self.pending: set[Op] = set(graph.nodes() if self._is_needed else ())
        """The ops that have not been inferred from their operands as those now are."""

    def sharpen(self, op: Op) -> bool:
        """Returns whether anything was learned."""
        self.pending.remove(op)
        if has_learned := sharpen_types(op):
            self.pending.update(self._graph.succs(op))
        return has_learned

    def commit(self, patch: Patch) -> None:
        if self._is_needed:
            self.pending.difference_update(patch.old, patch.rewired)
            self.pending.update(patch.new, patch.rewired.values())
