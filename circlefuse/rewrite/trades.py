"""What a rewrite that trades one kind of work for another costs, on each machine that its target stands for."""

from collections.abc import Collection, Iterable

from circlefuse.ir import Const, Decode, Graph, Op, require
from circlefuse.ir.build import free_tensors
from circlefuse.ops import Convolution, Elementwise, Logistic, Pad, Reshape
from circlefuse.rewrite.gain import falls_back, is_supported
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.rewriter import Judge
from circlefuse.rewrite.rule import Tag
from circlefuse.rewrite.target import GatedTarget, Target, as_shown

_LONGEST_LOOKUP = 10
_TIE = 1.05
"""Prices this close are equal as far as a table can tell."""


def on_every_machine(judge: Judge, graph: Graph) -> Judge:
    """A judge that also declines the trades that lose elsewhere."""

    def stricter(patch: Patch, target: GatedTarget) -> None:
        judge(patch, target)
        if target.other_machines and _is_trade(patch, target):
            require_no_loss(patch.old, patch.new, graph, target)

    return stricter


def require_no_loss(old: Collection[Op], new: Collection[Op], graph: Graph, target: GatedTarget) -> None:
    """Declines a trade that loses on one of the target's other machines, unless the target cannot run the old ops.

    A tie goes against the side with more fallbacks, or else with more ops.
    """
    if not target.other_machines or not all(is_supported(op, target) for op in old):
        return
    involved = {*old, *new}
    before, after = (_as_lookup(paid_for(ops, involved, graph)) for ops in (old, new))
    is_bulkier = (_fallbacks(after, target), len(after)) > (_fallbacks(before, target), len(before))
    most = 1 / _TIE if is_bulkier else _TIE
    for machine in target.other_machines:
        if all(is_supported(op, machine) for op in (*before, *after)):
            is_no_loss = cost_of(after, machine) <= most * cost_of(before, machine)
            require(is_no_loss, f"it would be no faster on {machine.name}")


def cost_of(ops: Iterable[Op], target: Target) -> float:
    """A PAD in front of a convolution is free, since XNNPACK makes it the convolution's own padding."""
    computing = [op for op in ops if not isinstance(op, Decode)]
    convolved = {op.x for op in computing if isinstance(op, Convolution)}
    paid = (op for op in computing if not isinstance(op, Pad) or convolved.isdisjoint((op, *op.outputs)))
    return sum(target.cost(as_shown(op)) for op in paid)


def paid_for(ops: Iterable[Op], involved: Collection[Op], graph: Graph) -> list[Op]:
    """Those that take time. A RESHAPE copies only at the graph's border, or if an op not `involved` reads its input."""

    def is_in_place(op: Reshape) -> bool:
        x, result = op.input_tensors[0], op.outputs[0]
        is_inner = x not in graph.inputs and graph.exposed.isdisjoint((x, result))
        return is_inner and all(user in involved for user in graph.users(x))

    return [op for op in ops if not (isinstance(op, Decode) or (isinstance(op, Reshape) and is_in_place(op)))]


def _as_lookup(ops: list[Op]) -> list[Op]:
    """XNNPACK makes one table of a few elementwise ops that lead from an 8-bit tensor to another, as for LOGISTIC."""
    if not 1 < len(ops) <= _LONGEST_LOOKUP or not all(isinstance(op, Elementwise) for op in ops):
        return ops
    operands, result = free_tensors(ops), ops[-1].type
    has_scalars = all(x.type.size == 1 for op in ops for x in op.input_tensors if isinstance(x, Const))
    is_narrow = all(type.quant and type.dtype.itemsize == 1 for type in (result, *(x.type for x in operands)))
    return [Logistic(operands[0]).typed(result)] if len(operands) == 1 and has_scalars and is_narrow else ops


def _is_trade(patch: Patch, target: GatedTarget) -> bool:
    """Whether its gain depends on the machine: its rule says so, or it moves all its work off the host."""
    before, after = _fallbacks(patch.old, target), _fallbacks(patch.new, target)
    return Tag.TRADE_OFF in patch.tags or (before > 0 and after == 0)


def _fallbacks(ops: Iterable[Op], target: GatedTarget) -> int:
    return sum(falls_back(op, target) for op in ops)
