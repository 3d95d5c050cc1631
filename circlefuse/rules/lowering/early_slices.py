"""A slice moved up, so that the rows or channels which it drops are never computed."""

from collections.abc import Mapping
from typing import TypeAlias

from circlefuse import ops
from circlefuse.ir import Const, Decline, Op, Tensor, Use, Value, constant, require
from circlefuse.ops.axes import reshape_groups
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.readers import substituted
from circlefuse.rules.common.selections import Selection, drops_axes, selection, whole_spans
from circlefuse.rules.common.shortening import Shortened, rounding_lanes, rounds_by_position

_MOST_OPS = 64  # bounds the work of one attempt
_LARGEST_SHARE = 0.75  # if more of the axis stays, kernels' tiles may hide the saving

_Cuts: TypeAlias = Mapping[Tensor, int]
"""The operands that an op needs only a part of, each with the axis."""


@rule(needs=ops.Linear, tags=Tag.TRADE_OFF)
def hoist_slice(op: ops.Slice | ops.StridedSlice | ops.Gather, m: Match) -> Value:
    """f(x)[i:j]  ⇒  f(x[i:j])

    Through layers and other ops that work on each row alone, and into the weights of a layer whose channels it cuts.
    Where a transformer's head reads one token, the last block computes only that one.
    """
    require(m.is_private(op.x) and op.type.is_real)
    picked = selection(op)
    for axis in picked.cut_axes:
        span = picked.spans[axis]
        if span.step == 1 and len(span) <= _LARGEST_SHARE * op.x.type.shape[axis]:
            moved = _upstream(op.input_tensors[0], axis, m)
            if any(isinstance(each, ops.Linear) for each in moved):
                m.exact = all(_keeps_bits(each, at, span) for each, (at, _) in moved.items())
                rest = picked._replace(x=_on_part(moved, span, m)).with_span(axis, range(len(span)))
                return rest.built(may_shrink=isinstance(op, ops.StridedSlice) and drops_axes(op))
    raise Decline


def _upstream(x: Tensor, axis: int, m: Match) -> dict[Op, tuple[int, _Cuts]]:
    """The ops of whose result only the slice is needed, last first, each with the axis of that and with its cuts."""
    moved: dict[Op, tuple[int, _Cuts]] = {}
    cuts: dict[Op, _Cuts] = {m.root: {x: axis}}
    pending = {producer} if (producer := m.peek(x, Op)) else set()
    while pending and len(moved) < _MOST_OPS:
        op = max(pending, key=m.graph.position)
        pending.remove(op)
        result = op.outputs[0]
        wanted, *others = {cuts.get(reader, {}).get(result) for reader in m.readers(result)} or {None}
        if wanted is None or others or len(op.outputs) > 1 or result in m.graph.exposed or isinstance(result, Const):
            continue
        try:
            cuts[op] = _cuts(op, wanted)
        except Decline:
            continue
        moved[op] = wanted, cuts[op]
        pending.update(filter(None, (m.peek(operand, Op) for operand in cuts[op])))
    return moved


def _cuts(op: Op, index: int) -> _Cuts:
    """For a part of the result along the axis at `index`. Declines if that needs all of the operands."""
    is_channel = index == op.type.rank - 1
    if isinstance(op, ops.Linear):
        require(op.weights is not op.x and (op.bias is None or op.bias.type.rank == 1))
    if isinstance(op, ops.FullyConnected) and not is_channel:  # its rows may lie along other axes in its input
        require(op.x.type.shape[-1:] == op.weights.type.shape[1:])
        groups = reshape_groups(op.x.type.shape[:-1], op.type.shape[:-1])
        sources = next((old for old, new in groups if new == (index,)), ())
        require(len(sources) == 1)
        return {op.input_tensors[0]: sources[0]}
    axes = op.axis_map()
    axis = next((axis for axis in axes.axes if axis.results == (index,)), None)
    if axis is None or len(axis.operands) != 1:
        raise Decline
    if isinstance(op, ops.Linear) and axis.operand_weights:
        return {constant(getattr(op, name)): at for name, at in axis.result_weights}
    is_pointwise = axis.use is Use.WINDOW and isinstance(op, ops.Convolution) and op.is_pointwise
    require((axis.use is Use.KEPT or is_pointwise) and not axis.result_weights and not axis.operand_weights)
    require(not is_channel or rounding_lanes(op) == 1)
    from_last = axis.operands[0] - axes.rank
    operands = (x for x in op.input_tensors if x in axes.operands and x.type.rank >= -from_last)
    return {x: x.type.rank + from_last for x in operands if x.type.shape[from_last] != 1}


def _keeps_bits(op: Op, axis: int, span: range) -> bool:
    """A float kernel's order of summing follows the sizes, and so does the rounding of a QUANTIZE."""
    return bool(op.type.quant) and not rounds_by_position(op, Shortened(axis, len(span)).type(op.type).size)


def _on_part(moved: Mapping[Op, tuple[int, _Cuts]], span: range, m: Match) -> Value:
    """The last of the ops, with each computing only `span` of its result."""
    parts: dict[tuple[Tensor, int], Value] = {}
    for op, (axis, cuts) in reversed(list(moved.items())):
        m.take(op)
        for cut in cuts.items():
            if cut not in parts:
                parts[cut] = _part(*cut, span)
        operands: dict[Value, Value] = {x: parts[x, at] for x, at in cuts.items()}
        move = Shortened(axis, len(span))
        new = op.with_axes([operands[op.x]], move, move) if isinstance(op, ops.Movement) else substituted(op, operands)
        last = parts[op.outputs[0], axis] = new.typed(move.type(op.type))
    return last


def _part(x: Tensor, axis: int, span: range) -> Value:
    if isinstance(x, Const):
        return x.rearranged(lambda array: array.take(span, axis))
    require(x.type.shape[axis] > 0 and not (x.type.quant and x.type.quant.per_channel))
    whole = Selection(x, whole_spans(x), Shortened(axis, len(span)).shape(x.type.shape))
    return whole.with_span(axis, span).built()
