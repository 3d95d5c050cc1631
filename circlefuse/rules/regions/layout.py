"""What the region engine needs to know of a way to hold a tensor."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from circlefuse.ir import AxisMap, AxisMove, Const, Op, Shape, Tensor, Value, require
from circlefuse.ops import Movement
from circlefuse.ops.axes import at_rank


class Layout(AxisMove):
    """Another way to hold a tensor, and the conversion to it. Subclasses are hashable values."""

    @classmethod
    def converted_to_by(cls, op: Op) -> Self | None:
        """The layout that `op` puts its operand in, if it is a *converter*: an op that does nothing else."""
        return None

    @staticmethod
    def cost(converter: Op) -> int:
        """What a plan lowers first. Of plans that cost the same, the one with fewer converters is better."""
        return 0

    @property
    def is_identity(self) -> bool:
        raise NotImplementedError

    @property
    def drops_elements(self) -> bool:
        """There is then no way back from it."""
        return False

    def spreads_to(self, shape: Shape) -> bool:
        """Whether the other ops at a tensor of this shape would gain from taking it in this layout."""
        raise NotImplementedError

    def fitted(self, shape: Shape) -> Self:
        """The conversion for one tensor, where that depends on its shape."""
        return self

    def inverse(self) -> Self:
        raise NotImplementedError

    def then(self, later: Self) -> Self:
        raise NotImplementedError

    def convert(self, x: Value) -> Value:
        """`x` in this layout, in the fewest ops."""
        raise NotImplementedError

    def frame(self, op: Op, *, of_result: bool) -> "Frame":
        """How `op` can have a result, or else an operand, in this layout. Declines if it cannot."""
        raise NotImplementedError

    def rebuilt(self, op: Op, operands: Sequence[Value], before: Self) -> Op:
        """`op` with its results in this layout, on operands that are in the layout `before`."""
        return op.with_axes(operands, before, self)


class Frame(NamedTuple):
    """The layouts in which an op reads these operands and writes its results."""

    operands: tuple[Tensor, ...]
    before: Layout
    after: Layout

    @classmethod
    def of(cls, op: Op, axes: AxisMap, before: Layout, after: Layout) -> "Frame":
        """Declines what no layout can do."""
        operands = tuple([operand for operand in axes.operands if isinstance(operand, Tensor)])
        require(all(map(_can_convert, (*operands, *op.outputs))))
        require(len(op.computed_tensors) == sum(not isinstance(t, Const) for t in operands))
        require(not isinstance(op, Movement) or all(type.quant == op.x.type.quant for type in op.types))
        if pinned := {axis.operands[0]: axis.pinned_at for axis in axes.axes if axis.pinned_at is not None}:
            rank = len(before.shape(at_rank(operands[0].type.shape, axes.rank)))
            require(all(before.axis(axis) == index % max(rank, 1) for axis, index in pinned.items()))
        return cls(operands, before, after)


def _can_convert(tensor: Tensor) -> bool:
    type = tensor.type
    if isinstance(tensor, Const):
        storage = tensor.storage
        return type.size == 1 or not (storage.is_packed or storage.type.dtype.numpy is None)
    return not tensor.is_variable and not (type.quant and type.quant.per_channel)
