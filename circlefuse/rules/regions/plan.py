"""What it takes to run some ops in another layout: which converters go, and which must come."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from circlefuse.ir import Const, Decline, Graph, Op, Tensor, Value
from circlefuse.ir.build import expressions
from circlefuse.ir.sealed import assign
from circlefuse.rewrite import Match
from circlefuse.rules.common.reshaping import PORTABLE_RANK
from circlefuse.rules.regions.layout import Frame, Layout

NO_SAVING = 0, 0


class _View(NamedTuple):
    """A conversion of whatever will hold `base`, which no converter of the plan writes."""

    base: Tensor
    layout: Layout


class Plan:
    """Moves `members` to their frames, and derives anew those of the `converters` that touch them."""

    def __init__(self, graph: Graph, members: Mapping[Op, Frame], converters: Mapping[Op, Layout] = {}) -> None:
        self.members = members
        touched = {tensor for op, frame in members.items() for tensor in (*frame.operands, *op.outputs)}
        self._converters = {
            op: layout
            for op, layout in converters.items()
            if op.input_tensors[0] in touched or op.outputs[0] in touched
        }
        self._graph = graph
        self._ops = sorted([*members, *self._converters], key=graph.position)
        self._views: dict[Tensor, _View] = {}
        self._held: dict[Tensor, Tensor] = {}
        """For each result of a member, a stand-in of the type that it will have."""
        for op in self._ops:
            for tensor in op.outputs:
                if op in members:
                    layout, type = members[op].after, tensor.type
                    self._views[tensor] = _View(tensor, layout.fitted(type.shape).inverse())
                    self._held[tensor] = Tensor(type.with_shape(layout.shape(type.shape)))
                else:
                    self._views[tensor] = self._view(op.input_tensors[0], self._converters[op])

    @cached_property
    def saving(self) -> tuple[int, int]:
        """In the layout's cost, and in ops. Nothing, if it would take more ops or a converter of an unusual rank."""
        old = self._converters
        try:
            needed = set(self._needed_views())
            new = {
                op: layout
                for base, layout in needed
                for op in expressions([layout.convert(self._held.get(base, base))])
            }
        except Decline:
            return NO_SAVING
        highest_rank = max([PORTABLE_RANK, *(tensor.type.rank for op in old for tensor in (op.input_tensors[0], op))])
        if len(new) > len(old) or any(op.type.rank > highest_rank for op in new):
            return NO_SAVING
        before, after = (sum(layout.cost(op) for op, layout in converters.items()) for converters in (old, new))
        return before - after, len(old) - len(new)

    def results(self, m: Match) -> dict[Tensor, Value]:
        """What equals each result of the plan's ops. The engine builds those that are still read."""
        holders: dict[Tensor, Value] = {}
        built: dict[_View, Value] = {}
        results: dict[Tensor, Value] = {}
        seen: set[Op] = set()
        same_view = {self._views[op.outputs[0]]: op for op in self._converters}
        nearest = next((op for op in self._ops if op in self._converters), None)

        def build(view: _View) -> Value:
            """A new converter stands for the old one that gave the same view, or else for the nearest."""
            if view not in built:
                built[view] = view.layout.convert(holders.get(view.base, view.base))
                for converter in expressions([built[view]], seen):
                    assign(converter, origin=(same_view.get(view) or nearest or converter).origin)
            return built[view]

        for op in self._ops:
            if frame := self.members.get(op):
                moved = frame.after.rebuilt(op, [build(view) for view in self._operand_views(op)], frame.before)
                moved = moved.typed(*(self._held[tensor].type for tensor in op.outputs))
                seen.add(moved)
                values = [moved] if len(op.outputs) == 1 else map(moved.result, range(len(op.outputs)))
                holders.update(zip(op.outputs, values, strict=True))
                if frame.after.drops_elements:
                    m.take(op)
                    continue
            else:
                nearest = op
            results.update({tensor: build(self._views[tensor]) for tensor in op.outputs})
        return results

    def _view(self, tensor: Tensor, layout: Layout) -> _View:
        view = self._views.get(tensor)
        return _View(tensor, layout) if view is None else _View(view.base, view.layout.then(layout))

    def _operand_views(self, op: Op) -> list[_View]:
        frame = self.members[op]
        return [self._view(operand, frame.before.fitted(operand.type.shape)) for operand in frame.operands]

    def _needed_views(self) -> Iterator[_View]:
        graph, going = self._graph, set(self._ops)
        for op in self.members:
            yield from (view for view in self._operand_views(op) if not isinstance(view.base, Const))
        for tensor, view in self._views.items():
            if tensor in graph.exposed or not going.issuperset(graph.users(tensor)):
                yield view
