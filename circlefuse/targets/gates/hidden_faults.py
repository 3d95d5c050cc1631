"""Faults of ML Drift that the source gets away with, since their ops run on the CPU.

Any rewrite may bring them onto the GPU: one that removes a refused op joins two partitions, and one that shortens the
longest makes another the GPU's.
"""

from collections.abc import Sequence
from functools import cache, partial

from circlefuse.ir import Graph, Model, Op, Tensor, require
from circlefuse.rewrite import Patch
from circlefuse.rewrite.gates import Gate
from circlefuse.rewrite.target import as_shown
from circlefuse.targets.drift_faults import is_dequantized
from circlefuse.targets.drift_partition import Partition, is_refused, partition_of
from circlefuse.targets.gates.drift_pairs import PAIRING_OPS, folded_pads, rejoins
from circlefuse.targets.gates.portability import NOT_PORTABLE
from circlefuse.targets.gpu_backends import DRIFT
from circlefuse.targets.profile import Limit, objection


class Faults:
    """The ops that are beyond these limits, and the pairs that ML Drift gets wrong."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self._objection = cache(partial(objection, limits))
        self._is_refused = cache(is_refused)

    def reach_the_gpu(self, graph: Graph) -> bool:
        if not any(self._is_faulty(op) or isinstance(op, PAIRING_OPS) for op in graph.nodes()):
            return False
        partition = partition_of(graph, self._is_refused)
        ops = list(filter(partition.holds, graph.nodes()))
        if any(self._is_faulty(op) and self._is_faulty(_as_given(op, partition)) for op in ops):
            return True
        return bool(rejoins(ops, partition) or folded_pads(ops, partition))

    def are_exposed(self, source: Model, result: Model) -> bool:
        pairs = zip(source.graphs, result.graphs, strict=True)
        return any(self.reach_the_gpu(after) and not self.reach_the_gpu(before) for before, after in pairs)

    def _is_faulty(self, op: Op) -> bool:
        return self._objection(as_shown(op)) is not None


def _as_given(op: Op, partition: Partition) -> Op:
    """Integers that the CPU dequantizes come to the GPU as any other input."""
    outside = (tensor for tensor in op.input_tensors if is_dequantized(tensor) and not partition.producer(tensor))
    inputs = {tensor: Tensor(tensor.type) for tensor in outside}
    return op._renamed(inputs) if inputs else op


class HiddenFaultGate(Gate):
    """It works out the partition for each patch. So it is only for a run that has exposed a fault without it."""

    def __init__(self, model: Model, faults: Faults) -> None:
        super().__init__(model)
        self._faults = faults

    def check(self, patch: Patch) -> None:
        before = self.model.graphs[patch.subgraph]
        after = before._copy()
        patch.apply(after)
        require(
            patch.forced or not self._faults.reach_the_gpu(after) or self._faults.reach_the_gpu(before),
            f"{NOT_PORTABLE}: {DRIFT.name} would take over ops that it gets wrong, and that now run on the CPU",
        )
