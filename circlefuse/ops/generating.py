"""Ops that make a tensor from a shape or from indices, and the one that gives a shape."""

import numpy as np

from circlefuse.ir import INT32, Array, DType, Op, TensorType, Value, constant, integers, record
from circlefuse.ops.axes import normalized


@record("SHAPE", "ShapeOptions")
class ShapeOf(Op):
    x: Value
    out_type: DType = INT32

    def infer(self) -> TensorType:
        return TensorType((self.x.type.rank,), self.out_type)


@record("FILL")
class Fill(Op):
    is_exact = True

    shape: Value
    value: Value

    def infer(self) -> TensorType:
        if self.value.type.size != 1:
            raise ValueError("the value to fill with is not one number")
        return self.value.type.with_shape(integers(self.shape))

    @property
    def data_operands(self) -> tuple[Value, ...]:
        return (self.value,)

    def evaluate(self, *data: Array) -> Array:
        return np.full(integers(self.shape), data[0].item(), data[0].dtype)


@record("ONE_HOT", "OneHotOptions")
class OneHot(Op):
    is_exact = True

    indices: Value
    depth: Value
    on: Value
    off: Value
    axis: int = 0

    def infer(self) -> TensorType:
        shape, (depth,) = self.indices.type.shape, integers(self.depth)
        axis = normalized(self.axis, len(shape) + 1)
        return self.on.type.with_shape((*shape[:axis], depth, *shape[axis:]))

    @property
    def data_operands(self) -> tuple[Value, ...]:
        return self.on, self.off

    def evaluate(self, *data: Array) -> Array:
        is_hot = constant(self.indices).raw[..., None] == np.arange(integers(self.depth)[0])
        return np.asarray(np.where(np.moveaxis(is_hot, -1, self.axis), data[0].item(), data[1].item()))
