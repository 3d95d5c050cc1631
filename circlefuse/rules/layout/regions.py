"""Transposes removed across whole regions of ops that can work in any layout."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

from circlefuse.ir import Const, Decline, Graph, Op, Tensor, Value, require
from circlefuse.ops import Reshape, Transpose
from circlefuse.rewrite import Match, rule
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.layout.agnostic import Frame, data_operands, frame_of, rounds_by_layout
from circlefuse.rules.layout.permutations import Permutation, changes_nothing, inverse, permutation_of
from circlefuse.rules.layout.plans import Plan

_NEARBY_STEPS = 24


@rule(exact=True)
def remove_transposes(op: Transpose | Reshape, m: Match) -> Mapping[Tensor, Value]:
    """transpose⁻¹(g(transpose(x)))  ⇒  g′(x)

    Where g is any graph, with any fan-out, of elementwise ops, pads, concatenations, splits, slices,
    reshapes, maxima and minima; g′ has its constants and axes permuted. Transposes that do not
    cancel are composed, or moved to where the tensors are smallest.
    """
    return _best_plan(op, m.graph, with_sums=False).results()


@rule
def remove_transposes_across_sums(op: Transpose | Reshape, m: Match) -> Mapping[Tensor, Value]:
    """mean(transpose(x), axes)  ⇒  mean(x, axes′)

    As `remove_transposes`, for regions that also hold MEAN, SUM or REDUCE_PROD, or a SOFTMAX or dense
    layer whose axis stays last. These may round differently in another layout.
    """
    return _best_plan(op, m.graph, with_sums=True).results()


def _best_plan(root: Op, graph: Graph, with_sums: bool) -> Plan:
    """Look near the transpose first, so that a gain there does not cost a walk over a long region."""
    permutation = permutation_of(root)
    if permutation is None:
        raise Decline
    sides = (root.outputs[0], inverse(permutation)), (root.input_tensors[0], permutation)
    regions = [_Region(graph, root, tensor, layout, with_sums) for tensor, layout in sides]
    for region in regions:
        if plan := region.nearby_plan():
            return plan
    for region in regions:
        if plan := region.whole_plan():
            return plan
    raise Decline


class _Region:
    """The ops that a layout spreads to from one tensor, and the transposes at their border."""

    def __init__(self, graph: Graph, root: Op, tensor: Tensor, layout: Permutation, with_sums: bool) -> None:
        self._graph = graph
        self._root = root
        self._with_sums = with_sums
        self._members: dict[Op, Frame] = {}
        self._transposes: dict[Op, Permutation] = {}
        self._refused: set[Op] = set()
        self._reached: set[Tensor] = set()
        self._pending: deque[tuple[Tensor, Permutation, Iterator[Op]]] = deque()
        self._has_earlier_root = False
        self._reach(tensor, layout)

    def nearby_plan(self) -> Plan | None:
        """Look twice as far for as long as that gains more."""
        best, steps = None, _NEARBY_STEPS
        while self._pending:
            for _ in range(steps):
                if self._pending:
                    self._step()
            plan = self._plan()
            if plan is None or (best is not None and plan.saving <= best.saving):
                break
            best, steps = plan, 2 * steps
        return best

    def whole_plan(self) -> Plan | None:
        """Only the first of a region's transposes walks all of it, which keeps the total time linear."""
        if not self._pending:
            return None
        while self._pending and not self._has_earlier_root:
            self._step()
        return None if self._has_earlier_root else self._plan()

    def _plan(self) -> Plan | None:
        """The whole region may gain less than a part of it does. Of equal plans, the smallest is best."""
        if not self._members or (self._with_sums and not any(map(rounds_by_layout, self._members))):
            return None
        parts = sorted(dict.fromkeys(filter(None, self._parts())), key=len)
        plans = (Plan(self._graph, {op: self._members[op] for op in part}, self._transposes) for part in parts)
        best = max(plans, key=lambda plan: plan.saving)
        return best if best.saving > (0, 0) else None

    def _reach(self, tensor: Tensor, layout: Permutation) -> None:
        if tensor in self._reached or isinstance(tensor, Const) or tensor.type.rank != len(layout):
            return
        self._reached.add(tensor)
        if not changes_nothing(tensor.type.shape, layout):
            producer = self._graph.producer(tensor)
            self._pending.append((tensor, layout, chain([producer] if producer else [], self._graph.users(tensor))))

    def _step(self) -> None:
        """Visit one op of one tensor. Tensors take turns, so one with many readers holds up no other."""
        tensor, layout, neighbours = entry = self._pending.popleft()
        op = next(neighbours, None)
        if op is None:
            return
        self._pending.append(entry)
        if op in self._members or op in self._refused:
            return
        try:
            self._visit(op, tensor, layout)
        except Decline:
            self._refused.add(op)

    def _visit(self, op: Op, tensor: Tensor, layout: Permutation) -> None:
        if isinstance(op, Transpose | Reshape) and is_rewritable(op) and (permutation := permutation_of(op)):
            require(not op.input_tensors[0].is_variable)
            self._transposes[op] = permutation
            cancels = layout == (permutation if tensor is op.x else inverse(permutation))
            self._has_earlier_root |= cancels and self._graph.position(op) < self._graph.position(self._root)
            return
        require(self._with_sums or not rounds_by_layout(op))
        frame = self._members[op] = frame_of(op, tensor, layout)
        for operand in data_operands(op):
            self._reach(operand, frame.operands)
        for result in op.outputs:
            self._reach(result, frame.results)

    def _parts(self) -> Iterator[tuple[Op, ...]]:
        """All ops; those between transposes; those that only transposes feed; those that feed only transposes."""
        graph = self._graph
        ops = sorted(self._members, key=graph.position)

        def before(op: Op) -> Iterator[Op | None]:
            return (graph.producer(operand) for operand in data_operands(op) if not isinstance(operand, Const))

        def after(op: Op) -> Iterator[Op | None]:
            outside = [] if graph.exposed.isdisjoint(op.outputs) else [None]
            return chain(outside, *map(graph.users, op.outputs))

        fed, feeding = self._closure(ops, before, any), self._closure(reversed(ops), after, any)
        for part in (
            self._members,
            fed & feeding,
            self._closure(ops, before, all),
            self._closure(reversed(ops), after, all),
        ):
            yield tuple(op for op in ops if op in part)

    def _closure(
        self,
        ops: Iterable[Op],
        neighbours: Callable[[Op], Iterator[Op | None]],
        quantifier: Callable[[Iterable[bool]], bool],
    ) -> set[Op]:
        taken = set(self._transposes)
        for op in ops:
            if quantifier(neighbour in taken for neighbour in neighbours(op)):
                taken.add(op)
        return taken
