"""Drawing a directed acyclic graph from top to bottom, in Sugiyama's three steps: rows, order, position."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise, product
from statistics import fmean, median
from typing import NamedTuple

NODE_WIDTH = 164
_NODE_GAP = 20
_LANE_GAP = 16
_SWEEPS = 3
_MOST_SPREAD = 3  # times the widest row
_MOST_WAYPOINTS = 50_000  # past that, the longest edges are drawn straight, under whatever is in their way

_Rows = list[list[int]]
_Neighbours = list[list[int]]


class Layout(NamedTuple):
    rows: list[int]
    xs: list[int]
    """The centre of each node."""
    lanes: list[list[int]]
    """For each node, where its edges pass through the rows below it. They share one lane, and leave it one by one."""


def lay_out(preds: Sequence[Sequence[int]]) -> Layout:
    """`preds` lists, for each node, the earlier nodes that it reads."""
    if not preds:
        return Layout([], [], [])
    succs: _Neighbours = [[] for _ in preds]
    for node, sources in enumerate(preds):
        for source in sources:
            succs[source].append(node)
    row_of = _assign_rows(preds, succs)
    grid = _Grid(row_of, succs)
    grid.untangle()
    xs = grid.positions()
    return Layout(row_of, xs[: len(preds)], [[xs[point] for point in lane] for lane in grid.lanes])


def _assign_rows(preds: Sequence[Sequence[int]], succs: _Neighbours) -> list[int]:
    """Just above its first reader, or for a node that nothing reads, as high as possible."""
    rows: list[int] = []
    for sources in preds:
        rows.append(max((rows[source] + 1 for source in sources), default=0))
    for node in reversed(range(len(preds))):
        if succs[node]:
            rows[node] = min(rows[reader] for reader in succs[node]) - 1
    return rows


class _Grid:
    """The nodes, and after them a waypoint for each row that a lane passes. Edges join adjacent rows only."""

    def __init__(self, row_of: list[int], succs: _Neighbours) -> None:
        self._nodes = len(row_of)
        self._above: _Neighbours = [[] for _ in row_of]
        self._below: _Neighbours = [[] for _ in row_of]
        self._rows: _Rows = [[] for _ in range(max(row_of) + 1)]
        self.lanes: _Neighbours = [[] for _ in row_of]
        for node, row in enumerate(row_of):
            self._rows[row].append(node)
        spans = [max((row_of[s] - row_of[node] - 1 for s in succs[node]), default=0) for node in range(self._nodes)]
        for node in sorted(range(self._nodes), key=spans.__getitem__):
            path = [node]
            if len(self._above) + spans[node] <= self._nodes + _MOST_WAYPOINTS:
                path += [self._waypoint(row_of[node] + 1 + step) for step in range(spans[node])]
            self.lanes[node] = path[1:]
            exits = [(path[at], s) for s in succs[node] if (at := row_of[s] - row_of[node] - 1) < len(path)]
            for upper, lower in (*pairwise(path), *exits):
                self._below[upper].append(lower)
                self._above[lower].append(upper)

    def _waypoint(self, row: int) -> int:
        self._rows[row].append(len(self._above))
        self._above.append([])
        self._below.append([])
        return self._rows[row][-1]

    def untangle(self) -> None:
        """Sort each row by the mean place of its neighbours in the last, sweeping down and up."""
        for sweep in range(2 * _SWEEPS + 1):
            rows, neighbours = (self._rows[::-1], self._below) if sweep % 2 else (self._rows, self._above)
            for last, row in pairwise(rows):
                place = _places(last)
                keys = {point: fmean([place[n] for n in neighbours[point]]) for point in row if neighbours[point]}
                moved = iter(sorted(keys, key=keys.__getitem__))
                row[:] = [next(moved) if point in keys else point for point in row]

    def positions(self) -> list[int]:
        """By Brandes and Köpf: straighten edges from each of the four corners, and take the median."""
        slanted = set(self._slanted_edges())
        # Straightening every tooth of a comb makes a staircase. If all four are one, only lanes are straightened.
        widest = _MOST_SPREAD * max(sum(2 * self._room(point) for point in row) for row in self._rows)
        drafts = [(sign, xs) for sign, xs in self._drafts(slanted) if _width(xs) <= widest]
        if not drafts:
            edges = ((upper, lower) for upper, below in enumerate(self._below) for lower in below)
            drafts = list(self._drafts(slanted | {edge for edge in edges if min(edge) < self._nodes}))
        narrowest = min((xs for _, xs in drafts), key=_width)
        for sign, xs in drafts:
            edge = min if sign > 0 else max
            shift = edge(narrowest) - edge(xs)
            xs[:] = [x + shift for x in xs]
        balanced = [int(median(choices)) for choices in zip(*(xs for _, xs in drafts), strict=True)]
        left = min(x - self._room(point) for point, x in enumerate(balanced))
        return [x - left for x in balanced]

    def _drafts(self, slanted: set[tuple[int, int]]) -> Iterator[tuple[int, list[int]]]:
        """Positions from each corner, with 1 if it is on the left and −1 if on the right."""
        for is_upward, sign in product((False, True), (1, -1)):
            rows = [row[::sign] for row in (self._rows[::-1] if is_upward else self._rows)]
            neighbours = [
                [n for n in near if ((point, n) if is_upward else (n, point)) not in slanted]
                for point, near in enumerate(self._below if is_upward else self._above)
            ]
            yield sign, [sign * x for x in self._packed(rows, _columns(rows, neighbours))]

    def _slanted_edges(self) -> Iterator[tuple[int, int]]:
        """Those that leave a lane midway or cross one, which must give way for the lane to be straight."""
        for point in (point for lane in self.lanes for point in lane[:-1]):
            yield from ((point, reader) for reader in self._below[point] if reader < self._nodes)
        for last, row in pairwise(self._rows):
            place = _places(last)
            for sign in (1, -1):
                lane = -len(last)
                for point in row[::sign]:
                    yield from ((upper, point) for upper in self._above[point] if sign * place[upper] < lane)
                    if point >= self._nodes and (upper := self._above[point][0]) >= self._nodes:
                        lane = max(lane, sign * place[upper])

    def _packed(self, rows: _Rows, columns: list[int]) -> list[int]:
        """Each column as far left as it can be, and then up against the nearest on its right."""
        gaps: dict[int, dict[int, int]] = defaultdict(dict)
        for left, right in (pair for row in rows for pair in pairwise(row)):
            to_the_right = gaps[columns[left]]
            gap = self._room(left) + self._room(right)
            to_the_right[columns[right]] = max(gap, to_the_right.get(columns[right], 0))
        right_to_left = list(TopologicalSorter(gaps).static_order())
        xs = [0] * len(columns)
        for column in reversed(right_to_left):
            for right, gap in gaps[column].items():
                xs[right] = max(xs[right], xs[column] + gap)
        for column in right_to_left:
            xs[column] = min((xs[right] - gap for right, gap in gaps[column].items()), default=xs[column])
        return [xs[column] for column in columns]

    def _room(self, point: int) -> int:
        return (NODE_WIDTH + _NODE_GAP if point < self._nodes else _LANE_GAP) // 2


def _columns(rows: _Rows, neighbours: _Neighbours) -> list[int]:
    """Put each point under a median neighbour where no other such pair is in the way. Returns its column's head."""
    heads = list(range(len(neighbours)))
    for last, row in pairwise(rows):
        place, taken = _places(last), -1
        for point in row:
            ordered = sorted(neighbours[point], key=place.__getitem__)
            for middle in ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]:
                if place[middle] > taken:
                    heads[point], taken = heads[middle], place[middle]
                    break
    return heads


def _places(row: list[int]) -> dict[int, int]:
    return {point: place for place, point in enumerate(row)}


def _width(xs: list[int]) -> int:
    return max(xs) - min(xs)
