"""Ops that normalize along the last axis. Circle's own norms are with its other ops."""

import numpy as np

from circlefuse.ir import Array, AxisMap, Op, TensorType, Use, Value, record, require
from circlefuse.ops.elementwise import real

LEAST_NORM = 1e-6


@record()
class _AlongLastAxis(Op):
    x: Value

    def infer(self) -> TensorType:
        return self.x.type.with_quant(None)

    def axis_map(self) -> AxisMap:
        require(self.x.type.rank)
        return AxisMap.of([self.x]).pinned(-1, Use.MIXED)


@record("SOFTMAX", "SoftmaxOptions")
class Softmax(_AlongLastAxis):
    fixed_range = 0.0, 1.0

    beta: float = 1.0

    def evaluate(self, *data: Array) -> Array:
        x = real(data[0])
        powers = np.exp(self.beta * (x - x.max(-1, keepdims=True)))
        return np.asarray(powers / powers.sum(-1, keepdims=True))


@record("LOG_SOFTMAX")
class LogSoftmax(_AlongLastAxis):
    def evaluate(self, *data: Array) -> Array:
        x = real(data[0])
        return np.asarray(x - np.logaddexp.reduce(x, -1, keepdims=True))


@record("L2_NORMALIZATION", "L2NormOptions")
class L2Normalization(_AlongLastAxis):
    fixed_range = -1.0, 1.0

    def evaluate(self, *data: Array) -> Array:
        x = real(data[0])
        return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), LEAST_NORM))
