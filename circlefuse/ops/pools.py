"""Ops that combine the pixels under a window, without weights."""

import numpy as np

from circlefuse.ir import Array, TensorType, Value, record
from circlefuse.ops.activation import Activation, Fusable
from circlefuse.ops.elementwise import real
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
