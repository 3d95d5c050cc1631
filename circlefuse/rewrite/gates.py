"""The checks that every patch must pass. A gate declines, or returns."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from circlefuse.ir import QUANTIZED_TYPES, Blob, Const, Decline, Decode, Graph, Model, Op, Tensor, require
from circlefuse.ops import Composite, Movement
from circlefuse.ops.effects import routes_by_maximum
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.target import Target

Gate: TypeAlias = Callable[[Patch], None]

REQUANTIZE = "--requantize"

_GROWTH_BYTES = 16 << 10
_GROWTH_SHARE = 0.01


def require_sound_quantization(patch: Patch) -> None:
    for op in patch.matched:
        # Kernels copy the bytes all the same, so such an op does not keep the real values.
        if isinstance(op, Movement) and op.outputs:
            require(
                op.x.type.quant == op.type.quant or op.x.type.dtype is not op.type.dtype, f"{op.name} changes scale"
            )
    for op in patch.new:
        if any(tensor.type.quant is None and tensor.type.dtype in QUANTIZED_TYPES for tensor in op.outputs):
            operands = [tensor for tensor in op.input_tensors if tensor.type.dtype is op.type.dtype]
            require(not any(t.type.quant for t in operands), "the range of a new intermediate result is unknown")


def require_gain(patch: Patch, target: Target) -> None:
    """Each patch strictly lowers (unsupported ops, cost, op count), so rewriting ends."""
    before, after = _weight(patch.old, target), _weight(patch.new, target)
    if after < before:
        return
    if after[0] > before[0]:
        kind = next(op.kind for op in patch.new if not target.supports(op))
        raise Decline(f"the {target.name} target does not support this {kind}")
    raise Decline(f"it is no faster on the {target.name} target")


def _weight(ops: Iterable[Op], target: Target) -> tuple[int, int, int]:
    unsupported = cost = count = 0
    for op in ops:
        if not isinstance(op, Decode):
            if not target.supports(op):  # what a refused composite holds is refused with it
                unsupported += 1 + (_weight(op.body.nodes(), target)[0] if isinstance(op, Composite) else 0)
            cost += _cost(op, target)
            count += 1
    return unsupported, cost, count


def _cost(op: Op, target: Target) -> int:
    """A composite costs a shade less than its decomposition, so it stays wherever it is supported."""
    return max(_weight(op.body.nodes(), target)[1] - 1 if isinstance(op, Composite) else int(target.cost(op)), 0)


class SizeGate:
    """Declines a patch that would copy large weights which other ops still need."""

    def __init__(self, model: Model) -> None:
        self._readers = Counter(_blobs(model.ops()))
        self._allowed = max(_GROWTH_BYTES, _GROWTH_SHARE * sum(blob.size for blob in self._readers))

    def __call__(self, patch: Patch) -> None:
        added = {blob for blob in _blobs([*patch.new, *patch.rewired.values()]) if not self._readers[blob]}
        growth = sum(blob.size for blob in added)
        if growth > self._allowed:
            growth -= sum(blob.size for blob, n in self._change(patch).items() if n < 0 and self._readers[blob] == -n)
            require(growth <= self._allowed, f"the file would grow by {growth:,} bytes")

    def commit(self, patch: Patch) -> None:
        self._readers.update(self._change(patch))

    @staticmethod
    def _change(patch: Patch) -> Counter[Blob]:
        change = Counter(_blobs([*patch.new, *patch.rewired.values()]))
        change.subtract(_blobs([*patch.old, *patch.rewired]))
        return change


def _blobs(ops: Iterable[Op]) -> list[Blob]:
    return [value.blob for op in ops for value in op.inputs if isinstance(value, Const) and value.blob is not None]


class RoundingGate:
    """Guards the places where a change in the last bit does not stay small."""

    def __init__(self, graph: Graph, requantize: bool) -> None:
        self._requantize = requantize
        ops = graph.nodes()
        self._quantized = _Upstream(ops, lambda op: any(tensor.type.quant for tensor in op.outputs))
        self._tie_breaking = _Upstream(ops, lambda op: routes_by_maximum(op.kind))

    def __call__(self, patch: Patch) -> None:
        if patch.exact:
            return
        require(not self._tie_breaking.is_changed_by(patch), "a tie in a later arg-max pool could break the other way")
        operands = (tensor for op in patch.matched for tensor in op.input_tensors if not isinstance(tensor, Const))
        patch.requantizes = self._quantized.is_changed_by(patch) or any(tensor.type.quant for tensor in operands)
        require(self._requantize or not patch.requantizes, "quantized values would change", REQUANTIZE)

    def commit(self, patch: Patch) -> None:
        self._quantized.commit(patch)
        self._tie_breaking.commit(patch)


class _Upstream:
    """The tensors of some ops, and all that those ops depend on."""

    def __init__(self, ops: Sequence[Op], is_sensitive: Callable[[Op], bool]) -> None:
        self._is_sensitive = is_sensitive
        self._tensors: set[Tensor] = set()
        self._extend(reversed(ops))

    def is_changed_by(self, patch: Patch) -> bool:
        return not self._tensors.isdisjoint(patch.results)

    def commit(self, patch: Patch) -> None:
        if self._tensors:
            self._tensors.update([new for old, new in patch.results.items() if old in self._tensors])
            self._extend(reversed(patch.new))

    def _extend(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if not self._tensors.isdisjoint(op.outputs) or self._is_sensitive(op):
                self._tensors.update(op.outputs, op.input_tensors)
