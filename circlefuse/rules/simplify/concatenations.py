"""Concatenations and packs."""

import math
from collections import Counter

from circlefuse import ops
from circlefuse.ir import DYNAMIC, Decline, Op, Tensor, Value, require
from circlefuse.ir.build import expressions
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.common.selections import Selection, Slicing, Splitting, drops_axes, selection

Joining = ops.Concatenation | ops.Pack

# XNNPACK takes a concatenation of up to five parts, and TFLite Micro of up to ten.
_PART_LIMITS = (5, 10)


@rule(exact=True)
def simplify_concatenation(op: Joining, m: Match) -> Value:
    """concat(x)  ⇒  x

    Empty parts are dropped, and a PACK of one tensor is a reshape.
    """
    axis = op.joined_axis
    parts = [part for part in op.parts if isinstance(op, ops.Pack) or part.type.shape[axis] != 0]
    require(len(parts) == 1 or 0 < len(parts) < len(op.parts))
    if len(parts) > 1:
        return op.with_inputs(parts).typed(op.type)
    return in_shape(parts[0], op.type.shape) if isinstance(op, ops.Pack) else parts[0]


@rule(exact=True)
def merge_concatenations(op: ops.Concatenation, m: Match) -> Value:
    """concat(concat(a, b), c)  ⇒  concat(a, b, c)

    Unless that makes more parts than a runtime takes.
    """
    axis, parts = op.joined_axis, list[Value]()
    room = next((limit for limit in _PART_LIMITS if len(op.parts) <= limit), math.inf) - len(op.parts)
    uses = Counter(op.parts)  # a part that is repeated would bring its own parts along each time
    for part in op.parts:
        inner = m.peek(part, ops.Concatenation) if uses[part] == 1 and m.is_private(part) else None
        is_mergeable = inner is not None and inner.joined_axis == axis and _only_copies(inner)
        if inner is not None and is_mergeable and len(inner.parts) - 1 <= room:
            room -= len(inner.parts) - 1
            parts += m.absorb(part, ops.Concatenation).parts
        else:
            parts.append(part)
    require(m.absorbed)
    return op.with_inputs(parts).typed(op.type)


@rule(exact=True)
def slice_concatenation(op: Slicing | Splitting, m: Match) -> Replacement:
    """concat(a, b)[i]  ⇒  a[i]

    For a slice, or every piece of a split, that lies within one part of a concatenation or pack.
    """
    joined = m.peek(op.x, Op)
    if not isinstance(joined, Joining) or not _only_copies(joined):
        raise Decline
    m.take(joined, may_stay=True)
    results: dict[Tensor, Value] = {}
    for index, result in enumerate(op.outputs):
        picked = _within_part(selection(op, index), joined)
        require(len(op.outputs) == 1 or not picked.cut_axes)
        results[result] = picked.built(may_shrink=drops_axes(op))
    require(len(list(expressions(results.values()))) <= 1 + m.is_private(op.x))
    return results


@rule(exact=True)
def rejoin_slices(op: Joining, m: Match) -> Value:
    """concat(x[a:b], x[b:c])  ⇒  x[a:c]

    Also undoes a SPLIT by its CONCATENATION, and an UNPACK by its PACK.
    """
    require(len(op.parts) > 1)
    first, *rest = (_selected(part, m) for part in op.parts)
    require(all(piece.x is first.x for piece in rest) and _only_copies(op))
    pairs = zip(first.spans, rest[0].spans, strict=True)
    axis = next((axis for axis, (a, b) in enumerate(pairs) if a != b), None)
    if axis is None:
        raise Decline
    # Both interleave their parts in as many runs, whatever reshapes lie between.
    require(math.prod(first.lengths[:axis]) == math.prod(op.type.shape[: op.joined_axis]))
    require(abs(math.prod(first.lengths)) == op.parts[0].type.size)  # else a reshape has changed the dynamic size
    require(first.lengths.count(DYNAMIC) == op.type.shape.count(DYNAMIC) <= 1 and first.spans[axis].step == 1)
    end = first.spans[axis].stop
    for piece in rest:
        following = range(end, end + len(piece.spans[axis]))
        require(piece.spans == first.with_span(axis, following).spans)
        end = following.stop
    return first.with_span(axis, range(first.spans[axis].start, end))._replace(shape=op.type.shape).built()


def _only_copies(op: Joining) -> bool:
    """An old uint8 concatenation also rescales its parts."""
    return all(part.type.quant == op.type.quant for part in op.parts)


def _selected(part: Value, m: Match) -> Selection:
    op = m.through(part, ops.Movement)
    if isinstance(op, ops.Reshaping):
        part = op.x
        op = m.through(part, ops.Movement)
    if not isinstance(op, Slicing | Splitting):
        raise Decline
    assert isinstance(part, Tensor)
    return selection(op, op.outputs.index(part))


def _within_part(picked: Selection, joined: Joining) -> Selection:
    axis = joined.joined_axis
    span = picked.spans[axis]
    if isinstance(joined, ops.Pack):
        require(len(span) == 1)
        return Selection(joined.parts[span[0]], (*picked.spans[:axis], *picked.spans[axis + 1 :]), picked.shape)
    start = 0
    for part in joined.parts:
        size = part.type.shape[axis]
        require(size != DYNAMIC)
        if start <= span[0] < start + size and start <= span[-1] < start + size:
            # A part may be dynamic where the others tell the result's size.
            require(part.type.shape.count(DYNAMIC) == joined.type.shape.count(DYNAMIC))
            return picked.with_span(axis, range(span.start - start, span.stop - start, span.step))._replace(x=part)
        start += size
    raise Decline
