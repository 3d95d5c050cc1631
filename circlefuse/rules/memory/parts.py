"""A stage of a network computed in parts along one axis, so that none of its inner tensors exists whole."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from circlefuse.ir import Const, Decline, Op, Tensor, Use, Value, constant, require
from circlefuse.ir.sealed import assign
from circlefuse.ops import (
    Activation,
    Concatenation,
    Convolution,
    DepthwiseConv2D,
    Movement,
    Pad,
    Padding,
    PadV2,
    Pair,
    Pool,
    Reshaping,
    Slice,
    Windowed,
    activation_of,
    vector,
)
from circlefuse.ops.axes import with_dim
from circlefuse.rules.common.padding import paddings
from circlefuse.rules.common.shortening import rounding_lanes, rounds_by_position

ROWS, COLUMNS, CHANNELS = 1, 2, 3
_RANK = 4
_MOST_JOINED = 10  # by one CONCATENATION of TFLite Micro

_OpT = TypeVar("_OpT", bound=Op)


class Split(NamedTuple):
    stage: tuple[Op, ...]
    """In execution order. Only the last one's result is read elsewhere."""
    axis: int
    parts: int
    recomputed: frozenset[Tensor] = frozenset()
    """Where two parts need the same rows of these, each computes them. Of other tensors, the first keeps a copy."""


def can_split(op: Op, axis: int) -> bool:
    """Whether any run of positions along this axis of an NHWC result can be computed by itself."""
    try:
        axes = op.axis_map()
    except Decline:
        return False
    if isinstance(op, Reshaping) or len(op.outputs) != 1 or not axes.keeps_axes or axes.rank != _RANK:
        return False
    if any(min(value.type.shape[-3:], default=1) < 1 for value in (op, *axes.operands)):
        return False
    _, _, use, _, _, weights = axes.axes[axis]
    is_filter_bank = bool(weights) and isinstance(op, Convolution) and op.groups == 1
    return use in (Use.KEPT, Use.WINDOW) or isinstance(op, Pad | PadV2) or is_filter_bank


def in_parts(split: Split) -> list[Op]:
    """The expressions that stand for the stage, in the order in which they must run. The last one is its result."""
    return _Builder(split).build()


class _Piece(NamedTuple):
    """Some positions of a tensor along the axis."""

    value: Value
    span: range


class _Task(NamedTuple):
    """What one op does for one part."""

    made: range
    read: dict[Value, range]
    """For each operand."""


class _Builder:
    def __init__(self, split: Split) -> None:
        self._stage, self._axis, self._parts, self._recomputed = split
        self._operands = {op: op.axis_map().operands for op in self._stage}
        self._ops: list[Op] = []
        self._vector, self._paddings = cache(vector), cache(paddings)  # each constant costs a record in the arena

    def build(self) -> list[Op]:
        root = self._stage[-1]
        needs, tasks = self._plan()
        kept: dict[Value, _Piece] = {}
        results = []
        for own, need, next_need in zip(tasks, needs, [*needs[1:], {}], strict=True):
            held: dict[Value, _Piece] = {}
            for op in self._stage:
                result, (made, read) = op.outputs[0], own[op]
                operands = [self._cut(held.get(x) or self._whole(x), read[x]) for x in self._operands[op]]
                value = self._computed(op, operands, made)
                if result in kept:
                    value = self._add(Concatenation((kept.pop(result).value, value), self._axis))
                held[result] = _Piece(value, need[result])
                shared = range(next_need[result].start, made.stop) if next_need else None
                if shared and result not in self._recomputed:  # at once, or the whole piece would have to stay
                    kept[result] = _Piece(self._cut(held[result], shared), shared)
            results.append(held[root.outputs[0]].value)
        while len(results) > _MOST_JOINED:
            results[:_MOST_JOINED] = [self._add(Concatenation(tuple(results[:_MOST_JOINED]), self._axis))]
        joined = self._add(Concatenation(tuple(results), self._axis))
        assign(joined, origin=root.origin)  # so that its result keeps its name
        return self._ops

    def _plan(self) -> tuple[list[dict[Value, range]], list[dict[Op, _Task]]]:
        """For each part, the positions that it needs of each tensor, and what each op does for it."""
        result = self._stage[-1].outputs[0]
        needs: list[dict[Value, range]] = []
        tasks: list[dict[Op, _Task]] = []
        for start, stop in pairwise(self._cuts()):
            need: dict[Value, range] = {result: range(start, stop)}
            own = {}
            for op in reversed(self._stage):
                made = need[op.outputs[0]]
                if tasks and op.outputs[0] not in self._recomputed:
                    made = range(max(made.start, tasks[-1][op].made.stop), made.stop)
                own[op] = _Task(made, {x: self._read(op, x, made) for x in self._operands[op]})
                require(made and all(own[op].read.values()), f"{op.name} is too small for {self._parts} parts")
                for x, span in own[op].read.items():
                    other = need.get(x, span)
                    need[x] = range(min(span.start, other.start), max(span.stop, other.stop))
            needs.append(need)
            tasks.append(own)
        return needs, tasks

    def _cuts(self) -> list[int]:
        size = self._size(self._stage[-1])
        unit = max(map(_lanes, self._stage)) if self._axis == CHANNELS else 1
        # Finished parts pile up, so the larger ones go first; but not where the first also works for the second.
        rounded = math.ceil if self._axis == CHANNELS or self._recomputed else math.floor
        return [unit * rounded(size // unit * part / self._parts) for part in range(self._parts)] + [size]

    def _read(self, op: Op, x: Value, made: range) -> range:
        """The positions of an operand from which the op computes these."""
        size = self._size(x)
        if size == 1 or (self._axis == CHANNELS and isinstance(op, Convolution) and op.groups == 1):
            return range(size)
        reach = self._reach(op, made)
        start, stop = max(reach.start, 0), min(reach.stop, size)
        if isinstance(op, Windowed) and self._pads_itself(op):  # it must meet the same phase of its stride
            stride = op.windows[self._axis - ROWS].stride
            return range(start - start % stride, stop + (size - stop) % stride)
        return range(start, stop)

    def _reach(self, op: Op, made: range) -> range:
        """As `_read`, with the padding as positions before and after those of the operand."""
        if isinstance(op, Windowed) and self._axis != CHANNELS:
            window = op.windows[self._axis - ROWS]
            start = made.start * window.stride - window.pads[0]
            return range(start, start + (len(made) - 1) * window.stride + window.span)
        before = op.amounts[self._axis][0] if isinstance(op, Pad | PadV2) else 0
        return range(made.start - before, made.stop - before)

    def _pads_itself(self, op: Windowed) -> bool:
        """Whether it keeps its SAME padding, and the rows that this spoils at a cut are dropped.

        That spares a padded copy of the operand, and a pool's padding is nothing that a PAD could give.
        """
        return self._axis != CHANNELS and op.is_padded and (isinstance(op, Pool) or op.x in self._recomputed)

    def _computed(self, op: Op, operands: Sequence[Value], made: range) -> Value:
        """These positions of the op's result, from what it reads of its operands."""
        axis, span = self._axis, made
        if isinstance(op, Pad | PadV2):
            amounts = (*op.amounts[:axis], self._overhang(op, made), *op.amounts[axis + 1 :])
            part: Op = replace(op, x=operands[0], paddings=self._paddings(amounts))
        elif isinstance(op, Windowed) and self._pads_itself(op):
            part = replace(op, x=operands[0])
            start = self._read(op, op.x, made).start // op.windows[axis - ROWS].stride
            span = range(start, start + part.type.shape[axis])
        elif isinstance(op, Windowed) and axis != CHANNELS:
            pads = [(0, 0), *(window.pads for window in op.windows), (0, 0)]
            pads[axis] = self._overhang(op, made)
            x = self._add(Pad(operands[0], self._paddings(tuple(pads)))) if any(map(any, pads)) else operands[0]
            part = replace(op, x=x, padding=Padding.VALID)
        else:
            part = op.with_inputs([*operands, *op.inputs[len(operands) :]])
            if weights := op.axis_map().axes[axis].result_weights:
                part = replace(part, **{name: _sliced(constant(getattr(op, name)), at, made) for name, at in weights})
        shape = with_dim(op.type.shape, axis, len(span))
        require(not isinstance(op, Movement) or part.type.shape[1:] == shape[1:])  # an operand may fix its sizes
        type = op.type.with_shape(shape)
        require(not rounds_by_position(op, type.size), f"LiteRT would round the last values of {op.name} otherwise")
        return self._cut(_Piece(self._add(part.typed(type)), span), made)

    def _overhang(self, op: Windowed | Pad | PadV2, made: range) -> Pair:
        reach = self._reach(op, made)
        return max(-reach.start, 0), max(reach.stop - self._size(op.x), 0)

    def _cut(self, piece: _Piece, span: range) -> Value:
        value, axis = piece.value, self._axis
        if span == piece.span:
            return value
        if isinstance(value, Const):
            return _sliced(value, axis - _RANK, span)
        require(value.type.rank == _RANK)
        begin = with_dim((0,) * _RANK, axis, span.start - piece.span.start)
        return self._add(Slice(value, self._vector(begin), self._vector(with_dim((-1,) * _RANK, axis, len(span)))))

    def _whole(self, x: Value) -> _Piece:
        return _Piece(x, range(self._size(x)))

    def _size(self, x: Value) -> int:
        """An operand of lower rank broadcasts."""
        return ((1,) * _RANK + x.type.shape)[self._axis - _RANK]

    def _add(self, op: _OpT) -> _OpT:
        self._ops.append(op)
        return op


def _lanes(op: Op) -> int:
    """A depthwise kernel's two ways of rounding differ only below zero, where a ReLU hides it."""
    is_rectified = op.type.real_range[0] >= 0 or activation_of(op) in (Activation.RELU, Activation.RELU6)
    return 1 if is_rectified and isinstance(op, DepthwiseConv2D) else rounding_lanes(op)


def _sliced(const: Const, axis: int, span: range) -> Const:
    return const.rearranged(lambda array: array.take(span, axis))
