"""The ops that can work in any layout, and how each is written in another.

A *layout* is a permutation: a tensor t in layout p is held as transpose(t, p).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlefuse import ops
from circlefuse.ir import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    QUANTIZED_TYPES,
    Const,
    Op,
    Tensor,
    Value,
    constant,
    integers,
    require,
)
from circlefuse.ops.axes import at_rank, normalized
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.layout.permutations import (
    AxisGroups,
    Permutation,
    carried,
    identity,
    inverse,
    permuted,
    reshape_groups,
)

_ManyOperands = ops.Elementwise | ops.Select | ops.Concatenation | ops.Pack
_AlongLastAxis = ops.Softmax | ops.FullyConnected
_OneOperand = (
    ops.Padded | ops.Tile | ops.Slice | ops.StridedSlice | ops.Split | ops.SplitV | ops.Unpack | ops.Gather
    | ops.Reshaping | ops.Reduction | _AlongLastAxis
)  # fmt: skip

_TRANSPOSABLE = (FLOAT32, INT32, INT64, BOOL, *QUANTIZED_TYPES)


class Frame(NamedTuple):
    """The layouts in which an op reads and writes."""

    operands: Permutation
    results: Permutation


def data_operands(op: Op) -> list[Tensor]:
    """The operands that have a layout, as against axes, sizes and weights."""
    values = (op.x,) if isinstance(op, _OneOperand) else op.inputs
    return [value for value in values if isinstance(value, Tensor)]


def rounds_by_layout(op: Op) -> bool:
    """Whether the op's kernel, or the order in which it sums, depends on the layout."""
    return isinstance(op, ops.Mean | ops.Sum | ops.ReduceProd | _AlongLastAxis) and op.type.is_real


def frame_of(op: Op, tensor: Tensor, layout: Permutation) -> Frame:
    """The frame in which `op` has `tensor`, an operand or a result, in this layout. Declines if there is none."""
    require(isinstance(op, _ManyOperands | _OneOperand) and is_rewritable(op))
    operands = data_operands(op)
    require(all(map(_can_move, (*operands, *op.outputs))))
    if isinstance(op, _OneOperand):
        require(all(value is None or value is op.x or isinstance(value, Const) for value in op.inputs))
        require(not isinstance(op, ops.Movement) or all(type.quant == op.x.type.quant for type in op.types))
    rank, groups = max(operand.type.rank for operand in operands), _groups(op)
    if tensor in op.outputs:
        backward = groups and [(targets, sources) for sources, targets in groups]
        frame = Frame(layout if backward is None else carried(layout, backward, rank), layout)
    else:
        require(len(layout) == rank)
        frame = Frame(layout, layout if groups is None else carried(layout, groups, op.type.rank))
    _require_suitable(op, frame.operands)
    return frame


def in_frame(op: Op, frame: Frame, operands: Sequence[Value]) -> Op:
    """`op` on data operands that are in the frame's layout. It keeps its origin."""
    moved = _rewritten(op, frame, operands)
    moved = moved.typed(*(type.with_shape(permuted(type.shape, frame.results)) for type in op.types))
    moved.origin = op.origin
    return moved


def _can_move(tensor: Tensor) -> bool:
    type = tensor.type
    if isinstance(tensor, Const):
        storage = tensor.storage
        return type.size == 1 or not (storage.is_packed or storage.type.dtype.numpy is None)
    return type.dtype in _TRANSPOSABLE and not tensor.is_variable and not (type.quant and type.quant.per_channel)


def _groups(op: Op) -> AxisGroups | None:
    """Which axes of the operands become which of the results; None if each stays what it is."""
    match op:
        case ops.Reduction() if not op.keep_dims:
            return _without(op.axes, op.x.type.rank)
        case ops.Unpack():
            return _without([normalized(op.axis, op.x.type.rank)], op.x.type.rank)
        case ops.StridedSlice():
            require(None not in op.index and all(v.type.dtype is INT32 for v in (op.begin, op.end, op.strides)))
            return _without([i for i, entry in enumerate(op.index) if isinstance(entry, int)], op.x.type.rank)
        case ops.Squeeze(squeeze_dims=axes) if axes:
            return _without([normalized(axis, op.x.type.rank) for axis in axes], op.x.type.rank)
        case ops.Pack() | ops.ExpandDims():
            return [(fewer, more) for more, fewer in _without([_new_axis(op)], op.type.rank)]
        case ops.Reshaping():
            return reshape_groups(op.x.type.shape, op.type.shape)
        case ops.Gather():
            require(op.indices.type.rank == 1 and op.batch_dims == 0)
        case ops.Select():
            require(op.condition.type.rank == op.type.rank)
        case ops.FullyConnected():
            require(op.keep_num_dims)
    return None


def _without(axes: Sequence[int], rank: int) -> AxisGroups:
    return [((axis,), (i,)) for i, axis in enumerate(axis for axis in range(rank) if axis not in axes)]


def _new_axis(op: ops.Pack | ops.ExpandDims) -> int:
    return normalized(op.axis if isinstance(op, ops.Pack) else integers(op.axis)[0], op.type.rank)


def _require_suitable(op: Op, layout: Permutation) -> None:
    keeps_last_axis = layout[-1:] == identity(len(layout))[-1:]
    require(keeps_last_axis or not isinstance(op, _AlongLastAxis))
    if isinstance(op, ops.Prelu):  # delegates take slopes along the last axis only
        slopes = at_rank(op.b.type.shape, len(layout))
        require(keeps_last_axis or op.b.type.size == 1 or slopes[-1] != op.b.type.size)


def _rewritten(op: Op, frame: Frame, operands: Sequence[Value]) -> Op:
    layout, x = frame.operands, operands[0]

    def place(axis: int) -> int:
        return inverse(layout)[axis]

    def axis_operand(value: Value) -> Const:
        axes = [place(axis) for axis in integers(value)]
        return Const(np.reshape(np.array(sorted(axes), constant(value).raw.dtype), value.type.shape))

    def per_axis(value: Value) -> Const:
        return constant(value).rearranged(lambda array: array[list(layout)])

    match op:
        case ops.Concatenation():
            return replace(op, parts=tuple(operands), axis=place(op.axis))
        case ops.Pack():
            return replace(op, parts=tuple(operands), axis=frame.results.index(_new_axis(op)))
        case ops.Padded():
            return replace(op, x=x, paddings=per_axis(op.paddings))
        case ops.Tile():
            return replace(op, x=x, multiples=per_axis(op.multiples))
        case ops.Slice():
            return replace(op, x=x, begin=per_axis(op.begin), size=per_axis(op.size))
        case ops.StridedSlice():
            return strided_slice(x, permuted(op.index, layout))
        case ops.Split() | ops.SplitV() | ops.Reduction():
            return replace(op, x=x, axis=axis_operand(op.axis))
        case ops.Unpack() | ops.Gather():
            return replace(op, x=x, axis=place(op.axis))
        case ops.Squeeze(squeeze_dims=axes) if axes:
            return replace(op, x=x, squeeze_dims=tuple(sorted(map(place, axes))))
        case ops.ExpandDims():
            return replace(op, x=x, axis=ops.vector((frame.results.index(_new_axis(op)),)))
        case ops.Reshaping():
            shape = permuted(op.type.shape, frame.results)
            return ops.Reshape(x, ops.vector(shape), shape)
    return op.with_inputs([*operands, *op.inputs[len(operands) :]])


def strided_slice(x: Value, index: Sequence[slice | int | None]) -> Op:
    """x[index], for an index that adds no axis."""
    spans = [entry if isinstance(entry, slice) else slice(entry, (entry or 0) + 1) for entry in index]

    def mask(flags: Sequence[bool]) -> int:
        return sum(flag << axis for axis, flag in enumerate(flags))

    return ops.StridedSlice(
        x,
        ops.vector(tuple(span.start or 0 for span in spans)),
        ops.vector(tuple(span.stop or 0 for span in spans)),
        ops.vector(tuple(span.step or 1 for span in spans)),
        begin_mask=mask([span.start is None for span in spans]),
        end_mask=mask([span.stop is None for span in spans]),
        shrink_axis_mask=mask([isinstance(entry, int) for entry in index]),
    )
