"""What is known of a tensor before the model runs, and what follows for the results of one op."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from circlefuse.analysis.shape_values import MOST_ELEMENTS, ShapeValues, reads_only_shape
from circlefuse.ir import DYNAMIC, Const, Decline, Graph, Model, Op, Tensor, TensorType
from circlefuse.ops.shapes import inferred_types, sharpened
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.observing import planned_shapes
from circlefuse.runtimes.runnable import stage
from circlefuse.runtimes.runtime import Call
from circlefuse.runtimes.worker import RunError, Worker


class Fact(NamedTuple):
    type: TensorType
    value: Const | None = None
    as_declared: bool = True
    """Everything upstream is within what the file declares, so what it says of this tensor still holds."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Fact":
        """For a tensor that no op writes."""
        if not isinstance(tensor, Const) or tensor.source is None:
            return cls(tensor.type, tensor if isinstance(tensor, Const) else None)
        is_readable = tensor.type.size <= MOST_ELEMENTS and not tensor.storage.is_packed
        return cls(tensor.type, Const.from_raw(tensor.raw) if is_readable and tensor.storage.type.dtype.numpy else None)

    @property
    def key(self) -> Hashable:
        """Equal for facts that say the same."""
        value = self.value
        is_small = value is not None and value._blob is not None and value.type.size <= MOST_ELEMENTS
        return self.type, bytes(value._blob) if value and value._blob and is_small else value, self.as_declared

    def joined(self, other: "Fact") -> "Fact":
        """What holds in both cases."""
        if self.key == other.key:
            return self
        a, b = self.type, other.type
        if a.ranked and b.ranked and a.rank == b.rank:
            type = a.with_shape(tuple(x if x == y else DYNAMIC for x, y in zip(a.shape, b.shape, strict=True)))
        else:
            type = a._unranked()
        return Fact(type, None, self.as_declared and other.as_declared)


class Oracle:
    """Works out an op's results: by inference if it is typed, and else by showing it alone to the interpreter."""

    def __init__(self, model: Model, worker: Worker) -> None:
        self._format = model.format
        self._worker = worker
        self._answers: dict[Hashable, list[Fact]] = {}

    def results(self, op: Op, operands: Sequence[Fact | None]) -> list[Fact]:
        """Raises one of `ILL_FORMED` if the op cannot take such operands."""
        if not op.outputs:
            return []
        question = op, *(fact and fact.key for fact in operands)
        if question not in self._answers:
            self._answers[question] = self._work_out(op, operands)
        return self._answers[question]

    def _work_out(self, op: Op, operands: Sequence[Fact | None]) -> list[Fact]:
        facts = [fact for fact in operands if fact is not None]
        stand_ins = [
            None if fact is None else tensor if isinstance(tensor, Tensor) and tensor.is_variable else _stand_in(fact)
            for tensor, fact in zip(op.inputs, operands, strict=True)
        ]
        alone = op._rewired(stand_ins, op.outputs)
        shaped = zip(inferred_types(alone) or self._planned(alone), op.types, strict=True)
        types = [sharpened(known, declared._unranked()) for known, declared in shaped]
        values = self._values(op._rewired(stand_ins, tuple(map(Tensor, types))))
        as_declared = all(fact.as_declared for fact in facts)
        results = []
        for tensor, inferred, value in zip(op.outputs, types, values, strict=True):
            known = inferred if value is None else value.type
            type = sharpened(known, tensor.type if as_declared else tensor.type._unranked())
            results.append(Fact(type, value, as_declared))
        return results

    def _planned(self, op: Op) -> list[TensorType]:
        unknown = [type._unranked() for type in op.types]
        operands = [tensor.type for tensor in op.input_tensors]
        if not all(type.is_static for type in operands) or not all(type.dtype.numpy for type in op.types):
            return unknown
        try:
            shapes = self._worker.call(planned_shapes, self._staged(op))
        except RunError:
            return unknown
        # A kernel that leaves its result as it finds it has said nothing.
        return [
            type.with_shape(shape) if shape is not None and (shape or not (type.shape or op.has_effect)) else nothing
            for type, shape, nothing in zip(op.types, shapes, unknown, strict=True)
        ]

    def _values(self, op: Op) -> Sequence[Const | None]:
        """The interpreter is asked last, since a loop comes here on every turn."""
        is_computable = _is_computable(op)
        if is_computable or reads_only_shape(op):
            with suppress(Decline):
                return [Const.from_raw(result.known()) for result in ShapeValues().results(op)]
        if is_computable:
            with suppress(RunError):
                arrays = self._worker.call(BUILTIN.run, self._staged(op), [Call(None, {})])[0]
                return [Const.from_raw(array, type.quant) for array, type in zip(arrays, op.types, strict=True)]
        return [None] * len(op.outputs)

    def _staged(self, op: Op) -> str:
        results = tuple(Tensor(type.with_shape(())) for type in op.types)
        inputs = [t for t in dict.fromkeys(op.computed_tensors) if not t.is_variable]
        model = Model([Graph(inputs, results, [op._rewired(op.inputs, results)])], self._format)
        return stage(model, BUILTIN.format, "op", self._worker)


def _stand_in(fact: Fact) -> Tensor:
    return Tensor(fact.type) if fact.value is None else fact.value


def _is_computable(op: Op) -> bool:
    operands = op.input_tensors
    return (
        not op.has_effect
        and all(isinstance(tensor, Const) and tensor.type.size <= MOST_ELEMENTS for tensor in operands)
        and all(type.dtype.numpy is not None and type.size <= MOST_ELEMENTS for type in op.types)
    )
