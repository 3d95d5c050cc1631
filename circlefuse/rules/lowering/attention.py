"""What exporters leave in an attention block: scales of queries and keys, copies of the mask, a guard against NaN."""

from dataclasses import replace

import numpy as np

from circlefuse import ops
from circlefuse.analysis.evaluation import evaluate
from circlefuse.ir import DYNAMIC, FLOAT32, Array, Const, Op, Value, constant, require
from circlefuse.rewrite import Match, Replacement, follows, rule
from circlefuse.rewrite.pattern_constants import scalar_operand
from circlefuse.rules.common.affine import Affine, affine, folded
from circlefuse.rules.common.inlining import cloned
from circlefuse.rules.common.readers import broadcast_by_readers
from circlefuse.rules.common.selections import Selection, whole_spans

_REORDERING = (ops.Reshaping, ops.Transpose)
_MOST_ELEMENTS = 1 << 24


@rule(needs=(ops.Split, ops.SplitV), when=follows((ops.Split, ops.SplitV, *_REORDERING)))
def fold_scale_through_split(op: ops.Mul | ops.Div, m: Match) -> Replacement:
    """split(W∗x + b)ᵢ·s  ⇒  split((W·s)∗x + b·s)ᵢ, with only the channels of that part scaled

    The scale of the queries or keys, behind one layer that also computes the values. Reshapes and transposes may lie
    on either side of the split.
    """
    part, scale, _ = affine(op)
    after = _taken(part, m)
    part = after[0].x if after else part
    split = m.absorb(part, (ops.Split, ops.SplitV))
    assert isinstance(split, ops.Split | ops.SplitV)
    before = _taken(split.x, m)
    layer = m.absorb(before[0].x if before else split.x, ops.Linear)
    require(len(scale) == 1 and op.type.dtype is FLOAT32 and layer.type.size <= _MOST_ELEMENTS)
    require(m.is_private(part), f"another op reads that part of {split.name}")

    is_scaled = _channels_of(part, layer, before, split)
    scaled = folded(layer, Affine(layer.x, np.where(is_scaled, scale, 1), np.zeros(1)))
    values = cloned([*before, split, *after], {layer.outputs[0]: scaled})
    results = {tensor: values[tensor] for tensor in split.outputs}
    return results | {m.root.outputs[0]: values[after[-1].outputs[0] if after else part]}


@rule(exact=True, when=lambda op, _: op.a.type.size == op.b.type.size == 1)
def narrow_mask(op: ops.SelectV2, m: Match) -> Replacement:
    """x + select(c ∧ true, a, b)  ⇒  x + select(c, a, b)

    A padding mask that is repeated for each query, by a constant or a BROADCAST_TO. Its readers broadcast it anyway.
    """
    row = replace(op, condition=_repeated(m.absorb(op.condition, Op)))
    require(op.type.quant is None and op.type.is_static)
    return broadcast_by_readers(op, row, m)


@rule(needs=(ops.Select, ops.SelectV2), when=follows((ops.Select, ops.SelectV2)))
def guard_after_matmul(op: ops.BatchMatMul, m: Match) -> Value:
    """select(p ≠ p, 0, p)·v  ⇒  select(p₀ ≠ p₀, 0, p·v), where p₀ is the first column of a softmax

    The guard for queries that are masked whole; also one whose condition has a single column. A head has fewer
    channels than keys, so less is left to select from. A guarded row is now zero even where v is not finite.
    """
    guard = m.absorb(op.a, (ops.Select, ops.SelectV2))
    assert isinstance(guard, ops.Select | ops.SelectV2)
    require(op.a.type.dtype is op.b.type.dtype is FLOAT32 and not op.adj_x)
    require(scalar_operand(guard.a, None) == 0 and guard.b.type.shape == guard.type.shape)
    return ops.SelectV2(_for_each_row(guard.condition, guard.b, m), Const([0.0]), replace(op, a=guard.b))


def _for_each_row(condition: Value, p: Value, m: Match) -> Value:
    """The condition as one column. A softmax divides a row by its sum, so either all of it is NaN or none.

    The product is no evidence, since a kernel that clamps its result may lose the NaN.
    """
    if condition.type.rank == p.type.rank and condition.type.shape[-1] == 1:
        return condition
    test = m.absorb(condition, ops.NotEqual)
    require(test.a is test.b is p and m.peek(p, ops.Softmax) and p.type.shape[-1] != 0)
    first = Selection(p, (*whole_spans(p)[:-1], range(1)), (*p.type.shape[:-1], 1)).built()
    return ops.NotEqual(first, first)


def _repeated(op: Op) -> Value:
    """The flags of which `op` only makes copies."""
    if isinstance(op, ops.BroadcastTo):
        return op.x
    require(op.kind == "LOGICAL_AND" and len(op.input_tensors) == 2)
    flags, other = sorted(op.input_tensors, key=lambda value: isinstance(value, Const))
    require(constant(other).raw.all())
    return flags


def _taken(value: Value, m: Match) -> list[ops.Movement]:
    """The reshapes and transposes that lead to `value`, in execution order."""
    path: list[ops.Movement] = list(m.path(value, _REORDERING))
    return [m.take(op) for op in reversed(path)]


def _channels_of(part: Value, layer: ops.Linear, between: list[ops.Movement], split: ops.Split | ops.SplitV) -> Array:
    """Which of the layer's channels make up a part. Their numbers are followed through the ops."""
    require(all(DYNAMIC not in op.type.shape[1:] for op in (layer, *between, split)) and layer.type.shape[-1] > 0)
    require(layer.type.is_static or split.cut_axis > 0)
    channels = np.arange(layer.out_channels, dtype=np.int32)
    numbers = np.broadcast_to(channels, tuple(map(abs, layer.type.shape)))
    for op in between:
        numbers = evaluate(op, [numbers])
    ends = np.cumsum([tensor.type.shape[split.cut_axis] for tensor in split.outputs])
    pieces = dict(zip(split.outputs, np.split(numbers, ends[:-1], split.cut_axis), strict=True))
    owners = {tensor: np.isin(channels, piece) for tensor, piece in pieces.items()}
    require(np.sum([*owners.values()], axis=0).max() == 1, f"{split.name} does not divide the channels")
    return next(owned for tensor, owned in owners.items() if tensor is part)
