"""Ops that combine all elements along some axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from circlefuse.ir import (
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
from circlefuse.ops.axes import normalized
from circlefuse.ops.movement import like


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
        if isinstance(self.axis, Const):
            (axis,) = integers(self.axis)
            normalized(axis, self.x.type.rank)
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
