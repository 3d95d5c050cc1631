"""Faults of ML Drift that take two ops."""

from collections.abc import Sequence
from typing import TypeAlias

from circlefuse.analysis.folded_pairs import differs_from_own_padding, is_folded_away, writes_infinity
from circlefuse.ir import Op, require
from circlefuse.ops import Concatenation, Pack, Pad, PadV2, Split, SplitV, Unpack
from circlefuse.rewrite import Patch
from circlefuse.rewrite.gates import Gate
from circlefuse.targets.gates.patched import PatchedGraph
from circlefuse.targets.gates.portability import NOT_PORTABLE
from circlefuse.targets.gpu_backends import DRIFT

_Join: TypeAlias = Concatenation | Pack
_Cut: TypeAlias = Split | SplitV | Unpack


class LostOutputGate(Gate):
    """ML Drift folds a pad, MUL or ADD into the op beside it, even if the tensor between them is an output."""

    def check(self, patch: Patch) -> None:
        graph = self.model.graphs[patch.subgraph]
        for tensor in filter(graph.exposed.__contains__, patch.touched()):
            if is_folded_away(tensor, PatchedGraph(graph, patch)):
                was_lost = is_folded_away(tensor, PatchedGraph(graph))
                require(was_lost, f"{NOT_PORTABLE}: {DRIFT.name} would fold the output {tensor.name} away")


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
        is_no_worse = _rejoins(changed, after) <= _rejoins(patch.leaving, before)
        require(is_no_worse, f"{NOT_PORTABLE}: {DRIFT.name} would take the joined parts of a split for the whole")


class FoldedPadGate(Gate):
    """ML Drift folds a pad into the op that reads it, even where that op pads with something else."""

    judges_forms = True

    def check(self, patch: Patch) -> None:
        graph = self.model.graphs[patch.subgraph]
        if folded := _folded_pads(patch.entering, PatchedGraph(graph, patch)):
            is_no_worse = folded <= _folded_pads(patch.leaving, PatchedGraph(graph))
            require(is_no_worse, f"{NOT_PORTABLE}: {DRIFT.name} would lose the value of a pad")


DRIFT_GATES = LostOutputGate, RejoinedSplitGate, FoldedPadGate


def _folded_pads(ops: Sequence[Op], graph: PatchedGraph) -> int:
    """How many pads, among these ops and those before them, ML Drift would get wrong with their readers."""
    pads = {pad for op in ops for pad in (op, *map(graph.producer, op.input_tensors)) if isinstance(pad, Pad | PadV2)}
    readers = ((pad, graph.users(pad.outputs[0])) for pad in pads)
    return sum(
        writes_infinity(pad, users) or (len(users) == 1 and differs_from_own_padding(pad, users[0], graph))
        for pad, users in readers
    )


def _rejoins(ops: Sequence[Op], graph: PatchedGraph) -> int:
    """How many joins, among these ops and the readers of these splits, put one split's parts together otherwise."""
    readers = (user for op in ops if isinstance(op, _Cut) for part in op.outputs for user in graph.users(part))
    return sum(_rearranges_split(op, graph) for op in {*ops, *readers} if isinstance(op, _Join))


def _rearranges_split(join: _Join, graph: PatchedGraph) -> bool:
    cut, *others = {graph.producer(part) for part in join.input_tensors}
    if others or not isinstance(cut, _Cut) or len(set(join.parts)) < max(len(join.parts), 2):
        return False
    return (join.parts, join.joined_axis, join.type.shape) != (cut.outputs, cut.cut_axis, cut.x.type.shape)
