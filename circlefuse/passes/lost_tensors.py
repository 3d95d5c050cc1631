"""Keeps the tensors that a GPU's partition hands to the CPU or the app."""

from collections.abc import Mapping
from dataclasses import dataclass

from circlefuse.ir import Graph, Op, Tensor
from circlefuse.rewrite import Pass, Rewriter, Tag
from circlefuse.rules.expansions.pairs import copy_for_the_cpu
from circlefuse.targets.drift_partition import lost_tensors
from circlefuse.targets.gates.drift_pairs import LostOutputGate
from circlefuse.targets.profile import Profile


@dataclass(frozen=True, eq=False)
class LostTensors(Pass):
    """Does what `LostOutputGate` cannot: any rewrite, however far away, may move the border or pick another partition.

    A graph that lost as many tensors in the source is left alone, unless the target mends the faults of a GPU.
    """

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        target = rewriter.target
        if LostOutputGate not in target.gates or not (lost := lost_tensors(graph)):
            return
        mends_source = isinstance(target, Profile) and Tag.AVOIDS_GPU_FAULTS in target.wants
        if mends_source or len(lost) > len(lost_tensors(rewriter._source.graphs[rewriter._indices[graph]])):
            while self._copy(lost, graph, rewriter):
                lost = lost_tensors(graph)

    def _copy(self, lost: Mapping[Tensor, Op], graph: Graph, rewriter: Rewriter) -> int:
        """How many it has copied. A pair that shares an op with one of theirs is left for the next round."""
        pairs = [(writer, reader) for tensor, reader in lost.items() if (writer := graph.producer(tensor))]
        return sum(
            bool(rewriter.apply(self.rules, op, graph, reader=reader)) for op, reader in pairs if reader in graph
        )


LOST_TENSORS = LostTensors("partition", (copy_for_the_cpu,))
