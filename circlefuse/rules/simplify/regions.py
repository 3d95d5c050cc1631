"""Reshapes removed across regions of ops that can work in either shape."""

from collections import deque

from circlefuse import ops
from circlefuse.ir import DYNAMIC, Const, Decline, Op, Shape, Tensor, Value, require
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.simplify.regrouping import Regrouping
from circlefuse.rules.simplify.reshapes import rounds_by_shape, with_result_shape
from circlefuse.rules.simplify.views import in_shape

_MOST_OPS = 48
_PORTABLE_RANK = 4  # every kernel broadcasts over this many axes
_ELEMENTWISE = (ops.Elementwise,)
_ALONG_AXES = (ops.Elementwise, ops.Softmax, ops.FullyConnected, ops.Reduction)


@rule(exact=True)
def remove_reshapes(op: ops.Reshaping, m: Match) -> Replacement:
    """reshape(g(reshape(x)))  ⇒  g(x)

    Where g is any graph of elementwise ops, and of dense layers, softmaxes and reductions whose axes
    the reshapes keep whole. It moves to the shape on the other side of a reshape if fewer are then left.
    """
    before, after = op.input_tensors[0], op.outputs[0]
    for kinds in (_ELEMENTWISE, _ALONG_AXES):
        for inside, outside in ((before, after), (after, before)):
            if _borders_on(inside, kinds, m) and outside.type.rank <= max(inside.type.rank, _PORTABLE_RANK):
                region = _Region(inside, Regrouping(inside.type.shape, outside.type.shape), kinds, m)
                if region.saved_reshapes() > 0:
                    return region.moved()
    raise Decline


def _borders_on(tensor: Tensor, kinds: tuple[type[Op], ...], m: Match) -> bool:
    readers = m.readers(tensor)
    return len(readers) <= _MOST_OPS and any(isinstance(op, kinds) for op in (m.graph.producer(tensor), *readers))


class _Region:
    """The ops that the new shape spreads to from one tensor, and the reshapes at their border."""

    def __init__(self, seed: Tensor, regrouping: Regrouping, kinds: tuple[type[Op], ...], m: Match) -> None:
        self._regrouping = regrouping
        self._match = m
        self._members: dict[Op, None] = {}
        self._shapes: dict[Tensor, Shape] = {}
        """The new shape of each computed tensor that needs one."""
        self._grow(seed, kinds)
        self._reshapes = {reader: None for tensor in self._shapes for reader in self._reshapes_of(tensor)}

    def saved_reshapes(self) -> int:
        saved = 0
        for tensor, shape in self._shapes.items():
            producer = self._match.peek(tensor, Op)
            saved += sum(reader.type.shape == shape for reader in self._reshapes_of(tensor))
            if producer in self._members:
                saved -= self._stays(tensor)
            elif producer in self._reshapes:
                return 0
            elif isinstance(producer, ops.Reshaping):
                saved += (not self._stays(tensor)) - (producer.x.type.shape != shape)
            else:
                saved -= self._emitter(tensor) is None
        return saved

    def moved(self) -> dict[Tensor, Value]:
        m, results = self._match, dict[Tensor, Value]()
        inputs = [tensor for tensor in self._shapes if m.graph.producer(tensor) not in self._members]
        holders = {tensor: self._converted(tensor) for tensor in inputs}
        for op in sorted(self._members, key=m.graph.position):
            (tensor,) = op.outputs
            m.exact &= not rounds_by_shape(op)
            holders[tensor] = self._rebuilt(op, holders).typed(op.type.with_shape(self._shapes[tensor]))
            results[tensor] = in_shape(holders[tensor], op.type.shape)
        for reshape in self._reshapes:
            results[reshape.outputs[0]] = in_shape(holders[reshape.input_tensors[0]], reshape.type.shape)
        return results

    def _grow(self, seed: Tensor, kinds: tuple[type[Op], ...]) -> None:
        graph, pending, seen = self._match.graph, deque([seed]), set[Op]()
        while pending:
            tensor = pending.popleft()
            require(len(graph.users(tensor)) <= _MOST_OPS)
            for op in (graph.producer(tensor), *graph.users(tensor)):
                if isinstance(op, kinds) and op not in seen and len(self._members) < _MOST_OPS:
                    seen.add(op)
                    if (shapes := self._new_shapes(op)) is not None:
                        self._members[op] = None
                        pending.extend(other for other in shapes if other not in self._shapes)
                        self._shapes.update(shapes)

    def _new_shapes(self, op: Op) -> dict[Tensor, Shape] | None:
        """For an op that can join, those of its result and of the operands that do not broadcast as they are."""
        regrouping = self._regrouping
        if not is_rewritable(op) or op.type.rank != len(regrouping.old) or not self._keeps_axes(op):
            return None
        shapes = {}
        for tensor in (*self._data(op), *op.outputs):
            shape, grid = regrouping.shape(tensor.type.shape), tensor.type.quant
            if shape is None or (grid and grid.per_channel) or (isinstance(tensor, Const) and tensor.storage.is_packed):
                return None
            if not isinstance(tensor, Const) and not self._fits(tensor, shape):
                shapes[tensor] = shape
        return shapes

    def _keeps_axes(self, op: Op) -> bool:
        regrouping = self._regrouping
        if isinstance(op, ops.Elementwise):
            return not isinstance(op, ops.Prelu)  # delegates take its slopes only along the last axis
        if not all(isinstance(value, Const | None) for value in op.inputs[1:]):
            return False
        if isinstance(op, ops.Reduction):
            return op.keep_dims and bool(regrouping.axes(op.axes))
        if isinstance(op, ops.FullyConnected):
            is_by_rows = op.x.type.shape[:-1] == op.type.shape[:-1] and op.x.type.rank == op.type.rank
            return is_by_rows and len(regrouping.new) > 1 and regrouping.keeps_last_axis
        return regrouping.keeps_last_axis

    def _fits(self, operand: Tensor, shape: Shape) -> bool:
        """Whether an operand of lower rank broadcasts as it would in its new shape."""
        own = operand.type.shape
        return len(own) < len(self._regrouping.old) and (1,) * (len(shape) - len(own)) + own == shape

    @staticmethod
    def _data(op: Op) -> list[Tensor]:
        return op.input_tensors if isinstance(op, ops.Elementwise) else op.input_tensors[:1]

    def _reshapes_of(self, tensor: Tensor) -> list[Op]:
        return [
            reader
            for reader in self._match.readers(tensor)
            if isinstance(reader, ops.Reshaping)
            and reader.x is tensor
            and all(isinstance(value, Const | None) for value in reader.inputs[1:])
            and reader.type.shape.count(DYNAMIC) <= 1
            and is_rewritable(reader)
        ]

    def _stays(self, tensor: Tensor) -> bool:
        """Whether something still needs the tensor in its old shape."""
        readers = self._match.readers(tensor)
        return tensor in self._match.graph.exposed or any(
            reader not in self._members and reader not in self._reshapes for reader in readers
        )

    def _emitter(self, tensor: Tensor) -> Op | None:
        """The op before the region, changed to give the new shape itself."""
        producer = self._match.peek(tensor, Op)
        if producer is None or self._stays(tensor) or any(t in self._shapes for t in producer.input_tensors):
            return None
        return with_result_shape(producer, self._shapes[tensor])

    def _converted(self, tensor: Tensor) -> Value:
        m, shape = self._match, self._shapes[tensor]
        if (reshape := m.peek(tensor, ops.Reshaping)) is not None:
            m.seen_through.append(reshape)
            return in_shape(reshape.x, shape)
        if (emitter := self._emitter(tensor)) is not None:
            m.absorb(tensor, Op, activation=True)
            m.exact &= not rounds_by_shape(emitter)
            return emitter
        return in_shape(tensor, shape)

    def _rebuilt(self, op: Op, holders: dict[Tensor, Value]) -> Op:
        data = self._data(op)

        def operand(tensor: Tensor) -> Value:
            shape = self._regrouping.shape(tensor.type.shape)
            assert shape is not None
            return tensor if self._fits(tensor, shape) else holders.get(tensor) or in_shape(tensor, shape)

        moved = op.with_inputs([*map(operand, data), *op.inputs[len(data) :]])
        if isinstance(op, ops.Reduction):
            return moved.with_inputs([moved.inputs[0], ops.vector(self._regrouping.axes(op.axes) or ())])
        if isinstance(moved, ops.FullyConnected):
            moved.keep_num_dims = moved.x.type.rank != 2
        return moved
