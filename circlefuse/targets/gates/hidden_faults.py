"""Faults of ML Drift that the source gets away with, since their ops run on the CPU.

Any rewrite may bring them onto the GPU: one that removes a refused op joins two partitions, and one that shortens the
longest makes another the GPU's.
"""

from collections.abc import Sequence
from functools import cache, partial

from circlefuse.ir import Decline, Decode, Graph, Model, Op, Tensor
from circlefuse.rewrite import Patch
from circlefuse.rewrite.gates import Gate
from circlefuse.rewrite.target import as_shown
from circlefuse.targets.drift_faults import is_dequantized
from circlefuse.targets.drift_pairs import PAIRS, may_pair
from circlefuse.targets.drift_partition import Partition, is_refused, partition_of
from circlefuse.targets.gates.portability import NOT_PORTABLE
from circlefuse.targets.gpu_backends import DRIFT
from circlefuse.targets.profile import Limit, objection


class Faults:
    """The ops that are beyond these limits, and the pairs that ML Drift gets wrong."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self._objection = cache(partial(objection, limits))
        self._is_refused = cache(is_refused)

    def on_the_gpu(self, graph: Graph) -> set[str]:
        """What would go wrong in ML Drift's partition."""
        if not any(self._fault(op) or may_pair(op) for op in graph.nodes()):
            return set()
        partition = partition_of(graph, self._is_refused)
        ops = list(filter(partition.holds, graph.nodes()))
        # A DEQUANTIZE that fails does so wherever its reader runs, though the limits blame the reader.
        readers = [reader for op in ops if isinstance(op, Decode) for reader in graph.succs(op)]
        faults = {self._fault(_as_given(op, partition)) for op in (*ops, *readers) if self._fault(op)}
        return set(filter(None, faults)) | {mistake for count, mistake in PAIRS if count(ops, partition)}

    def exposed(self, before: Graph, after: Graph) -> set[str]:
        """The kinds of fault that are new on the GPU. One that was there before may have been harmless."""
        faults = self.on_the_gpu(after)
        return faults and faults - self.on_the_gpu(before)

    def _fault(self, op: Op) -> str | None:
        reason = self._objection(as_shown(op))
        return reason and f"take over a {op.kind} that it gets wrong, since {reason}"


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
        if not patch.forced and (faults := self._faults.exposed(before, after)):
            raise Decline(f"{NOT_PORTABLE}: {DRIFT.name} would then {min(faults)}")
