"""Which ops a comparison of whole models says something about.

It says nothing of a branch that the probes may not take, or of an output that is constant or NaN on them.
"""

from collections.abc import Iterable

from circlefuse.ir import Graph, Model, Op, SourceOp, Tensor
from circlefuse.ir.origin import sources_of
from circlefuse.ops import Composite
from circlefuse.verify.trials import Outputs, varies


def unwitnessed(source: Model, runs: Iterable[Outputs]) -> set[SourceOp]:
    """The source ops that no telling output is known to depend on."""
    telling = {tensor for run in runs for tensor, values in run.items() if varies(values)}
    seen: set[Op] = set()
    for graph in source.graphs:
        for tensor in graph.exposed & telling:
            _add_upstream(graph, tensor, seen)
    return set(sources_of(op.origin for op in source.compute_ops() if op not in seen))


def _add_upstream(graph: Graph, tensor: Tensor, seen: set[Op]) -> None:
    pending = [(graph, tensor)]
    while pending:
        graph, tensor = pending.pop()
        if (op := graph.producer(tensor)) is not None and op not in seen:
            seen.add(op)
            pending += [(graph, operand) for operand in op.input_tensors]
            if isinstance(op, Composite):
                pending += [(op.body, result) for result in op.body.outputs]
