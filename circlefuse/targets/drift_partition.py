"""The part of a graph that ML Drift runs, and the tensors that it loses at the border."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from circlefuse.analysis.folded_pairs import Edges, is_foldable, is_folded_away
from circlefuse.ir import INT8, Decode, Graph, Op, Tensor
from circlefuse.rewrite.target import as_shown
from circlefuse.targets.drift_faults import is_half_constant
from circlefuse.targets.gpu_backends import DRIFT
from circlefuse.targets.profile import objection


@dataclass(frozen=True)
class Partition:
    """A graph as the GPU sees it: without the ops that run on the CPU."""

    graph: Edges
    holds: Callable[[Op], bool]

    def producer(self, tensor: Tensor) -> Op | None:
        op = self.graph.producer(tensor)
        return op if op and self.holds(op) else None

    def users(self, tensor: Tensor) -> list[Op]:
        return list(filter(self.holds, self.graph.users(tensor)))


def is_refused(op: Op) -> bool:
    if isinstance(op, Decode) and op.kind == "DEQUANTIZE" and op.stored.type.dtype is INT8:
        return False  # that of weights is taken in any version
    return objection(DRIFT.refuses, as_shown(op)) is not None


def losing_pairs(graph: Graph) -> list[tuple[Op, Op]]:
    """The writer and the reader on the GPU of each tensor that is folded away, though the app or the CPU reads it."""
    results = ((op, tensor) for op in graph.nodes() for tensor in op.outputs)
    shared = [(op, tensor) for op, tensor in results if len(graph.users(tensor)) + (tensor in graph.exposed) > 1]
    if not any(is_foldable(tensor, graph) for _, tensor in shared):
        return []
    partition = partition_of(graph)
    return [(op, partition.users(tensor)[0]) for op, tensor in shared if is_folded_away(tensor, partition)]


def partition_of(graph: Graph, is_refused: Callable[[Op], bool] = is_refused) -> Partition:
    """LiteRT has the GPU and the CPU take turns, each with all the ops that are ready. The GPU gets its longest turn.

    The first op says who begins. Unless the GPU runs all of a graph, it is not given the DEQUANTIZE of a float16.
    """
    nodes = graph.nodes()
    if not (refused := set(filter(is_refused, nodes))):
        return Partition(graph, graph.__contains__)
    refused.update(op for op in nodes if isinstance(op, Decode) and is_half_constant(op.outputs[0]))
    turns: dict[Op, int] = {}  # the odd ones are the CPU's
    first = last_effect = int(nodes[0] in refused)
    for op in nodes:
        ready = max([last_effect if op.has_effect else first, *(turns[pred] for pred in graph.preds(op))])
        turns[op] = ready + (ready % 2 != (op in refused))
        if op.has_effect:
            last_effect = turns[op]
    sizes = Counter(turn for op, turn in turns.items() if op not in refused)
    longest = max(sorted(sizes), key=sizes.__getitem__, default=None)
    return Partition(graph, lambda op: turns[op] == longest)
