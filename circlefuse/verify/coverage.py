"""Which ops a comparison of whole models says something about.

It says nothing of a branch that the probes may not take, or of an output that is constant or NaN on them.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from circlefuse.ir import Array, Graph, Model, Op, SourceOp, Tensor
from circlefuse.ir.origin import sources_of
from circlefuse.ops import Composite
from circlefuse.verify import tolerance
from circlefuse.verify.models import Trial


def unwitnessed(source: Model, trials: Iterable[Trial]) -> set[SourceOp]:
    """The source ops that no telling output is known to depend on."""
    seen: set[Op] = set()
    for graph, tensor in {port: None for trial in trials for port in _telling_outputs(source, trial)}:
        _add_upstream(graph, tensor, seen)
    return set(sources_of(op.origin for op in source.compute_ops() if op not in seen))


def _telling_outputs(source: Model, trial: Trial) -> Iterator[tuple[Graph, Tensor]]:
    entries: dict[str | None, tuple[Graph, Sequence[Tensor]]] = {None: (source.graphs[0], source.graphs[0].outputs)}
    for signature in source.signatures:
        ports = dict(signature.outputs)
        entries[signature.key] = source.graphs[signature.subgraph], [ports[name] for name in sorted(ports)]
    for outputs in trial.outputs[:1]:
        for key, (graph, tensors) in entries.items():
            runs = [arrays for call, arrays in zip(trial.calls, outputs, strict=True) if call.signature == key]
            for tensor, *values in zip(tensors, *runs, strict=False):
                if values and tolerance.varies([[_finite(value)] for value in values]):
                    yield graph, tensor


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0) if array.dtype.kind == "f" else array


def _add_upstream(graph: Graph, tensor: Tensor, seen: set[Op]) -> None:
    pending = [(graph, tensor)]
    while pending:
        graph, tensor = pending.pop()
        if (op := graph.producer(tensor)) is not None and op not in seen:
            seen.add(op)
            pending += [(graph, operand) for operand in op.input_tensors]
            if isinstance(op, Composite):
                pending += [(op.body, result) for result in op.body.outputs]
