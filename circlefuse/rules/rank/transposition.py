"""A transpose as what it does to the order of elements, whatever the shapes that it was written in."""

from collections.abc import Iterator
from itertools import combinations, pairwise, permutations
from typing import NamedTuple

from circlefuse.ir import Shape
from circlefuse.ops.axes import product
from circlefuse.rules.common.permutations import Permutation, inverse, permuted
from circlefuse.rules.common.reshaping import PORTABLE_RANK


class Transposition(NamedTuple):
    """The elements, read in `shape`, are transposed by `permutation`."""

    shape: Shape
    permutation: Permutation

    def simplified(self) -> "Transposition":
        """Without axes of size 1, and with those merged that stay together. Equal transpositions then compare equal."""
        moved = [axis for axis in self.permutation if self.shape[axis] != 1]
        kept = sorted(moved)
        order = [kept.index(axis) for axis in moved]
        starts = [axis for i, axis in enumerate(order) if i == 0 or order[i - 1] != axis - 1]
        bounds = [*sorted(starts), len(order)]
        sizes = [self.shape[axis] for axis in kept]
        return Transposition(tuple(product(sizes[a:b]) for a, b in pairwise(bounds)), tuple(map(bounds.index, starts)))

    def steps(self) -> Iterator["Transposition"]:
        """Transpositions of rank 4 at most that do the same in turn. Each leaves as few axes as it can."""
        rest = self.simplified()
        while len(rest.shape) > PORTABLE_RANK:
            step, rest = min(rest._splits(), key=lambda split: len(split[1].shape))
            yield step.simplified()
        if len(rest.shape) > 1:
            yield rest

    def _splits(self) -> Iterator[tuple["Transposition", "Transposition"]]:
        """Each way to reorder four runs of axes, with what is then left to do. Those that move the last come last."""
        rank = len(self.shape)
        for order in sorted(permutations(range(PORTABLE_RANK)), key=lambda order: -order[-1]):
            for cuts in combinations(range(1, rank), PORTABLE_RANK - 1):
                runs = [range(*bounds) for bounds in pairwise((0, *cuts, rank))]
                first = tuple(axis for run in permuted(runs, order) for axis in run)
                rest = Transposition(permuted(self.shape, first), permuted(inverse(first), self.permutation))
                yield Transposition(self.shape, first), rest.simplified()
