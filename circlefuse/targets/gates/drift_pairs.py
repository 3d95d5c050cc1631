"""Faults of ML Drift that take two ops."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial

from circlefuse.analysis.folded_pairs import chained_to, is_foldable, is_folded_away, passes_folding_on
from circlefuse.ir import Decline, Graph, Model, Op, Tensor
from circlefuse.rewrite import Patch
from circlefuse.rewrite.gates import Gate
from circlefuse.targets.drift_pairs import PAIRS, Pair
from circlefuse.targets.drift_partition import Partition, is_refused
from circlefuse.targets.gates.patched import PatchedGraph
from circlefuse.targets.gates.portability import NOT_PORTABLE
from circlefuse.targets.gpu_backends import DRIFT

_FARTHEST = 256  # ops to look at between a tensor and its reader, so that rewriting stays linear


class LostOutputGate(Gate):
    """ML Drift folds a pad, MUL or ADD into the op beside it, even if the app or an op on the CPU reads the tensor.

    It looks only near the patch, so it does not ask which partition the GPU would get.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._is_refused = cache(is_refused)

    def check(self, patch: Patch) -> None:
        graph = self.model.graphs[patch.subgraph]
        if patch.only_reweights and _stands_alone(patch.entering[0], graph):
            return
        near = chained_to(patch.touched(), graph)
        if lost := self._lost(near, PatchedGraph(graph, patch)):
            before = self._lost(near, PatchedGraph(graph))
            for tensor in (tensor for tensor in lost if tensor not in before):
                if tensor in graph.exposed:
                    raise Decline(f"{NOT_PORTABLE}: {DRIFT.name} would fold the output {tensor.name} away")
                if len(lost) > len(before):  # else it has only taken another's place
                    raise Decline(f"{NOT_PORTABLE}: {DRIFT.name} would fold {tensor.name} away, which the CPU reads")

    def _lost(self, tensors: Iterable[Tensor], graph: PatchedGraph) -> Collection[Tensor]:
        return {tensor: None for tensor in tensors if self._is_lost(tensor, graph)}

    def _is_lost(self, tensor: Tensor, graph: PatchedGraph) -> bool:
        is_shared = len(graph.users(tensor)) + (tensor in graph.graph.exposed) > 1
        if not (is_shared and is_foldable(tensor, graph) and (writer := graph.producer(tensor))):
            return False
        return is_folded_away(tensor, Partition(graph, cache(partial(self._runs_with, writer, graph))))

    def _runs_with(self, writer: Op, graph: PatchedGraph, op: Op) -> bool:
        """Whether the GPU takes `op`, and all that it waits for since `writer`."""
        start, needed = graph.position(writer), [op]
        seen = {op}
        for each in needed:
            if self._is_refused(each):
                return False
            for source in map(graph.producer, each.computed_tensors):
                if source and source not in seen and len(seen) < _FARTHEST and graph.position(source) > start:
                    seen.add(source)
                    needed.append(source)
        return True


class PairGate(Gate):
    """A patch must leave no more of the pairs that ML Drift gets wrong than it takes out."""

    judges_forms = True

    def __init__(self, model: Model, pairs: Sequence[Pair]) -> None:
        super().__init__(model)
        self._pairs = pairs

    def check(self, patch: Patch) -> None:
        graph = self.model.graphs[patch.subgraph]
        after = PatchedGraph(graph, patch)
        for count, mistake in self._pairs:
            if (made := count(patch.entering, after)) and made > count(patch.leaving, PatchedGraph(graph)):
                raise Decline(f"{NOT_PORTABLE}: {DRIFT.name} would {mistake}")


DRIFT_GATES = LostOutputGate, partial(PairGate, pairs=PAIRS)


def _stands_alone(layer: Op, graph: Graph) -> bool:
    """Whether a layer that a patch reweights makes no new pair: it had its input to itself, and nothing folds back."""
    has_siblings = any(len(graph.users(x)) > 1 for x in layer.computed_tensors)
    return not (has_siblings or any(map(passes_folding_on, graph.users(layer.outputs[0]))))
