"""The checks that every patch must pass. A gate declines, or returns."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from circlefuse.ir import DYNAMIC, QUANTIZED_TYPES, Blob, Const, Decline, Decode, Graph, Model, Op, Tensor, require
from circlefuse.ops import Composite, FullyConnected, Movement, SpaceToBatch
from circlefuse.ops.effects import calls_subgraph, routes_by_maximum
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.target import Target, as_shown

Gate: TypeAlias = Callable[[Patch], None]

REQUANTIZE = "--requantize"

_GROWTH_BYTES = 16 << 10
_GROWTH_SHARE = 0.01

_grid_of, _size_of = attrgetter("type.quant"), attrgetter("size")


def require_sound_quantization(patch: Patch) -> None:
    for op in patch.matched:
        # Kernels copy the bytes all the same, so such an op does not keep the real values.
        if isinstance(op, Movement) and op.outputs:
            require(
                op.x.type.quant == op.type.quant or op.x.type.dtype is not op.type.dtype, f"{op.name} changes scale"
            )
    for op in patch.new:
        for result in op.outputs:
            if result.type.dtype in QUANTIZED_TYPES and result.type.quant is None:
                operands = [tensor for tensor in op.input_tensors if tensor.type.dtype is op.type.dtype]
                require(not any(t.type.quant for t in operands), "the range of a new intermediate result is unknown")


def require_no_new_kept_axes(patch: Patch) -> None:
    """For Circle files, which are run on onert whatever target they are optimized for."""
    before, after = (
        sum(isinstance(op, FullyConnected) and op.keeps_axes for op in ops) for ops in (patch.old, patch.new)
    )
    require(after <= before, "onert ignores a dense layer's keep_num_dims")


class _Weight(NamedTuple):
    """What a patch must strictly lower, in this order, so that rewriting ends."""

    unsupported: int
    hidden: int
    """Ops that move work into a dynamic batch, which counts as 1, so that no cost shows it."""
    cost: int
    ops: int


def require_gain(patch: Patch, target: Target) -> None:
    after = _weight(patch.new, target)
    if not after.unsupported and not after.hidden and _cost_more(patch.old, after.cost, target):
        return
    before = _weight(patch.old, target)
    if after < before:
        return
    if after.unsupported > before.unsupported:
        kind = next(op.kind for op in patch.new if not target.supports(as_shown(op)))
        raise Decline(f"the {target.name} target does not support this {kind}")
    raise Decline(f"it is no faster on the {target.name} target")


def _cost_more(ops: Sequence[Op], cost: int, target: Target) -> bool:
    """Most patches are settled by this, with few questions to the target. The heavy op tends to be the last."""
    for op in reversed(ops):
        cost -= _cost(op, target)
        if cost < 0:
            return True
    return False


def _weight(ops: Iterable[Op], target: Target) -> _Weight:
    unsupported = hidden = cost = count = 0
    for op in ops:
        if not isinstance(op, Decode):
            if not target.supports(as_shown(op)):  # what a refused composite holds is refused with it
                unsupported += 1 + (_weight(op.body.nodes(), target).unsupported if isinstance(op, Composite) else 0)
            hidden += isinstance(op, SpaceToBatch) and op.type.shape[:1] == (DYNAMIC,)
            cost += _cost(op, target)
            count += 1
    return _Weight(unsupported, hidden, cost, count)


def _cost(op: Op, target: Target) -> int:
    """A composite costs a shade less than its decomposition, so it stays wherever it is supported."""
    if isinstance(op, Composite):
        return max(sum(_cost(step, target) for step in op.body.nodes()) - 1, 0)
    return 0 if isinstance(op, Decode) else max(int(target.cost(as_shown(op))), 0)


class SizeGate:
    """Declines a patch that would copy large weights which other ops still need."""

    def __init__(self, source: Model) -> None:
        self._source = source
        self._uncounted: list[Patch] = []  # nothing is counted until a patch has large constants

    @cached_property
    def _readers(self) -> Counter[Blob]:
        return Counter(_blobs(self._source.ops()))

    @cached_property
    def _allowed(self) -> float:
        """Asked for before any patch is counted, so it goes by the source."""
        return max(_GROWTH_BYTES, _GROWTH_SHARE * sum(map(_size_of, self._readers)))

    def __call__(self, patch: Patch) -> None:
        added = _blobs([*patch.new, *patch.rewired.values()])
        if (size := sum(map(_size_of, added))) <= _GROWTH_BYTES or size <= self._allowed:
            return
        while self._uncounted:
            self._readers.update(self._change(self._uncounted.pop()))
        growth = sum(blob.size for blob in set(added) if not self._readers[blob])
        growth -= sum(blob.size for blob, n in self._change(patch).items() if n < 0 and self._readers[blob] == -n)
        require(growth <= self._allowed, f"the file would grow by {growth:,} bytes")

    def commit(self, patch: Patch) -> None:
        self._uncounted.append(patch)

    @staticmethod
    def _change(patch: Patch) -> Counter[Blob]:
        change = Counter(_blobs([*patch.new, *patch.rewired.values()]))
        change.subtract(_blobs([*patch.old, *patch.rewired]))
        return change


def _blobs(ops: Iterable[Op]) -> list[Blob]:
    return [t.blob for op in ops for t in op.input_tensors if t.blob is not None and isinstance(t, Const)]


class Crossings(NamedTuple):
    """Where a float in one subgraph may be quantized in another."""

    into_calls: bool = False
    out_of: frozenset[int] = frozenset()
    """The subgraphs whose results may be."""

    @classmethod
    def of(cls, model: Model) -> "Crossings":
        callees = frozenset(range(1, len(model.graphs))) - {signature.subgraph for signature in model.signatures}
        if not callees or not any(map(_has_quantized_result, model.ops())):
            return cls()
        inward = cls(any(_has_quantized_result(op) for index in callees for op in model.graphs[index].nodes()))
        for ops in map(Graph.nodes, model.graphs):
            upstream = _Upstream(ops, inward.quantizes)
            if any(calls_subgraph(op.kind) and upstream.holds(op.outputs) for op in ops):
                return inward._replace(out_of=callees)
        return inward

    def quantizes(self, op: Op) -> bool:
        if self.into_calls and calls_subgraph(op.kind):
            return not isinstance(op, Composite) or any(map(self.quantizes, op.body.nodes()))
        return _has_quantized_result(op)


class RoundingGate:
    """Guards the places where a change in the last bit does not stay small."""

    def __init__(self, graph: Graph, index: int, crossings: Crossings, requantize: bool) -> None:
        self._requantize = requantize
        ops = graph.nodes()
        self._quantized = _Upstream(ops, crossings.quantizes, graph.outputs if index in crossings.out_of else ())
        self._tie_breaking = _Upstream(ops, lambda op: op.has_effect and routes_by_maximum(op.kind))

    def __call__(self, patch: Patch) -> None:
        if patch.exact:
            return
        require(not self._tie_breaking.holds(patch.results), "a tie in a later arg-max pool could break the other way")
        quantized = [t for op in patch.matched for t in op.input_tensors if t.type.quant and not isinstance(t, Const)]
        patch.requantizes = bool(quantized) or self._quantized.holds(patch.results)
        require(self._requantize or not patch.requantizes, "quantized values would change", REQUANTIZE)

    def commit(self, patch: Patch) -> None:
        self._quantized.commit(patch)
        self._tie_breaking.commit(patch)


def _has_quantized_result(op: Op) -> bool:
    return any(map(_grid_of, op.outputs))


class _Upstream:
    """The tensors of some ops, and all that those ops depend on."""

    def __init__(self, ops: Sequence[Op], is_sensitive: Callable[[Op], bool], also: Iterable[Tensor] = ()) -> None:
        self._is_sensitive = is_sensitive
        self._tensors = set(also)
        self._extend(reversed(ops))

    def holds(self, tensors: Iterable[Tensor]) -> bool:
        return not self._tensors.isdisjoint(tensors)

    def commit(self, patch: Patch) -> None:
        if self._tensors:
            self._tensors.update([new for old, new in patch.results.items() if old in self._tensors])
            self._extend(reversed(patch.new))

    def _extend(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if (self._tensors and not self._tensors.isdisjoint(op.outputs)) or self._is_sensitive(op):
                self._tensors.update(op.outputs, op.input_tensors)
