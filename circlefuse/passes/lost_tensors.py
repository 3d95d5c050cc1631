"""Keeps the tensors that a GPU's partition hands to the CPU or the app."""

from collections.abc import Sequence
from dataclasses import dataclass

from circlefuse.ir import Graph, Op
from circlefuse.rewrite import Pass, Rewriter, Tag
from circlefuse.rules.expansions.pairs import copy_for_the_cpu
from circlefuse.targets.drift_partition import losing_pairs
from circlefuse.targets.gates.drift_pairs import LostOutputGate
from circlefuse.targets.profile import Profile


@dataclass(frozen=True, eq=False)
class LostTensors(Pass):
    """Does what `LostOutputGate` cannot: any rewrite, however far away, may move the border or pick another partition.

    A pair that the source had on the GPU stays, unless the target mends such faults. But it must be the same two ops:
    not every chain that may fold does, so the source may have been right with others.
    """

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        target = rewriter.target
        if LostOutputGate not in target.gates or not losing_pairs(graph):
            return
        mends_source = isinstance(target, Profile) and Tag.AVOIDS_GPU_FAULTS in target.wants
        staying = set() if mends_source else set(losing_pairs(rewriter._source.graphs[rewriter._indices[graph]]))
        while self._part([pair for pair in losing_pairs(graph) if pair not in staying], graph, rewriter):
            pass

    def _part(self, pairs: Sequence[tuple[Op, Op]], graph: Graph, rewriter: Rewriter) -> bool:
        """Whether it has parted any. A pair that has lost an op to another's patch is left for the next round."""
        patches = [rewriter.apply(self.rules, op, graph, reader=reader) for op, reader in pairs if reader in graph]
        return any(patches)


LOST_TENSORS = LostTensors("partition", (copy_for_the_cpu,))
