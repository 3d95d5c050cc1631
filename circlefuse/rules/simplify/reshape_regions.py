"""Reshapes removed across regions of ops that can work in either shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from circlefuse import ops
from circlefuse.ir import DYNAMIC, AxisMap, Decline, Op, Shape, Tensor, Value, require
from circlefuse.ir.sealed import assign
from circlefuse.ops.axes import AxisGroups, at_rank, reshape_groups
from circlefuse.rewrite import Match, Replacement, Tag, rule
from circlefuse.rules.common.reshaping import PORTABLE_RANK, has_known_shape, in_shape
from circlefuse.rules.regions import Frame, Layout, Region, best_plan
from circlefuse.rules.simplify.reshapes import rounds_by_shape, with_result_shape


@rule(exact=True, tags=Tag.MOVES_RESHAPES)
def remove_reshapes(op: ops.Reshaping, m: Match) -> Replacement:
    """reshape(g(reshape(x)))  ⇒  g(x)

    Where g is any graph of elementwise ops, and of pads, slices, splits, concatenations, softmaxes,
    reductions and matrix products whose axes the reshapes keep whole. It moves to the shape on the other
    side of a reshape if fewer are then left.
    """
    layout = Reshaped.converted_to_by(op)
    if layout is None:
        raise Decline
    sides = (op.input_tensors[0], layout), (op.outputs[0], layout.inverse())
    plan = best_plan([Region(m.graph, op, tensor, side) for tensor, side in sides if side.has_usual_rank])
    m.exact = not any(map(rounds_by_shape, plan.members))
    return plan.results(m)


@dataclass(frozen=True)
class Reshaped(Layout):
    """A tensor of shape `old` is held in shape `new`, and one of a like shape has its axes regrouped alike."""

    old: Shape
    new: Shape

    @classmethod
    def converted_to_by(cls, op: Op) -> Self | None:
        return cls(op.x.type.shape, op.type.shape) if isinstance(op, ops.Reshaping) and has_known_shape(op) else None

    @property
    def is_identity(self) -> bool:
        return self.old == self.new

    @property
    def has_usual_rank(self) -> bool:
        return len(self.new) <= max(len(self.old), PORTABLE_RANK)

    @cached_property
    def _groups(self) -> AxisGroups:
        """Axes of size 1 belong to none, but for a last one on both sides."""
        last = [((len(self.old) - 1,), (len(self.new) - 1,))] if self.old[-1:] == self.new[-1:] == (1,) else []
        return [*reshape_groups(self.old, self.new), *last]

    def shape(self, shape: Shape) -> Shape:
        """For a tensor that broadcasts against the old shape, or differs from it on axes that stay whole."""
        if self.is_identity:
            return shape
        shape = at_rank(shape, len(self.old))
        require(len(shape) == len(self.old) and 0 not in shape)
        result = [1] * len(self.new)
        for old_axes, new_axes in self._groups:
            if len(old_axes) == len(new_axes) == 1:
                result[new_axes[0]] = shape[old_axes[0]]
            elif all(shape[axis] == self.old[axis] != DYNAMIC for axis in old_axes):
                for axis in new_axes:
                    result[axis] = self.new[axis]
        require(result.count(DYNAMIC) == shape.count(DYNAMIC) and math.prod(result) == math.prod(shape))
        return tuple(result)

    def axes(self, axes: Shape) -> Shape:
        touched = [(old, new) for old, new in self._groups if not set(old).isdisjoint(axes)]
        require(touched and all(set(old) <= set(axes) for old, _ in touched))
        return tuple(axis for _, new in touched for axis in new)

    def spreads_to(self, shape: Shape) -> bool:
        return not self.is_identity and (shape == self.old or not self.fitted(shape).is_identity)

    def fitted(self, shape: Shape) -> Self:
        new = self.new if shape == self.old else self.shape(shape)
        broadcasts_alike = len(shape) < len(self.old) and at_rank(shape, len(new)) == new
        return type(self)(shape, shape if broadcasts_alike else new)

    def inverse(self) -> Self:
        return type(self)(self.new, self.old)

    def then(self, later: Self) -> Self:
        return type(self)(self.old, later.new)

    def convert(self, x: Value) -> Value:
        return in_shape(x, self.new)

    def frame(self, op: Op, *, of_result: bool) -> Frame:
        try:
            return self._passing_through(op)
        except Decline:  # other options may still give the result its new shape
            require(of_result and with_result_shape(op, self.shape(op.type.shape)))
            x = op.input_tensors[0]
            return Frame.of(op, AxisMap((x,), ()), Reshaped(x.type.shape, x.type.shape), self)

    def rebuilt(self, op: Op, operands: Sequence[Value], before: Self) -> Op:
        if before.is_identity and (direct := with_result_shape(op, self.shape(op.type.shape))):
            assign(direct, origin=op.origin)  # a slice is written afresh
            return direct.with_inputs([*operands, *direct.inputs[1:]])
        return op.with_axes(operands, before, self)

    def _passing_through(self, op: Op) -> Frame:
        axes = op.axis_map()
        require(axes.keeps_axes and axes.rank == op.type.rank == len(self.old))
        require(not isinstance(op, ops.Prelu))  # delegates take few shapes of slopes
        moved = [Tensor(value.type.with_shape(self.shape(value.type.shape))) for value in (*axes.operands, *op.outputs)]
        op.with_axes(moved[: len(axes.operands)], self, self)  # declines if an axis that it indexes does not stay whole
        return Frame.of(op, axes, self, self)
