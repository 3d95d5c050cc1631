"""Ops that reshape, permute, pad or repeat one tensor."""

import math
from enum import Enum

import numpy as np

from circlefuse.ir import DYNAMIC, INT32, Const, DType, Op, Shape, TensorType, Value, integers, record, require
from circlefuse.ir.types import may_be_equal
from circlefuse.ops.axes import normalized, total
from circlefuse.ops.window import Pair


class Movement(Op):
    """Copies elements of `x` as they are stored, so the result has its type and quantization."""

    x: Value

    def infer(self) -> TensorType:
        return self.x.type.with_shape(self.infer_shape(self.x.type.shape))

    def infer_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError


class Reshaping(Movement):
    """Keeps every element, in order."""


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


def reshape(x: Value, shape: Shape) -> Value:
    """`x` in this shape, of which one dimension at most may be dynamic."""
    require(shape.count(DYNAMIC) <= 1, "more than one dimension is dynamic")
    return Reshape(x, vector(shape), shape)


def vector(numbers: Shape) -> Const:
    """A shape, permutation or list of axes as an operand."""
    return Const(np.array(numbers, np.int32))


@record("SQUEEZE", "SqueezeOptions")
class Squeeze(Reshaping):
    x: Value
    squeeze_dims: Shape = ()

    def infer_shape(self, shape: Shape) -> Shape:
        require(self.squeeze_dims or DYNAMIC not in shape)
        axes = {normalized(axis, len(shape)) for axis in self.squeeze_dims}
        return tuple(d for i, d in enumerate(shape) if (i not in axes if axes else d != 1))


@record("EXPAND_DIMS")
class ExpandDims(Reshaping):
    x: Value
    axis: Value

    def infer_shape(self, shape: Shape) -> Shape:
        (axis,) = integers(self.axis)
        axis = normalized(axis, len(shape) + 1)
        return (*shape[:axis], 1, *shape[axis:])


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


@record()
class Padded(Movement):
    x: Value
    paddings: Value

    @property
    def amounts(self) -> tuple[Pair, ...]:
        """Before and after, for each axis."""
        return _pairs(self.paddings)

    def infer_shape(self, shape: Shape) -> Shape:
        if any(min(pair) < 0 for pair in self.amounts):
            raise ValueError("a padding is negative")
        return tuple(total((d, *pair)) for d, pair in zip(shape, self.amounts, strict=True))


@record("PAD")
class Pad(Padded):
    """With real zeros."""


@record("PADV2")
class PadV2(Padded):
    fill: Value


class MirrorPadMode(Enum):
    REFLECT = "REFLECT"
    SYMMETRIC = "SYMMETRIC"


@record("MIRROR_PAD", "MirrorPadOptions")
class MirrorPad(Padded):
    mode: MirrorPadMode = MirrorPadMode.REFLECT


@record("TILE")
class Tile(Movement):
    x: Value
    multiples: Value

    def infer_shape(self, shape: Shape) -> Shape:
        return tuple(max(d * n, DYNAMIC) for d, n in zip(shape, integers(self.multiples), strict=True))


@record("BROADCAST_TO")
class BroadcastTo(Movement):
    x: Value
    shape: Value

    def infer_shape(self, shape: Shape) -> Shape:
        return integers(self.shape)


@record("SPACE_TO_BATCH_ND")
class SpaceToBatch(Movement):
    x: Value
    block_shape: Value
    paddings: Value

    def infer_shape(self, shape: Shape) -> Shape:
        blocks = _blocks(self.block_shape, self.paddings)
        padded = [total((d, *pair)) for d, pair in zip(shape[1:-1], _pairs(self.paddings), strict=True)]
        sizes = [d // block for d, block in zip(padded, blocks, strict=True)]
        return (max(shape[0] * math.prod(blocks), DYNAMIC), *sizes, shape[-1])


@record("BATCH_TO_SPACE_ND")
class BatchToSpace(Movement):
    x: Value
    block_shape: Value
    crops: Value

    def infer_shape(self, shape: Shape) -> Shape:
        blocks = _blocks(self.block_shape, self.crops)
        axes = zip(shape[1:-1], blocks, _pairs(self.crops), strict=True)
        sizes = [DYNAMIC if d == DYNAMIC else d * block - sum(crop) for d, block, crop in axes]
        return (shape[0] // math.prod(blocks), *sizes, shape[-1])


@record("SHAPE", "ShapeOptions")
class ShapeOf(Op):
    x: Value
    out_type: DType = INT32

    def infer(self) -> TensorType:
        return TensorType((self.x.type.rank,), self.out_type)


@record("FILL")
class Fill(Op):
    shape: Value
    value: Value

    def infer(self) -> TensorType:
        if self.value.type.size != 1:
            raise ValueError("the value to fill with is not one number")
        return self.value.type.with_shape(integers(self.shape))


@record("ONE_HOT", "OneHotOptions")
class OneHot(Op):
    indices: Value
    depth: Value
    on: Value
    off: Value
    axis: int = 0

    def infer(self) -> TensorType:
        shape, (depth,) = self.indices.type.shape, integers(self.depth)
        axis = normalized(self.axis, len(shape) + 1)
        return self.on.type.with_shape((*shape[:axis], depth, *shape[axis:]))


def _blocks(block_shape: Value, amounts: Value) -> Shape:
    blocks = integers(block_shape)
    if not may_be_equal(amounts.type.shape, (len(blocks), 2)):
        raise ValueError("there is not one pair of amounts for each block size")
    return blocks


def _pairs(value: Value) -> tuple[Pair, ...]:
    numbers = integers(value)
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))
