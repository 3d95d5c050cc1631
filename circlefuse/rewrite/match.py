"""A rule's view of the graph around its root."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

from circlefuse.analysis.ranges import effective_activation, is_implied
from circlefuse.ir import Decline, Graph, Model, Op, Tensor, Value, require
from circlefuse.ir.sealed import assign, initialize
from circlefuse.ops import Activation, Fusable, activation_of

_A = TypeVar("_A")
_T = TypeVar("_T")
_OpT = TypeVar("_OpT", bound=Op)
_Kinds = type[_OpT] | tuple[type[_OpT], ...]

# Rules make vectors as long as an axis, and a file can declare any length for nothing.
_LONGEST_AXIS = 1 << 24

LONGEST_PATH = 16
"""Bounds the work of one attempt, so that rewriting stays linear. A longer chain goes in several."""


def is_rewritable(op: Op) -> bool:
    """Whether rules may see an op: it is pure, and its tensors are of known rank and sane size."""
    if not op._is_cleared:
        for tensor in op.outputs + op.input_tensors:
            if not tensor.type.ranked or tensor.type.longest_axis > _LONGEST_AXIS:
                return False
        initialize(op, "_is_cleared", not op.has_effect)
    return op._is_cleared


def has_replaceable_effect(op: Op, graph: Graph) -> bool:
    """Whether a rule that answers for effects may see an op. One that the file orders against another stays."""
    is_sane = all(tensor.type.longest_axis <= _LONGEST_AXIS for tensor in (*op.outputs, *op.input_tensors))
    return op.has_effect and is_sane and not any(op.origin in edge for edge in graph._control_edges)


def first_computed_operand(op: Op) -> Value | None:
    return next(iter(op.computed_tensors), None)


class Match:
    """Records what a rule takes in. From the record come the origin and the safety checks."""

    __slots__ = ("_absorbed", "_effects", "_seen_through", "exact", "graph", "model", "offsets", "order", "root")

    def __init__(self, model: Model, graph: Graph, root: Op) -> None:
        self.model = model
        self.graph = graph
        self.root = root
        """The root as the graph holds it, with its activation and its output tensors."""
        self.exact = False
        """Whether this rewrite is bit-exact. If not, a quantized model needs `--requantize`."""
        self.order: Sequence[Op] = ()
        """The new ops of a single result, if they must run in this order and not each just before its first reader."""
        self.offsets: Mapping[Tensor, int] = {}
        """A memory plan for the model as this rewrite leaves it."""
        self._absorbed: list[Op] = []
        self._seen_through: list[Op] = []
        self._effects: list[Op] = []

    @property
    def absorbed(self) -> tuple[Op, ...]:
        """The ops taken in so far that must go."""
        return tuple(self._absorbed)

    @property
    def seen_through(self) -> tuple[Op, ...]:
        """Those that may stay."""
        return tuple(self._seen_through)

    def absorb(self, value: Value | None, kinds: _Kinds[_OpT], *, activation: bool = False) -> _OpT:
        """The op that produces `value`, which the rewrite must make unnecessary.

        A producer that clamps its result is declined, unless the rule says with `activation` that
        it deals with it. It then finds a clamp that hides in a quantized range spelled out too.
        """
        if (op := self.peek(value, kinds)) is None:
            raise Decline
        return self._take_unclamped(op, activation, self._absorbed)

    def through(self, value: Value | None, kinds: _Kinds[_OpT], *, activation: bool = False) -> _OpT:
        """As `absorb`, for a cheap op that may stay for its other readers."""
        if (op := self.peek(value, kinds)) is None:
            raise Decline
        return self._take_unclamped(op, activation, self._seen_through)

    def take(self, op: _OpT, *, may_stay: bool = False) -> _OpT:
        """Take in an op that the rule moves or reuses whole, with its activation and its quantization parameters.

        It clamps just as it did, so nothing is asked about that. Unless it `may_stay`, it must become unnecessary.
        """
        require(op in self.graph and is_rewritable(op))
        (self._seen_through if may_stay else self._absorbed).append(op)
        return op

    def perform(self, effect: Op) -> None:
        """Add an expression to the replacement for its effect alone. It runs after the results are computed."""
        self._effects.append(effect)

    def path(
        self,
        value: Value | None,
        kinds: _Kinds[_OpT],
        *,
        via: Callable[[_OpT], Value | None] = first_computed_operand,
        longest: int = LONGEST_PATH,
    ) -> Iterator[_OpT]:
        """The producer of `value` and the ops before it, for as long as they are of these kinds.

        `via` picks the operand to go on by. As with `peek`, nothing is taken in.
        """
        for _ in range(longest):
            if (op := self.peek(value, kinds)) is None:
                return
            yield op
            value = via(op)

    def peek(self, value: Value | None, kinds: _Kinds[_OpT]) -> _OpT | None:
        """The producer if it is of such a kind, only to decide what to absorb."""
        op = self.graph.producer(value) if isinstance(value, Tensor) else None
        return op if isinstance(op, kinds) and (op._is_cleared or is_rewritable(op)) else None

    def attempt(self, step: Callable[[_A, "Match"], _T], argument: _A) -> _T | None:
        """A step that the rule can do without. If it declines, what it took in is given back."""
        absorbed, seen_through = len(self._absorbed), len(self._seen_through)
        try:
            return step(argument, self)
        except Decline:
            del self._absorbed[absorbed:], self._seen_through[seen_through:]
            return None

    def readers(self, value: Value) -> Collection[Op]:
        return self.graph.users(value) if isinstance(value, Tensor) else ()

    def is_private(self, value: Value) -> bool:
        """Whether a single op reads `value`, and nothing outside the graph does."""
        return len(self.readers(value)) == 1 and value not in self.graph.exposed

    def _take_unclamped(self, op: _OpT, activation: bool, record: list[Op]) -> _OpT:
        clamp = effective_activation(op, self.graph)
        taken = op
        if clamp is not activation_of(op):
            can_spell = isinstance(op, Fusable) and is_implied(clamp, op.type)  # else that would cut off a step more
            require(activation and can_spell, f"the range of {op.name} acts as a {clamp.name}")
            taken = op._rewired(op.inputs, op.outputs)
            assert isinstance(taken, Fusable)
            assign(taken, activation=clamp, _wire=None)
        elif clamp is not Activation.NONE:
            require(activation, f"{op.name} has a fused {clamp.name}")
        record.append(op)
        return taken
