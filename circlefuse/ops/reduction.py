"""Ops that combine neighbouring elements without weights: pools, reductions, resizes, softmax."""

from circlefuse.ir import DYNAMIC, Const, Op, Shape, TensorType, Value, integers, record
from circlefuse.ops.activation import Activation, Fusable
from circlefuse.ops.axes import normalized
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
class MaxPool2D(Pool): ...


@record("AVERAGE_POOL_2D")
class AveragePool2D(Pool): ...


@record(options_table="ReducerOptions")
class Reduction(Op):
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


@record("MEAN")
class Mean(Reduction): ...


@record("SUM")
class Sum(Reduction): ...


@record("REDUCE_MAX")
class ReduceMax(Reduction): ...


@record("REDUCE_MIN")
class ReduceMin(Reduction): ...


@record("REDUCE_PROD")
class ReduceProd(Reduction): ...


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


@record("RESIZE_BILINEAR", "ResizeBilinearOptions")
class ResizeBilinear(Resize): ...


@record("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions")
class ResizeNearestNeighbor(Resize): ...


@record("SOFTMAX", "SoftmaxOptions")
class Softmax(Op):
    """Along the last axis."""

    x: Value
    beta: float = 1.0

    def infer(self) -> TensorType:
        return self.x.type.with_quant(None)
