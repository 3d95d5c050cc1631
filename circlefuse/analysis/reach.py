"""Which tensors flow into some kind of op, however far on: also through subgraphs and variables."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from circlefuse.analysis.ranges import is_integer
from circlefuse.ir import BOOL, Const, Graph, Model, Op, Tensor, Value
from circlefuse.ops import Composite
from circlefuse.ops.effects import calls_subgraph


class Hazard(NamedTuple):
    """A place where a small change to a real number does not stay small."""

    operands: Callable[[Op, Graph], Sequence[Value]]
    """The operands in which an op is such a place; none, for most ops."""
    stops_at: Callable[[Op, Graph], bool] = lambda _op, _graph: False
    """Whether the operands of an op are safe from what comes after it."""


class Reach:
    """The tensors from which a hazard is reached.

    Building it is linear in the model. An update costs only the tensors whose answer changes. Integers and
    booleans pass nothing on, since the op that made them has taken its decision already.
    """

    def __init__(self, model: Model, hazard: Hazard) -> None:
        self._hazard = hazard
        self._readers: dict[Tensor, set[Op]] = {}
        """For each such tensor, the readers by way of which it is one."""
        self._marked_by: dict[Op, set[Tensor]] = {}
        self._crossings = _Crossings()
        while True:
            for graph in reversed(model.graphs):
                self.update(graph, graph.nodes())
            crossings = _Crossings.of(model, self) if self._marked_by else _Crossings()
            if crossings == self._crossings:
                break
            self._crossings = crossings

    def holds(self, tensors: Collection[Tensor]) -> bool:
        """Whether any of them reaches the hazard."""
        return not (self._readers.keys().isdisjoint(tensors) and self._crossings.results.isdisjoint(tensors))

    def update(self, graph: Graph, come: Sequence[Op], gone: Sequence[Op] = ()) -> None:
        """Learn that some ops, given in execution order, have come, and others gone."""
        if not self._marked_by:  # as in most models, there is no such place yet
            come, gone = [op for op in come if self._hazard.operands(op, graph)], ()
        # Those that came are taken first, or all that lies upstream would be cleared only to be marked again.
        pending = [*gone, *come]
        while pending:
            op = pending.pop()
            before = self._marked_by.pop(op, set())
            after = self._exposed_operands(op, graph) if op in graph else set()
            if after:
                self._marked_by[op] = after
            for tensor in before ^ after:
                if self._toggle(tensor, op) and (producer := graph.producer(tensor)) is not None:
                    pending.append(producer)

    def _toggle(self, tensor: Tensor, reader: Op) -> bool:
        """Add the reader or take it away. Returns whether that changes the answer for the tensor."""
        readers = self._readers.setdefault(tensor, set())
        was_clear = not readers
        readers ^= {reader}
        if not readers:
            del self._readers[tensor]
        return was_clear or not readers

    def _exposed_operands(self, op: Op, graph: Graph) -> set[Tensor]:
        passes = self._leads_in(op) or (self.holds(op.outputs) and not self._hazard.stops_at(op, graph))
        operands = op.input_tensors if passes else self._hazard.operands(op, graph)
        return {x for x in operands if isinstance(x, Tensor) and not isinstance(x, Const) and not _is_discrete(x)}

    def _leads_in(self, op: Op) -> bool:
        if isinstance(op, Composite):
            return self.holds(op.body.inputs)
        if op.kind == "ASSIGN_VARIABLE":
            return self._crossings.variables
        return bool(self._crossings.arguments) and calls_subgraph(op.kind)


class _Crossings(NamedTuple):
    """What reaches the hazard by a way that is no edge of its own graph.

    Only a composite says which graph it calls. Any other call counts as one to every subgraph, and all
    variables count as one.
    """

    variables: bool = False
    arguments: frozenset[Tensor] = frozenset()
    results: frozenset[Tensor] = frozenset()

    @classmethod
    def of(cls, model: Model, reach: Reach) -> "_Crossings":
        entries = {0, *(signature.subgraph for signature in model.signatures)}
        callees = [graph for index, graph in enumerate(model.graphs) if index not in entries]
        arguments = frozenset(tensor for graph in callees for tensor in graph.inputs if reach.holds([tensor]))
        variables, returns, results = False, False, set[Tensor]()
        for op in model.ops():
            if isinstance(op, Composite):
                results.update(op.body.outputs if reach.holds(op.outputs) else ())
            elif calls_subgraph(op.kind):  # a loop's results are also its next arguments
                returns |= reach.holds(op.outputs) or (bool(arguments) and op.kind.endswith("WHILE"))
            elif op.kind == "READ_VARIABLE":
                variables |= reach.holds(op.outputs)
        if returns:
            results.update(tensor for graph in callees for tensor in graph.outputs if not _is_discrete(tensor))
        return cls(variables, arguments, frozenset(results))


def _is_discrete(tensor: Tensor) -> bool:
    return is_integer(tensor.type) or tensor.type.dtype is BOOL
