"""Whether a patch is worth making."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from circlefuse.ir import Decline, Decode, Op, Value, require
from circlefuse.ops import Composite
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.target import GatedTarget, Target, as_shown


def is_supported(op: Op, target: Target) -> bool:
    return target.supports(as_shown(op))


def falls_back(op: Op, target: GatedTarget) -> bool:
    return target.why_fallback(as_shown(op)) is not None


def require_supported(patch: Patch, target: Target) -> None:
    """Declines a patch that leaves more ops which the target lacks."""
    if (after := _unsupported(patch.new, target)) and after > _unsupported(patch.old, target):
        kind = next(op.kind for op in patch.new if not is_supported(op, target))
        raise Decline(f"the {target.name} target does not support this {kind}")


def require_gain(patch: Patch, target: GatedTarget) -> None:
    """Declines a patch unless it lowers the target's unsupported ops, or else the cost, or else the number of ops."""
    _require_distinct_operands(patch, target)
    after = _price(patch.new, target)
    if not after.unsupported and _cost_more(patch.old, after.cost, target):
        return
    if after >= _price(patch.old, target):
        require_supported(patch, target)
        raise Decline(f"it is no faster on the {target.name} target")


def require_joint_gain(patches: Sequence[Patch], target: GatedTarget) -> None:
    """As `require_gain`, for a chain. An op that one patch makes and a later one replaces counts on both sides."""
    after = _price([op for patch in patches for op in patch.new], target)
    before = _price([op for patch in patches for op in patch.old], target)
    if after >= before:
        raise Decline(f"it is no faster on the {target.name} target")


def _require_distinct_operands(patch: Patch, target: Target) -> None:
    """A reader that stays may come to read one tensor twice, which some targets refuse."""
    for before, after in patch.rewired.items():
        if len(set(after.inputs)) < len(set(before.inputs)) and is_supported(before, target):
            require(is_supported(after, target), f"{after.name} would have the same tensor on both sides")


class _Price(NamedTuple):
    unsupported: int
    cost: int
    ops: int


def _price(ops: Iterable[Op], target: GatedTarget) -> _Price:
    computing = [op for op in ops if not isinstance(op, Decode)]
    return _Price(_unsupported(computing, target), sum([_cost(op, target) for op in computing]), len(computing))


def _unsupported(ops: Iterable[Op], target: Target) -> int:
    """What a refused composite holds is refused with it."""
    refused = [op for op in ops if not is_supported(op, target)]
    return len(refused) + sum(_unsupported(op.body.nodes(), target) for op in refused if isinstance(op, Composite))


def _cost_more(ops: Sequence[Op], cost: int, target: GatedTarget) -> bool:
    """Most patches are settled by this, with few questions to the target. The heavy op tends to be the last."""
    for op in reversed(ops):
        cost -= _cost(op, target)
        if cost < 0:
            return True
    return False


def _cost(op: Op, target: GatedTarget) -> int:
    """A composite costs a shade less than its decomposition, so it stays unless the target leaves it to a host."""
    if isinstance(op, Composite):
        call = target.cost(op) if target.why_fallback(op) else -1
        return max(sum(_cost(step, target) for step in _as_inlined(op)) + call, 0)
    return 0 if isinstance(op, Decode) else max(int(target.cost(as_shown(op))), 0)


def _as_inlined(composite: Composite) -> Iterator[Op]:
    """The ops of the decomposition on the composite's own operands, since a constant costs less than an input."""
    operands: dict[Value | None, Value] = dict(zip(composite.body.inputs, composite.operands, strict=False))
    for op in composite.body.nodes():
        yield op._rewired([operands.get(value, value) for value in op.inputs], op.outputs)
