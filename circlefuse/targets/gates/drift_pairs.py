"""Faults of ML Drift that take two ops."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial
from typing import TypeAlias

from circlefuse.analysis.folded_pairs import (
    Edges,
    chained_to,
    differs_from_own_padding,
    is_foldable,
    is_folded_away,
    passes_folding_on,
    writes_infinity,
)
from circlefuse.ir import Const, Decline, Graph, Model, Op, Tensor, require
from circlefuse.ops import Concatenation, Pack, Pad, PadV2, Split, SplitV, Unpack
from circlefuse.rewrite import Patch
from circlefuse.rewrite.gates import Gate
from circlefuse.targets.drift_partition import Partition, is_refused
from circlefuse.targets.gates.patched import PatchedGraph
from circlefuse.targets.gates.portability import NOT_PORTABLE
from circlefuse.targets.gpu_backends import DRIFT

_Join: TypeAlias = Concatenation | Pack
_Cut: TypeAlias = Split | SplitV | Unpack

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
            for source in (graph.producer(t) for t in each.input_tensors if not isinstance(t, Const)):
                if source and source not in seen and len(seen) < _FARTHEST and graph.position(source) > start:
                    seen.add(source)
                    needed.append(source)
        return True


class RejoinedSplitGate(Gate):
    """ML Drift takes any join of one split's parts for the whole, whatever their order or the axis."""

    judges_forms = True

    def check(self, patch: Patch) -> None:
        changed = patch.entering
        if not any(isinstance(op, (_Join, _Cut)) for op in changed):
            return
        graph = self.model.graphs[patch.subgraph]
        before = PatchedGraph(graph)
        after = PatchedGraph(graph, patch)
        is_no_worse = rejoins(changed, after) <= rejoins(patch.leaving, before)
        require(is_no_worse, f"{NOT_PORTABLE}: {DRIFT.name} would take the joined parts of a split for the whole")


class FoldedPadGate(Gate):
    """ML Drift folds a pad into the op that reads it, even where that op pads with something else."""

    judges_forms = True

    def check(self, patch: Patch) -> None:
        graph = self.model.graphs[patch.subgraph]
        if folded := folded_pads(patch.entering, PatchedGraph(graph, patch)):
            is_no_worse = folded <= folded_pads(patch.leaving, PatchedGraph(graph))
            require(is_no_worse, f"{NOT_PORTABLE}: {DRIFT.name} would lose the value of a pad")


DRIFT_GATES = LostOutputGate, RejoinedSplitGate, FoldedPadGate
PAIRING_OPS = Pad, PadV2, Split, SplitV, Unpack
"""Each pair that `folded_pads` and `rejoins` count holds one of these."""


def _stands_alone(layer: Op, graph: Graph) -> bool:
    """Whether a layer that a patch reweights makes no new pair: it had its input to itself, and nothing folds back."""
    has_siblings = len(graph.users(layer.input_tensors[0])) > 1
    return not (has_siblings or any(map(passes_folding_on, graph.users(layer.outputs[0]))))


def folded_pads(ops: Sequence[Op], graph: Edges) -> int:
    """How many pads, among these ops and those before them, ML Drift would get wrong with their readers."""
    pads = {pad for op in ops for pad in (op, *map(graph.producer, op.input_tensors)) if isinstance(pad, Pad | PadV2)}
    readers = ((pad, graph.users(pad.outputs[0])) for pad in pads)
    return sum(
        writes_infinity(pad, users) or (len(users) == 1 and differs_from_own_padding(pad, next(iter(users)), graph))
        for pad, users in readers
    )


def rejoins(ops: Sequence[Op], graph: Edges) -> int:
    """How many joins, among these ops and the readers of these splits, put one split's parts together otherwise."""
    readers = (user for op in ops if isinstance(op, _Cut) for part in op.outputs for user in graph.users(part))
    return sum(_rearranges_split(op, graph) for op in {*ops, *readers} if isinstance(op, _Join))


def _rearranges_split(join: _Join, graph: Edges) -> bool:
    cut, *others = {graph.producer(part) for part in join.input_tensors}
    if others or not isinstance(cut, _Cut) or len(set(join.parts)) < max(len(join.parts), 2):
        return False
    return (join.parts, join.joined_axis, join.type.shape) != (cut.outputs, cut.cut_axis, cut.x.type.shape)
