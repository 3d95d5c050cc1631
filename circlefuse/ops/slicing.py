"""Ops that take tensors apart and put them together."""

from circlefuse.ir import DYNAMIC, Op, Shape, TensorType, Value, integers, record, require
from circlefuse.ir.types import may_be_equal
from circlefuse.ops.axes import normalized, total, with_dim
from circlefuse.ops.movement import Movement


@record("SLICE")
class Slice(Movement):
    x: Value
    begin: Value
    size: Value

    @property
    def index(self) -> tuple[slice, ...]:
        """The same selection as a numpy index."""
        spans = zip(integers(self.begin), integers(self.size), strict=True)
        return tuple(slice(begin, None if size == -1 else begin + size) for begin, size in spans)

    def infer_shape(self, shape: Shape) -> Shape:
        spans = zip(shape, self.index, strict=True)
        return tuple(_length(d, span) if span.stop is None else span.stop - span.start for d, span in spans)


@record("STRIDED_SLICE", "StridedSliceOptions")
class StridedSlice(Movement):
    x: Value
    begin: Value
    end: Value
    strides: Value
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0

    @property
    def index(self) -> tuple[slice | int | None, ...]:
        """The same selection as a numpy index, with an entry for every axis of the input."""
        entries: list[slice | int | None] = []
        ellipsis = None
        spans = zip(integers(self.begin), integers(self.end), integers(self.strides), strict=True)
        for i, (begin, end, stride) in enumerate(spans):
            bit = 1 << i
            if self.ellipsis_mask & bit:
                ellipsis = len(entries)
            elif self.new_axis_mask & bit:
                entries.append(None)
            elif self.shrink_axis_mask & bit:
                require(stride > 0)
                entries.append(0 if self.begin_mask & bit else begin)
            else:
                entries.append(
                    slice(None if self.begin_mask & bit else begin, None if self.end_mask & bit else end, stride)
                )
        at = len(entries) if ellipsis is None else ellipsis
        entries[at:at] = [slice(None)] * (self.x.type.rank - sum(entry is not None for entry in entries))
        return tuple(entries)

    def infer_shape(self, shape: Shape) -> Shape:
        index = self.index
        if sum(entry is not None for entry in index) != len(shape):
            raise ValueError("the slice has more axes than its input")
        dims, result = iter(shape), []
        for entry in index:
            size = 1 if entry is None else next(dims)
            if not isinstance(entry, int):
                result.append(_length(size, entry or slice(None)))
            elif size != DYNAMIC and not -size <= entry < size:
                raise ValueError("the slice picks an element that its input does not have")
        return tuple(result)


@record("GATHER", "GatherOptions")
class Gather(Movement):
    x: Value
    indices: Value
    axis: int = 0
    batch_dims: int = 0

    def infer_shape(self, shape: Shape) -> Shape:
        axis = normalized(self.axis, len(shape))
        return (*shape[:axis], *self.indices.type.shape[self.batch_dims :], *shape[axis + 1 :])


@record("GATHER_ND")
class GatherNd(Movement):
    x: Value
    indices: Value

    def infer_shape(self, shape: Shape) -> Shape:
        *outer, depth = self.indices.type.shape
        require(depth != DYNAMIC)
        return (*outer, *shape[depth:])


@record("CONCATENATION", "ConcatenationOptions")
class Concatenation(Op):
    """Has no fused activation here, since some runtimes ignore it: such an op stays opaque."""

    parts: tuple[Value, ...]
    axis: int = 0

    def infer(self) -> TensorType:
        first = self.parts[0].type
        axis = normalized(self.axis, first.rank)
        shapes = [part.type.shape for part in self.parts]
        common = _common([with_dim(shape, axis, DYNAMIC) for shape in shapes])
        return first.with_shape(with_dim(common, axis, total(tuple(shape[axis] for shape in shapes))))


@record("PACK", "PackOptions")
class Pack(Op):
    parts: tuple[Value, ...]
    axis: int = 0

    @property
    def values_count(self) -> int:
        return len(self.parts)

    def infer(self) -> TensorType:
        shape = _common([part.type.shape for part in self.parts])
        axis = normalized(self.axis, len(shape) + 1)
        return self.parts[0].type.with_shape((*shape[:axis], len(self.parts), *shape[axis:]))


@record("UNPACK", "UnpackOptions")
class Unpack(Movement):
    x: Value
    num: int
    axis: int = 0

    def infer_all(self) -> tuple[TensorType, ...]:
        shape = self.x.type.shape
        axis = normalized(self.axis, len(shape))
        return (self.x.type.with_shape((*shape[:axis], *shape[axis + 1 :])),) * _count(self, self.num)


@record("SPLIT", "SplitOptions")
class Split(Movement):
    axis: Value
    x: Value
    num_splits: int

    def infer_all(self) -> tuple[TensorType, ...]:
        x = self.x.type
        axis = normalized(integers(self.axis)[0], x.rank)
        return (x.with_shape(with_dim(x.shape, axis, x.shape[axis] // self.num_splits)),) * _count(
            self, self.num_splits
        )


@record("SPLIT_V", "SplitVOptions")
class SplitV(Movement):
    x: Value
    sizes: Value
    axis: Value
    num_splits: int

    def infer_all(self) -> tuple[TensorType, ...]:
        x, sizes = self.x.type, integers(self.sizes)
        axis = normalized(integers(self.axis)[0], x.rank)
        rest = DYNAMIC if x.shape[axis] == DYNAMIC else x.shape[axis] - sum(size for size in sizes if size != -1)
        return tuple(x.with_shape(with_dim(x.shape, axis, rest if size == -1 else size)) for size in sizes)


def _length(size: int, span: slice) -> int:
    return DYNAMIC if size == DYNAMIC else len(range(*span.indices(size)))


def _common(shapes: list[Shape]) -> Shape:
    if not all(may_be_equal(shapes[0], shape) for shape in shapes):
        raise ValueError("the parts differ in shape")
    return tuple(max(dims) for dims in zip(*shapes, strict=True))


def _count(op: Op, declared: int) -> int:
    if op.outputs and declared != len(op.outputs):
        raise ValueError("the number of outputs is not the one declared")
    return declared
