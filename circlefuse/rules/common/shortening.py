"""Tensors that lose some positions along one axis, and the kernels that then round otherwise."""

from dataclasses import dataclass

from circlefuse.ir import AxisMove, Op, Shape, TensorType
from circlefuse.ops import DepthwiseConv2D, Mean, Quantize
from circlefuse.ops.axes import with_dim

_ROUNDING_LANES: dict[type[Op], int] = {DepthwiseConv2D: 8, Mean: 16}
_QUANTIZE_LANES = 16


@dataclass(frozen=True)
class Shortened(AxisMove):
    """All axes stay where they are, and the one at `index` gets this length."""

    index: int
    length: int

    def shape(self, shape: Shape) -> Shape:
        return with_dim(shape, self.index, self.length)

    def axes(self, axes: Shape) -> Shape:
        return axes

    def type(self, type: TensorType) -> TensorType:
        return type.with_shape(self.shape(type.shape))


def rounding_lanes(op: Op) -> int:
    """Some quantized kernels take this many channels at once, and round those that are left over in another way."""
    return _ROUNDING_LANES.get(type(op), 1) if op.type.quant else 1


def rounds_by_position(op: Op, *sizes: int) -> bool:
    """Whether `op` may round a value otherwise once that has another place in its tensor, or in one of these sizes.

    LiteRT's QUANTIZE takes 16 values at once, and rounds those that are left at the end of the tensor in another way.
    """
    if not isinstance(op, Quantize):
        return False
    before, after = op.x.type.quant, op.type.quant
    keeps_scale = before and after and before.scale == after.scale
    return not keeps_scale and any(size % _QUANTIZE_LANES for size in (op.type.size, *sizes))
