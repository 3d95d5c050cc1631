"""What a reshape does to each axis."""

import math
from collections import deque
from collections.abc import Iterator

from circlefuse.ir import DYNAMIC, Shape, require


class Regrouping:
    """A reshape as groups of axes that hold the same elements. It carries other shapes along."""

    def __init__(self, old: Shape, new: Shape) -> None:
        require(old.count(DYNAMIC) == new.count(DYNAMIC) <= 1 and math.prod(old) == math.prod(new) != 0)
        self.old, self.new = old, new
        self._groups = list(_groups(old, new))

    def shape(self, shape: Shape) -> Shape | None:
        """The new shape of a tensor that broadcasts against the old one, or differs on axes that stay whole."""
        shape = (1,) * (len(self.old) - len(shape)) + shape
        if len(shape) != len(self.old) or shape.count(DYNAMIC) > 1:
            return None
        result = [1] * len(self.new)
        for old_axes, new_axes in self._groups:
            if len(old_axes) == len(new_axes) == 1:
                result[new_axes[0]] = shape[old_axes[0]]
            elif all(shape[axis] == self.old[axis] != DYNAMIC for axis in old_axes):
                for axis in new_axes:
                    result[axis] = self.new[axis]
        return tuple(result) if math.prod(result) == math.prod(shape) else None

    def axes(self, axes: Shape) -> Shape | None:
        """The new axes that hold what these old ones do."""
        touched = [(old, new) for old, new in self._groups if set(old) & set(axes)]
        return tuple(a for _, new in touched for a in new) if all(set(old) <= set(axes) for old, _ in touched) else None

    @property
    def keeps_last_axis(self) -> bool:
        return ([len(self.old) - 1], [len(self.new) - 1]) in self._groups


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Axes of size 1 belong to no group, but for a last one on both sides."""
    if old[-1:] == new[-1:] == (1,):
        yield [len(old) - 1], [len(new) - 1]
    old_axes, new_axes = (deque(axis for axis, size in enumerate(shape) if size != 1) for shape in (old, new))
    while old_axes:
        left, right = [old_axes.popleft()], [new_axes.popleft()]
        while (had := _weight(old, left)) != (has := _weight(new, right)):
            group, remaining = (left, old_axes) if had < has else (right, new_axes)
            require(remaining)
            group.append(remaining.popleft())
        yield left, right


def _weight(shape: Shape, axes: list[int]) -> tuple[int, int]:
    return sum(shape[axis] == DYNAMIC for axis in axes), abs(math.prod(shape[axis] for axis in axes))
