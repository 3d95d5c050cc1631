"""Other ways to pick a regular block out of a tensor."""

import math

from circlefuse import ops
from circlefuse.ir import DYNAMIC, INT32, Const, Value, integers, require
from circlefuse.ops.axes import with_dim
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.common.selections import selection, whole_spans
from circlefuse.rules.expansions.operands import cast


@rule(exact=True)
def expand_to_slice(op: ops.StridedSlice | ops.Gather | ops.GatherNd, m: Match) -> Value:
    """x[i, a:b, None], or a gather of evenly spaced indices  ⇒  reshape(x[i : i + 1, a:b])

    The slice is a SLICE if it can be, and otherwise a STRIDED_SLICE that neither adds nor drops an axis.
    """
    picked = selection(op)
    if isinstance(op, ops.StridedSlice):
        require(picked.is_contiguous or op.shrink_axis_mask or op.new_axis_mask or op.ellipsis_mask)
    return picked.built()


@rule(exact=True)
def stride_to_reshape(op: ops.StridedSlice, m: Match) -> Value:
    """x[a::s]  ⇒  reshape(x, [n, s])[:, a]"""
    picked = selection(op)
    require(not picked.is_contiguous and all(span.step > 0 for span in picked.spans))
    covers = [_whole_strides(span, len(whole)) for span, whole in zip(picked.spans, whole_spans(op.x), strict=True)]
    block = picked._replace(spans=tuple(covers))
    shape = block.lengths
    result = block._replace(shape=shape).built()
    for axis, (span, cover) in enumerate(zip(picked.spans, covers, strict=True)):
        if span.step > 1:
            require(DYNAMIC not in shape[axis:])
            inner, offset = math.prod(shape[axis + 1 :]), span[0] - cover[0]
            rows = in_shape(result, (max(math.prod(shape[:axis]), DYNAMIC), len(span), span.step * inner))
            result = ops.Slice(rows, ops.vector((0, 0, offset * inner)), ops.vector((*rows.type.shape[:2], inner)))
            shape = with_dim(shape, axis, len(span))
    return in_shape(result, picked.shape)


@rule(exact=True)
def slice_to_strided_slice(op: ops.Slice, m: Match) -> Value:
    """slice(x, a, n)  ⇒  x[a : a + n : 1]"""
    return ops.strided_slice(op.x, op.index)


@rule(exact=True)
def slice_to_gather(op: ops.Slice | ops.StridedSlice, m: Match) -> Value:
    """x[a:b:s]  ⇒  gather(x, [a, a + s, …]), along each axis that is cut

    This is how a GPU reverses an axis.
    """
    picked, result = selection(op), op.x
    for axis in picked.cut_axes:
        result = ops.Gather(result, ops.vector(tuple(picked.spans[axis])), axis)
    return in_shape(result, picked.shape)


@rule(exact=True)
def moving_slice_to_gather(op: ops.Slice, m: Match) -> Value:
    """slice(x, a, n), with a computed  ⇒  gather(x, a + [0, 1, …, n − 1]), along each axis that is cut"""
    sizes, result = integers(op.size), op.x
    require(not isinstance(op.begin, Const) and op.x.type.is_static and min(sizes, default=0) > 0)
    for axis, (size, full) in enumerate(zip(sizes, op.x.type.shape, strict=True)):
        if size != full:
            start = ops.Slice(cast(op.begin, INT32), ops.vector((axis,)), ops.vector((1,)))
            indices = ops.Add(in_shape(start, (1, 1)), ops.vector(tuple(range(size))).reshaped((1, size)))
            result = ops.Gather(result, in_shape(indices, (size,)), axis)
    return result


@rule(exact=True)
def unpack_to_split(op: ops.Unpack, m: Match) -> Replacement:
    """unpack(x)  ⇒  split(reshape(x)), or a reshape of each part of split(x)

    The axis is merged with the next one if there is one, so that a single reshape serves all the parts.
    """
    axis, part = op.cut_axis, op.type.shape
    is_merged = axis < len(part) and part[axis] != DYNAMIC
    x = in_shape(op.x, with_dim(part, axis, op.num * part[axis])) if is_merged else op.x
    split = ops.Split(Const(axis), x, op.num)
    return {output: in_shape(split.result(index), part) for index, output in enumerate(op.outputs)}


def _whole_strides(span: range, size: int) -> range:
    """A stretch of an axis that holds one element of `span` in each of its strides."""
    length = len(span) * span.step
    require(length <= size, "the axis is too short for its last stride")
    start = min(span[0], size - length)
    return range(start, start + length)
