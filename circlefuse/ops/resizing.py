"""Ops that sample an image at another size."""

import numpy as np

from circlefuse.ir import DYNAMIC, Array, AxisMap, Const, Op, TensorType, Use, Value, integers, record, require
from circlefuse.ir.types import along
from circlefuse.ops.elementwise import real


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
