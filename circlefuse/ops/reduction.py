"""Ops that combine neighbouring elements without weights: pools, reductions, resizes, softmax."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from circlefuse.ir import (
    DYNAMIC,
    INT32,
    Array,
    AxisMap,
    AxisMove,
    Const,
    DType,
    Op,
    Shape,
    TensorType,
    Use,
    Value,
    integers,
    record,
    require,
)
from circlefuse.ir.types import along
from circlefuse.ops.activation import Activation, Fusable
from circlefuse.ops.axes import normalized
from circlefuse.ops.elementwise import real
from circlefuse.ops.movement import like
from circlefuse.ops.window import Padding, Pair, Window, Windowed


@record(options_table="Pool2DOptions")
class Pool(Fusable, Windowed):
    """Padding is left out of the maximum or the average; it is not zeros."""

    x: Value
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Padding = Padding.VALID
    activation: Activation = Activation.NONE

    @property
    def windows(self) -> tuple[Window, Window]:
        return self.slide(self.kernel, (1, 1))

    def infer(self) -> TensorType:
        return self.x.type.with_shape(self.output_shape(self.x.type.shape[-1]))


@record("MAX_POOL_2D")
class MaxPool2D(Pool):
    def evaluate(self, *data: Array) -> Array:
        return np.asarray(self.patches(real(data[0]), -np.inf).max((-2, -1)))


@record("AVERAGE_POOL_2D")
class AveragePool2D(Pool):
    def evaluate(self, *data: Array) -> Array:
        x = real(data[0])
        return np.asarray(self.patches(x, 0).sum((-2, -1)) / self.patches(np.ones_like(x), 0).sum((-2, -1)))


@record(options_table="ReducerOptions")
class Reduction(Op):
    formula: ClassVar[Callable[..., Any]]

    x: Value
    axis: Value
    keep_dims: bool = False

    @property
    def axes(self) -> Shape:
        """The reduced axes: positive, sorted, and each once."""
        return tuple(sorted({normalized(axis, self.x.type.rank) for axis in integers(self.axis)}))

    def infer(self) -> TensorType:
        axes, dims = self.axes, enumerate(self.x.type.shape)
        return self.x.type.with_shape(tuple(1 if i in axes else d for i, d in dims if self.keep_dims or i not in axes))

    @property
    def data_operands(self) -> tuple[Value, ...]:
        return (self.x,)

    def evaluate(self, *data: Array) -> Array:
        require(data[0].size)
        return np.asarray(type(self).formula(data[0], self.axes, keepdims=self.keep_dims))

    def axis_map(self) -> AxisMap:
        axes = AxisMap.of([self.x], dict.fromkeys(self.axes, Use.REDUCED))
        return axes if self.keep_dims else axes.without(self.axes)

    def with_axes(self, operands: Sequence[Value], before: AxisMove, after: AxisMove) -> Op:
        return replace(self, x=operands[0], axis=like(self.axis, before.axes(self.axes)))


@record("MEAN")
class Mean(Reduction):
    formula = staticmethod(np.mean)

    def evaluate(self, *data: Array) -> Array:
        require(data[0].dtype.kind == "f")  # kernels round a mean of integers in different ways
        return super().evaluate(*data)


@record("SUM")
class Sum(Reduction):
    formula = staticmethod(np.sum)
    may_overflow = True


@record("REDUCE_MAX")
class ReduceMax(Reduction):
    formula = staticmethod(np.max)
    is_exact = True


@record("REDUCE_MIN")
class ReduceMin(Reduction):
    formula = staticmethod(np.min)
    is_exact = True


@record("REDUCE_PROD")
class ReduceProd(Reduction):
    formula = staticmethod(np.prod)
    may_overflow = True


@record("CUMSUM", "CumsumOptions")
class Cumsum(Op):
    may_overflow = True

    x: Value
    axis: Value
    exclusive: bool = False
    reverse: bool = False

    def infer(self) -> TensorType:
        return self.x.type

    @property
    def data_operands(self) -> tuple[Value, ...]:
        return (self.x,)

    def evaluate(self, *data: Array) -> Array:
        (axis,) = integers(self.axis)
        order = slice(None, None, -1 if self.reverse else 1)
        terms = np.moveaxis(data[0], axis, 0)[order]
        if self.exclusive:
            terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
        return np.moveaxis(terms.cumsum(0)[order], 0, axis)


@record()
class ArgExtreme(Op):
    """The index of the first greatest or least element along one axis."""

    formula: ClassVar[Callable[..., Any]]

    x: Value
    axis: Value
    output_type: DType = INT32

    def infer(self) -> TensorType:
        (axis,) = integers(self.axis)
        shape, axis = self.x.type.shape, normalized(axis, self.x.type.rank)
        return TensorType(shape[:axis] + shape[axis + 1 :], self.output_type)

    @property
    def data_operands(self) -> tuple[Value, ...]:
        return (self.x,)

    def evaluate(self, *data: Array) -> Array:
        require(not np.isnan(data[0]).any())  # kernels differ on it
        return np.asarray(type(self).formula(data[0], integers(self.axis)[0]))


@record("ARG_MAX", "ArgMaxOptions")
class ArgMax(ArgExtreme):
    formula = staticmethod(np.argmax)


@record("ARG_MIN", "ArgMinOptions")
class ArgMin(ArgExtreme):
    formula = staticmethod(np.argmin)


@record()
class Resize(Op):
    x: Value
    size: Value
    align_corners: bool = False
    half_pixel_centers: bool = False

    def infer(self) -> TensorType:
        batch, _, _, channels = self.x.type.shape
        height, width = integers(self.size) if isinstance(self.size, Const) else (DYNAMIC, DYNAMIC)
        return self.x.type.with_shape((batch, height, width, channels))

    @property
    def data_operands(self) -> tuple[Value, ...]:
        return (self.x,)

    def axis_map(self) -> AxisMap:
        return AxisMap.of([self.x]).pinned(0, Use.KEPT).pinned(-3, Use.MIXED).pinned(-2, Use.MIXED).pinned(-1, Use.KEPT)

    def evaluate(self, *data: Array) -> Array:
        require(not (self.align_corners and self.half_pixel_centers))
        image = data[0]
        for axis, size in enumerate(integers(self.size), 1):
            gap = self.align_corners and size > 1
            scale = np.float32(image.shape[axis] - gap) / np.float32(size - gap)
            centres = np.arange(size, dtype=np.float32) + np.float32(self.half_pixel_centers / 2)
            image = self.sampled(image, axis, centres * scale)  # in float32, so that ties fall as in the kernels
        return image

    def sampled(self, image: Array, axis: int, positions: Array) -> Array:
        """The image's values at these places along one axis."""
        raise NotImplementedError


@record("RESIZE_BILINEAR", "ResizeBilinearOptions")
class ResizeBilinear(Resize):
    def sampled(self, image: Array, axis: int, positions: Array) -> Array:
        below, share = np.divmod(positions - self.half_pixel_centers / 2, 1)
        first, second = (np.take(real(image), below.astype(int) + step, axis, mode="clip") for step in (0, 1))
        return np.asarray(first + (second - first) * along(share, axis, image.ndim))


@record("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions")
class ResizeNearestNeighbor(Resize):
    is_exact = True

    def sampled(self, image: Array, axis: int, positions: Array) -> Array:
        return np.asarray(np.take(image, (positions + self.align_corners / 2).astype(int), axis, mode="clip"))


@record("SOFTMAX", "SoftmaxOptions")
class Softmax(Op):
    """Along the last axis."""

    fixed_range = 0.0, 1.0

    x: Value
    beta: float = 1.0

    def infer(self) -> TensorType:
        return self.x.type.with_quant(None)

    def evaluate(self, *data: Array) -> Array:
        x = real(data[0])
        powers = np.exp(self.beta * (x - x.max(-1, keepdims=True)))
        return np.asarray(powers / powers.sum(-1, keepdims=True))

    def axis_map(self) -> AxisMap:
        require(self.x.type.rank)
        return AxisMap.of([self.x]).pinned(-1, Use.MIXED)
