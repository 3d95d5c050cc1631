"""Looking inside the interpreter: at tensors other than the outputs, and at the shapes that it works out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from circlefuse.formats import read_model
from circlefuse.formats.files import open_source
from circlefuse.ir import Array, Model, Shape, Tensor
from circlefuse.ir.listing import tensors_of
from circlefuse.runtimes.litert import BUILTIN, BuiltinKernels, Xnnpack
from circlefuse.runtimes.runnable import Runnable, defined_ops
from circlefuse.runtimes.runtime import Call

Interpreting: TypeAlias = BuiltinKernels | Xnnpack
_Address: TypeAlias = tuple[int, int]
"""A subgraph's index in a file, and a tensor's in it."""


def capture(
    model: Runnable,
    calls: Sequence[Call],
    tensors: Iterable[Tensor],
    runtime: Interpreting = BUILTIN,
    summary: Callable[[Array], Array] = np.asarray,
) -> list[dict[Tensor, Array]]:
    """For each call, the values of those `tensors` that are in the graph it enters.

    `summary` is applied in the worker, so that less has to travel. XNNPACK shows only outputs.
    """
    watched = list(dict.fromkeys(tensors))
    runs = model.worker.call(_summarized, Watch.of(model, watched, runtime), calls, summary)
    return [{watched[place]: value for place, value in run.items()} for run in runs]


class Watch(NamedTuple):
    """Some tensors of a model, in a form that can go to the worker."""

    runtime: Interpreting
    path: str
    addresses: Sequence[_Address]
    subgraphs: dict[str | None, int]
    """Those that calls enter, by the signature's key."""
    has_inner_tensors: bool

    @classmethod
    def of(cls, model: Runnable, tensors: Sequence[Tensor], runtime: Interpreting = BUILTIN) -> Self:
        addresses, outputs = _addresses(model), {tensor for graph in model.model.graphs for tensor in graph.outputs}
        subgraphs = {None: 0} | {signature.key: signature.subgraph for signature in model.model.signatures}
        watched = [addresses[tensor] for tensor in tensors]
        return cls(runtime, model.path(runtime), watched, subgraphs, not outputs.issuperset(tensors))

    def runs(self, calls: Sequence[Call]) -> Iterator[Iterator[tuple[int, Array]]]:
        """For each call, the place and the value of each tensor in its graph. They must be read before the next."""
        session = self.runtime.open(self.path, experimental_preserve_all_tensors=self.has_inner_tensors)
        for call in calls:
            session.run(call)
            yield (
                (place, session.interpreter.get_tensor(index, subgraph))
                for place, (subgraph, index) in enumerate(self.addresses)
                if subgraph == self.subgraphs[call.signature]
            )


def _summarized(watch: Watch, calls: Sequence[Call], summary: Callable[[Array], Array]) -> list[dict[int, Array]]:
    return [{place: summary(value) for place, value in run} for run in watch.runs(calls)]


def shapes_after(model: Runnable, calls: Sequence[Call]) -> list[dict[Tensor, Shape]]:
    """For each call, the shape that it leaves every tensor in."""
    runs, addresses = model.worker.call(_shapes_after, model.path(BUILTIN), calls), _addresses(model)
    return [{tensor: run[address] for tensor, address in addresses.items() if address in run} for run in runs]


def _shapes_after(path: str, calls: Sequence[Call]) -> list[dict[_Address, Shape]]:
    session = BUILTIN.open(path)
    interpreter, shapes = session.interpreter, []
    for call in calls:
        session.run(call)
        shapes.append(
            {
                (subgraph, detail["index"]): tuple(detail["shape"].tolist())
                for subgraph in range(interpreter.num_subgraphs())
                for detail in interpreter.get_tensor_details(subgraph)
            }
        )
    return shapes


def planned_shapes(path: str) -> list[Shape | None]:
    """The output shapes that the kernels commit to before they see any input; None for the others."""
    interpreter = BUILTIN.open(path).interpreter
    interpreter.allocate_tensors()
    shapes: list[Shape | None] = []
    for detail in interpreter.get_output_details():
        try:
            shapes.append(interpreter.get_tensor(detail["index"]).shape)
        except ValueError:  # it has no memory yet, since its size depends on data
            shapes.append(None)
    return shapes


def _addresses(model: Runnable) -> dict[Tensor, _Address]:
    """Where each tensor is in the file that LiteRT is given."""
    if not defined_ops(model.model):
        return {tensor: address for tensor, address, _ in _listed(model.model)}
    # Spelling ops out adds and drops tensors, and keeps the names and the order of the others.
    written = {label: address for _, address, label in _listed(read_model(open_source(model.path(BUILTIN))))}
    return {tensor: written[label] for tensor, _, label in _listed(model.model) if label in written}


def _listed(model: Model) -> Iterable[tuple[Tensor, _Address, tuple[int, str, int]]]:
    for subgraph, graph in enumerate(model.graphs):
        namesakes = Counter[str]()
        for index, tensor in enumerate(graph._declared if model._source else tensors_of(graph, graph.nodes())):
            namesakes[tensor.name] += 1
            yield tensor, (subgraph, index), (subgraph, tensor.name, namesakes[tensor.name])
