"""Reading a model's inner tensors on a runtime that shows only outputs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from circlefuse.ir import Array, Model, Tensor
from circlefuse.ir.sealed import assign
from circlefuse.runtimes.runnable import stage
from circlefuse.runtimes.runtime import Call, Runtime
from circlefuse.runtimes.worker import Worker


class WatchAsOutputs(NamedTuple):
    """Like a `Watch`, but it runs a copy of the model in which the tensors are outputs.

    That keeps the runtime from fusing ops and reusing memory, which may hide a fault. So the model's own outputs are
    taken from a run of the model as it is.
    """

    runtime: Runtime
    path: str
    exposing_path: str
    positions: Sequence[int]
    """Of the tensors, among the model's outputs followed by the copy's."""

    @classmethod
    def of(cls, model: Model, tensors: Sequence[Tensor], runtime: Runtime, worker: Worker) -> Self:
        outputs = model.graphs[0].outputs
        exposed = tuple(dict.fromkeys([*outputs, *tensors]))
        graphs = model._copy().graphs
        assign(graphs[0], outputs=exposed, exposed=frozenset(exposed))
        exposing = Model(graphs, model.format)  # without signatures, or metadata that plans its memory
        positions = {tensor: i for i, tensor in reversed(list(enumerate([*outputs, *exposed])))}
        paths = stage(model, runtime.format, "whole", worker), stage(exposing, runtime.format, "exposing", worker)
        return cls(runtime, *paths, [positions[tensor] for tensor in tensors])

    def runs(self, calls: Sequence[Call]) -> Iterator[Iterable[tuple[int, Array]]]:
        outputs = self.runtime.run(self.path, calls)
        session = self.runtime.open(self.exposing_path)
        for call, own in zip(calls, outputs, strict=True):
            both = [*own, *session.run(call)]
            yield enumerate([both[position] for position in self.positions])
