"""The algebra of permutations, and the ops that apply one."""

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from circlefuse.ir import DYNAMIC, Const, Op, Shape, Value, require
from circlefuse.ops import Reshape, Transpose, reshape, vector
from circlefuse.ops.axes import AxisGroups, at_rank, reshape_groups

Permutation: TypeAlias = Shape
"""Axis i of the result is axis permutation[i] of the input, as in TRANSPOSE."""


_Item = TypeVar("_Item")


def identity(rank: int) -> Permutation:
    return tuple(range(rank))


def matrix_transpose(rank: int) -> Permutation:
    """Swaps the last two axes."""
    return (*range(rank - 2), rank - 1, rank - 2)


def inverse(permutation: Permutation) -> Permutation:
    return tuple(map(permutation.index, range(len(permutation))))


def permuted(items: Sequence[_Item], permutation: Permutation) -> tuple[_Item, ...]:
    """One item per axis, in the new order. `permuted(p, q)` is the transpose by p and then by q."""
    return tuple(items[axis] for axis in permutation)


def is_reshape(shape: Shape, permutation: Permutation) -> bool:
    """Whether the transpose moves only axes of size 1, and a RESHAPE can say so."""
    moved = [axis for axis in permutation if shape[axis] != 1]
    is_expressible = (shape.count(DYNAMIC) <= 1 and 0 not in shape) or permuted(shape, permutation) == shape
    return moved == sorted(moved) and is_expressible


def changes_nothing(shape: Shape, permutation: Permutation) -> bool:
    return permuted(shape, permutation) == shape and is_reshape(shape, permutation)


def transposed(x: Value, permutation: Permutation) -> Value:
    """`x` transposed in the cheapest way. An operand of lower rank is taken as it broadcasts."""
    shape = at_rank(x.type.shape, len(permutation))
    result = permuted(shape, permutation)
    if changes_nothing(shape, permutation):
        return x
    if isinstance(x, Const):
        spare = len(shape) - x.type.rank
        kept = result[next(i for i, size in enumerate(result) if size != 1 or i == spare) :]
        return x.rearranged(lambda array: array.reshape(shape).transpose(permutation).reshape(kept))
    if is_reshape(shape, permutation):
        return reshape(x, result)
    return Transpose(x if shape == x.type.shape else reshape(x, shape), vector(permutation))


def permutation_of(op: Op) -> Permutation | None:
    """What a TRANSPOSE does, or a RESHAPE that converters write for one that moves only axes of size 1."""
    if not isinstance(op, Transpose | Reshape) or op.x.type.quant != op.type.quant:
        return None
    if not all(value is None or isinstance(value, Const) for value in op.inputs[1:]):
        return None
    if isinstance(op, Transpose):
        return op.permutation
    before, after = op.x.type.shape, op.type.shape
    if len(before) != len(after):
        return None
    permutation = permuted(_ones_first(before), inverse(_ones_first(after)))
    return permutation if permuted(before, permutation) == after and after.count(DYNAMIC) <= 1 else None


def carried(permutation: Permutation, groups: AxisGroups, rank: int) -> Permutation:
    """The permutation of this rank that orders the groups alike. Axes in no group stay where they are."""
    grouped = {axis for sources, _ in groups for axis in sources}
    ordered = sorted(groups, key=lambda group: permutation.index(group[0][0]))
    require([axis for sources, _ in ordered for axis in sources] == [axis for axis in permutation if axis in grouped])
    result = [axis for _, targets in ordered for axis in targets]
    for axis in range(rank):
        if axis not in result:
            result.insert(axis, axis)
    return tuple(result)


def reshaped_layout(permutation: Permutation, before: Shape, after: Shape) -> Permutation:
    """The permutation that does to a reshaped tensor's elements what this one does before the reshape."""
    require(before.count(DYNAMIC) <= 1)
    return carried(permutation, reshape_groups(before, after), len(after))


def _ones_first(shape: Shape) -> Permutation:
    return tuple(sorted(range(len(shape)), key=lambda axis: shape[axis] != 1))
