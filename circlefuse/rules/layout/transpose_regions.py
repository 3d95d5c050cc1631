"""Transposes removed across whole regions of ops that can work with their axes in any order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from circlefuse.ir import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    QUANTIZED_TYPES,
    Const,
    Decline,
    Op,
    Shape,
    Tensor,
    Use,
    Value,
    require,
)
from circlefuse.ops import Reshape, Transpose
from circlefuse.ops.axes import at_rank
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.permutations import (
    Permutation,
    carried,
    changes_nothing,
    identity,
    inverse,
    permutation_of,
    permuted,
    transposed,
)
from circlefuse.rules.common.shortening import rounds_by_position
from circlefuse.rules.regions import Frame, Layout, Plan, Region, best_plan

_TRANSPOSABLE = (FLOAT32, INT32, INT64, BOOL, *QUANTIZED_TYPES)
_RESHAPES_PER_TRANSPOSE = 8  # of the same time: a reshape is a block copy at worst


@rule(exact=True)
def remove_transposes(op: Transpose | Reshape, m: Match) -> Mapping[Tensor, Value]:
    """transpose⁻¹(g(transpose(x)))  ⇒  g′(x)

    Where g is any graph, with any fan-out, of elementwise ops, pads, concatenations, splits, slices,
    reshapes, maxima and minima; g′ has its constants and axes permuted. Transposes that do not
    cancel are composed, or moved to where the tensors are smallest.
    """
    return _plan(op, m, lambda member: not _rounds_by_layout(member)).results(m)


@rule
def remove_transposes_across_sums(op: Transpose | Reshape, m: Match) -> Mapping[Tensor, Value]:
    """mean(transpose(x), axes)  ⇒  mean(x, axes′)

    As `remove_transposes`, for regions that also hold MEAN, SUM or REDUCE_PROD, a SOFTMAX or matrix product whose
    axes stay last, or a QUANTIZE between two scales of a tensor that is no multiple of 16. These may round differently
    in another layout.
    """
    plan = _plan(op, m, lambda _: True)
    require(any(map(_rounds_by_layout, plan.members)))
    return plan.results(m)


@dataclass(frozen=True)
class Transposed(Layout):
    """A tensor t is held as transpose(t, permutation). One of lower rank is taken as it broadcasts."""

    permutation: Permutation

    @classmethod
    def converted_to_by(cls, op: Op) -> Self | None:
        return cls(permutation) if (permutation := permutation_of(op)) else None

    @staticmethod
    def cost(converter: Op) -> int:
        return converter.type.nbytes * (_RESHAPES_PER_TRANSPOSE if isinstance(converter, Transpose) else 1)

    @property
    def is_identity(self) -> bool:
        return self.permutation == identity(len(self.permutation))

    def shape(self, shape: Shape) -> Shape:
        return permuted(at_rank(shape, len(self.permutation)), self.permutation)

    def axes(self, axes: Shape) -> Shape:
        return tuple(sorted(map(self.permutation.index, axes)))

    def spreads_to(self, shape: Shape) -> bool:
        return len(shape) == len(self.permutation) and not changes_nothing(shape, self.permutation)

    def inverse(self) -> Self:
        return type(self)(inverse(self.permutation))

    def then(self, later: Self) -> Self:
        gained = len(later.permutation) - len(self.permutation)
        widened = (*range(gained), *(axis + gained for axis in self.permutation))
        return type(self)(permuted(widened, later.permutation))

    def convert(self, x: Value) -> Value:
        return transposed(x, self.permutation)

    def frame(self, op: Op, *, of_result: bool) -> Frame:
        axes = op.axis_map()
        require(all(isinstance(t, Const) or t.type.dtype in _TRANSPOSABLE for t in (*axes.operands, *op.outputs)))
        require(of_result or len(self.permutation) == axes.rank)
        if axes.keeps_axes and op.type.rank == axes.rank:
            return Frame.of(op, axes, self, self)
        groups = [(axis.operands, axis.results) for axis in axes.axes if axis.operands and axis.results]
        if of_result:
            backward = [(results, operands) for operands, results in groups]
            return Frame.of(op, axes, Transposed(carried(self.permutation, backward, axes.rank)), self)
        return Frame.of(op, axes, self, Transposed(carried(self.permutation, groups, op.type.rank)))


def _plan(root: Op, m: Match, admits: Callable[[Op], bool]) -> Plan:
    layout = Transposed.converted_to_by(root)
    if layout is None:
        raise Decline
    sides = (root.outputs[0], layout.inverse()), (root.input_tensors[0], layout)
    return best_plan([Region(m.graph, root, tensor, layout, admits) for tensor, layout in sides])


def _rounds_by_layout(op: Op) -> bool:
    """Whether the op's kernel, or the order in which it sums, depends on the layout."""
    if rounds_by_position(op):
        return op.input_tensors[0].type.quant is not None  # a float hardly ever lies at a tie
    combines = (Use.REDUCED, Use.MIXED)
    return not op.is_exact and op.type.is_real and any(axis.use in combines for axis in op.axis_map().axes)
