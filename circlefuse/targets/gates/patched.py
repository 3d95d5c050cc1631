"""A look at the graph that a patch would leave."""

from circlefuse.ir import Graph, Op, Tensor
from circlefuse.ir.graph import Position
from circlefuse.rewrite.patch import Patch

_WIDEST = 64  # looking at more readers for each patch would make rewriting quadratic


class PatchedGraph:
    """A graph as it would be after a patch, or as it is without one."""

    def __init__(self, graph: Graph, patch: Patch | None = None) -> None:
        self.graph = graph
        self._old = set(patch.leaving if patch else ())
        self._new = new = patch.placed(graph) if patch else {}
        self._producers = {tensor: op for op in new for tensor in op.outputs}
        self._readers: dict[Tensor, list[Op]] = {}
        for op in new:
            for tensor in dict.fromkeys(op.input_tensors):
                self._readers.setdefault(tensor, []).append(op)

    def producer(self, tensor: Tensor) -> Op | None:
        producer = self.graph.producer(tensor)
        return self._producers.get(tensor, None if producer in self._old else producer)

    def users(self, tensor: Tensor) -> list[Op]:
        """None are given for a tensor that has very many."""
        users, added = self.graph.users(tensor), self._readers.get(tensor, [])
        return [] if len(users) + len(added) > _WIDEST else [*(op for op in users if op not in self._old), *added]

    def position(self, op: Op) -> Position:
        return self._new.get(op) or self.graph.position(op)
