"""Ops that reshape, permute or repeat one tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from circlefuse.ir import (
    DYNAMIC,
    INT32,
    Array,
    Axis,
    AxisMap,
    AxisMove,
    Const,
    Op,
    Shape,
    TensorType,
    Use,
    Value,
    constant,
    integers,
    record,
    require,
)
from circlefuse.ir.sealed import assign
from circlefuse.ops.axes import normalized, reshape_groups
from circlefuse.ops.window import Pair


class Movement(Op):
    """Copies elements of `x` as they are stored, so the result has its type and quantization."""

    is_exact = True

    x: Value

    def infer(self) -> TensorType:
        return self.x.type.with_shape(self.infer_shape(self.x.type.shape))

    def infer_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    @property
    def data_operands(self) -> tuple[Value, ...]:
        return (self.x,)

    def moves(self) -> list[Callable[[Array], Array]]:
        """For each result, the function that makes its elements from those of `x`."""
        return [self.evaluate]


class Reshaping(Movement):
    """Keeps every element, in order."""

    def evaluate(self, *data: Array) -> Array:
        return data[0].reshape(self.type.shape)

    def axis_map(self) -> AxisMap:
        require(self.x.type.shape.count(DYNAMIC) <= 1)
        groups = reshape_groups(self.x.type.shape, self.type.shape)
        axes = (Axis(old, new, Use.KEPT if len(old) == len(new) == 1 else Use.REGROUPED) for old, new in groups)
        return AxisMap((self.x,), tuple(axes))

    def with_axes(self, operands: Sequence[Value], before: AxisMove, after: AxisMove) -> Op:
        op = reshape(operands[0], after.shape(self.type.shape))
        assign(op, origin=self.origin)
        return op


@record("RESHAPE", "ReshapeOptions")
class Reshape(Reshaping):
    x: Value
    shape: Value | None
    new_shape: Shape = ()
    """Old files give the shape here. Kernels prefer `shape` if it is a vector of int32."""

    @property
    def requested(self) -> Shape:
        """The shape asked for, where −1 means "the rest"."""
        if self.shape is not None and self.shape.type.rank == 1 and self.shape.type.dtype is INT32:
            return integers(self.shape)
        require(self.shape is None or self.shape.type.ranked)
        return () if self.new_shape == (0,) else self.new_shape

    def infer_shape(self, shape: Shape) -> Shape:
        requested = self.requested
        known = math.prod(d for d in requested if d != -1)
        if requested.count(-1) > 1 or min(requested, default=0) < -1:
            raise ValueError(f"{list(requested)} is not a shape")
        if DYNAMIC in shape:
            return requested
        result = tuple(math.prod(shape) // known if d == -1 else d for d in requested)
        if math.prod(result) != math.prod(shape):
            raise ValueError(f"{list(shape)} cannot be reshaped to {list(requested)}")
        return result


def reshape(x: Value, shape: Shape) -> Reshape:
    """`x` in this shape, of which one dimension at most may be dynamic."""
    require(shape.count(DYNAMIC) <= 1, "more than one dimension is dynamic")
    return Reshape(x, vector(shape), shape)


def vector(numbers: Shape) -> Const:
    """A shape, permutation or list of axes as an operand."""
    return Const(np.array(numbers, np.int32))


def like(operand: Value, numbers: Sequence[int] | Sequence[Pair]) -> Const:
    """Other numbers for an operand such as an axis, in its element type, and as a scalar if it is one."""
    array = np.array(numbers, constant(operand).raw.dtype)
    return Const(array.reshape(()) if array.size == 1 and not operand.type.rank else array)


@record("SQUEEZE", "SqueezeOptions")
class Squeeze(Reshaping):
    x: Value
    squeeze_dims: Shape = ()

    @property
    def axes(self) -> Shape:
        return tuple(sorted({normalized(axis, self.x.type.rank) for axis in self.squeeze_dims}))

    def infer_shape(self, shape: Shape) -> Shape:
        require(self.squeeze_dims or DYNAMIC not in shape)
        axes = self.axes
        if any(shape[axis] not in (1, DYNAMIC) for axis in axes):
            raise ValueError("an axis that it drops is not of size 1")
        return tuple(d for i, d in enumerate(shape) if (i not in axes if axes else d != 1))

    def axis_map(self) -> AxisMap:
        if not self.axes:
            return super().axis_map()
        return AxisMap.of([self.x], dict.fromkeys(self.axes, Use.INDEXED)).without(self.axes)

    def with_axes(self, operands: Sequence[Value], before: AxisMove, after: AxisMove) -> Op:
        if not self.axes:
            return super().with_axes(operands, before, after)
        return replace(self, x=operands[0], squeeze_dims=before.axes(self.axes))


@record("EXPAND_DIMS")
class ExpandDims(Reshaping):
    x: Value
    axis: Value

    @property
    def new_axis(self) -> int:
        (axis,) = integers(self.axis)
        return normalized(axis, self.x.type.rank + 1)

    def infer_shape(self, shape: Shape) -> Shape:
        return (*shape[: self.new_axis], 1, *shape[self.new_axis :])

    def axis_map(self) -> AxisMap:
        return AxisMap.of([self.x]).with_new_axis(self.new_axis)

    def with_axes(self, operands: Sequence[Value], before: AxisMove, after: AxisMove) -> Op:
        return replace(self, x=operands[0], axis=vector((after.axis(self.new_axis),)))


@record("TRANSPOSE")
class Transpose(Movement):
    x: Value
    perm: Value

    @property
    def permutation(self) -> Shape:
        """Axis i of the result is axis permutation[i] of the input."""
        return tuple(normalized(axis, self.x.type.rank) for axis in integers(self.perm))

    def infer_shape(self, shape: Shape) -> Shape:
        permutation = self.permutation
        if sorted(permutation) != list(range(len(shape))):
            raise ValueError(f"{list(permutation)} is not a permutation")
        return tuple(shape[axis] for axis in permutation)

    def evaluate(self, *data: Array) -> Array:
        return data[0].transpose(self.permutation)

    def axis_map(self) -> AxisMap:
        return AxisMap((self.x,), tuple(Axis((old,), (new,)) for new, old in enumerate(self.permutation)))

    def with_axes(self, operands: Sequence[Value], before: AxisMove, after: AxisMove) -> Op:
        require(operands[0].type.rank == self.x.type.rank)
        sources = {new: before.axis(old) for new, old in enumerate(self.permutation)}
        return replace(self, x=operands[0], perm=vector(after.placed(sources, self.permutation)))


@record("TILE")
class Tile(Movement):
    x: Value
    multiples: Value

    def infer_shape(self, shape: Shape) -> Shape:
        return tuple(max(d * n, DYNAMIC) for d, n in zip(shape, integers(self.multiples), strict=True))

    @property
    def repeated_axes(self) -> dict[int, int]:
        return {axis: count for axis, count in enumerate(integers(self.multiples)) if count != 1}

    def evaluate(self, *data: Array) -> Array:
        return np.tile(data[0], integers(self.multiples))

    def axis_map(self) -> AxisMap:
        return AxisMap.of([self.x], dict.fromkeys(self.repeated_axes, Use.INDEXED))

    def with_axes(self, operands: Sequence[Value], before: AxisMove, after: AxisMove) -> Op:
        (x,) = operands
        counts = before.placed(self.repeated_axes, [1] * x.type.rank)
        return replace(self, x=x, multiples=like(self.multiples, counts))


@record("BROADCAST_TO")
class BroadcastTo(Movement):
    x: Value
    shape: Value

    def infer_shape(self, shape: Shape) -> Shape:
        return integers(self.shape)

    def evaluate(self, *data: Array) -> Array:
        return np.broadcast_to(data[0], integers(self.shape))
