"""When each computed tensor needs memory, and where in one block of memory it can lie."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from heapq import nlargest
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from circlefuse.ir import Decode, Graph, Op, Tensor

_SLACKS = (0, 0.005, 0.02, 0.08)
_WIDEST_BEAM = 64
_BEAM_WORK = 50_000  # the width times the pairs of buffers that meet, so that large graphs stay quick
_STEPS_AHEAD = (0, 2, 8)


class Buffer(NamedTuple):
    """Memory that is needed from one step to another, both included. Step i runs op i."""

    size: int
    first: int
    last: int


Buffers: TypeAlias = Mapping[Hashable, Buffer]
Offsets: TypeAlias = Mapping[Hashable, int]
_Trail: TypeAlias = "tuple[int, _Trail] | None"  # offsets, the latest first; a linked list grows without being copied


def lifetimes(ops: Sequence[Op], inputs: Iterable[Tensor], outputs: Collection[Tensor]) -> dict[Tensor, Buffer]:
    """The inputs, and what the ops write, if they run in this order and none works in place."""
    first = dict.fromkeys(inputs, 0) | {tensor: step for step, op in enumerate(ops) for tensor in op.outputs}
    last = {tensor: step for step, op in enumerate(ops) for tensor in op.input_tensors}
    last |= dict.fromkeys(outputs, max(len(ops) - 1, 0))
    return {tensor: Buffer(tensor.type.nbytes, step, last.get(tensor, step)) for tensor, step in first.items()}


def live_bytes(buffers: Collection[Buffer]) -> list[int]:
    """The memory in use at each step."""
    changes = [0] * (max((buffer.last for buffer in buffers), default=0) + 2)
    for size, first, last in buffers:
        changes[first] += size
        changes[last + 1] -= size
    return list(accumulate(changes[:-1]))


def peak_memory(graph: Graph) -> tuple[int, Op | None]:
    """The most bytes of computed tensors that are alive at once, in the file's order and with nothing in place."""
    ops = [op for op in graph.nodes() if not isinstance(op, Decode)]
    live = live_bytes(lifetimes(ops, graph.inputs, graph.exposed).values())
    return max(live), ops[live.index(max(live))] if ops else None


def extent(buffers: Buffers, offsets: Offsets) -> int:
    return max((offsets[key] + buffer.size for key, buffer in buffers.items()), default=0)


def largest_first(buffers: Buffers, fixed: Offsets) -> Offsets:
    """Where TFLite Micro puts the buffers that are not `fixed`: each into the lowest gap that holds it.

    Of two that are as large, the later one goes first.
    """
    conflicts, offsets = _conflicts(buffers), dict(fixed)
    for key in sorted((key for key in buffers if key not in fixed), key=lambda key: buffers[key].size)[::-1]:
        offset = 0
        for start, size in sorted([(offsets[o], buffers[o].size) for o in conflicts[key] if o in offsets]):
            if start - offset >= buffers[key].size:
                break
            offset = max(offset, start + size)
        offsets[key] = offset
    return offsets


def compact(buffers: Buffers) -> Offsets:
    """Offsets that come as close to the peak of live bytes as a short search gets. They keep the sizes' alignment."""
    usual = largest_first(buffers, {})
    peak, unit = max(live_bytes(buffers.values())), math.gcd(*(buffer.size for buffer in buffers.values())) or 1
    width = min(_WIDEST_BEAM, _BEAM_WORK // (1 + sum(map(len, _conflicts(buffers).values()))))
    backward = {key: Buffer(size, -last, -first) for key, (size, first, last) in buffers.items()}
    for capacity in (peak + int(slack * peak) // unit * unit for slack in _SLACKS):
        if not width or capacity >= extent(buffers, usual):
            break
        if offsets := _packed(backward, capacity, width) or _packed(buffers, capacity, width):
            return offsets
    return usual


class _Placed(NamedTuple):
    start: int
    stop: int
    last: int


def _packed(buffers: Buffers, capacity: int, width: int) -> Offsets:
    """A beam search through time, which puts each buffer at either end of a gap. Empty if it finds no way.

    Of the layouts of the live buffers, those go on whose gaps are widest, now and a few steps ahead.
    """

    def gaps(layout: Sequence[_Placed]) -> list[range]:
        return list(map(range, (0, *(each.stop for each in layout)), (*(each.start for each in layout), capacity)))

    def room(step: int, layout: Sequence[_Placed]) -> int:
        later = ([each for each in layout if each.last >= step + ahead] for ahead in _STEPS_AHEAD)
        return sum(max(map(len, gaps(alive))) for alive in later)

    order = sorted(buffers, key=lambda key: (buffers[key].first, -buffers[key].last))
    beam: dict[tuple[_Placed, ...], _Trail] = {(): None}
    for size, first, last in map(buffers.__getitem__, order):
        layouts = {}
        for layout, trail in beam.items():
            alive = [each for each in layout if each.last >= first]
            for index, gap in enumerate(gaps(alive)):
                for start in (gap.start, gap.stop - size) if len(gap) >= size else ():
                    layouts[*alive[:index], _Placed(start, start + size, last), *alive[index:]] = start, trail
        beam = {layout: layouts[layout] for layout in nlargest(width, layouts, key=partial(room, first))}
    offsets, trail = {}, next(iter(beam.values()), None)
    while trail:
        offsets[order.pop()], trail = trail
    return offsets


def _conflicts(buffers: Buffers) -> dict[Hashable, list[Hashable]]:
    """For each buffer, those that are needed at the same time."""
    conflicts: dict[Hashable, list[Hashable]] = {}
    alive: list[Hashable] = []
    for key in sorted(buffers, key=lambda key: buffers[key].first):
        alive = [other for other in alive if buffers[other].last >= buffers[key].first]
        conflicts[key] = alive.copy()
        for other in alive:
            conflicts[other].append(key)
        alive.append(key)
    return conflicts
