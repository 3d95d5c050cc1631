"""Gates for LiteRT's faults with tensors that share memory."""

from collections import Counter
from collections.abc import Iterator

from circlefuse.ir import Decline, Model, Op, Tensor, require
from circlefuse.ops import Arithmetic, Reshaping, Softmax
from circlefuse.rewrite.gates.gate import Gate
from circlefuse.rewrite.patch import Patch
from circlefuse.targets.gates.patched import PatchedGraph

_LONGEST = 8


class SingleReadGate(Gate):
    """XNNPACK crashes on an op that takes a variable's value as two of its operands."""

    judges_forms = True

    def check(self, patch: Patch) -> None:
        graph = self.model.graphs[patch.subgraph]
        for op in patch.entering:
            operands = op.input_tensors
            if len(set(operands)) < len(operands):
                for tensor, count in Counter(operands).items():
                    if count > 1 and (producer := graph.producer(tensor)) and producer.kind == "READ_VARIABLE":
                        raise Decline(f"XNNPACK would crash on an op that reads {tensor.name} twice")


class OverwritingGate(Gate):
    """The memory planner can give wrong numbers and no error.

    It lets a RESHAPE share its input's memory, and arithmetic overwrite an operand that nothing else reads. It counts
    readers only at the two ends of such a chain. So if a tensor in the middle has a later reader, and also reaches
    arithmetic through a RESHAPE, that reader sees the overwritten values.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._has_reshapes = any(isinstance(op, Reshaping) for op in model.ops())

    def check(self, patch: Patch) -> None:
        self._has_reshapes |= any(isinstance(op, Reshaping) for op in patch.new)
        if not self._has_reshapes:
            return
        graph = self.model.graphs[patch.subgraph]
        before, after = _View(graph), _View(graph, patch)
        for tensor in (shared for start in patch.touched() for shared in after.reshaped_from(start)):
            if after.is_overwritten(tensor):
                require(before.is_overwritten(tensor), f"LiteRT would overwrite {tensor.name} before its last reader")


def _overwrites(op: Op | None) -> bool:
    return isinstance(op, Arithmetic | Softmax) or (op is not None and op.kind == "DYNAMIC_UPDATE_SLICE")


class _View(PatchedGraph):
    """Which tensors share memory in it."""

    def reshaped_from(self, tensor: Tensor) -> Iterator[Tensor]:
        """`tensor`, and those that it is a reshape of."""
        for _ in range(_LONGEST):
            yield tensor
            producer = self.producer(tensor)
            if not isinstance(producer, Reshaping) or not isinstance(producer.x, Tensor):
                return
            tensor = producer.x

    def is_overwritten(self, tensor: Tensor) -> bool:
        producer = self.producer(tensor)
        if not (isinstance(producer, Reshaping) or _overwrites(producer)) or tensor in self.graph.exposed:
            return False
        readers = self.users(tensor)
        return len(readers) > 1 and any(
            isinstance(other, Reshaping) or self.position(other) >= self.position(writer)
            for reader in readers
            for writer in self._writers_behind(reader, _LONGEST)
            for other in readers
            if other is not reader
        )

    def _writers_behind(self, op: Op, depth: int) -> Iterator[Op]:
        if isinstance(op, Reshaping) and depth and (result := op.outputs[0]) not in self.graph.exposed:
            readers = self.users(result)
            for reader in readers:
                is_sole = len(readers) == 1 and reader.input_tensors.count(result) == 1
                if is_sole and _overwrites(reader) and reader.type.size == result.type.size:
                    yield from () if reader.outputs[0] in self.graph.exposed else (reader,)
                yield from self._writers_behind(reader, depth - 1)
