"""The ways to lower the memory that one run of ops needs, each with its price."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

from circlefuse.analysis.arena import buffers_of, persistent_bytes
from circlefuse.analysis.buffers import Buffer, lifetimes, live_bytes
from circlefuse.ir import Decline, Graph, Op, Tensor, require
from circlefuse.ir.build import Placer, free_tensors
from circlefuse.ir.origin import UNKNOWN
from circlefuse.ops import BatchMatMul, Convolution, Linear, Pad
from circlefuse.rewrite import Rule, Target
from circlefuse.rewrite.gain import is_supported
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.memory import group_channels, pad_into_kernel, tile_stage
from circlefuse.rules.memory.parts import CHANNELS, COLUMNS, ROWS, Split, can_split, in_parts
from circlefuse.rules.memory.rules import without_pad

_PART_COUNTS = (2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 26, 32)
_LONGEST_STAGE = 32
_MOST_COPIES = 192  # of ops in one split, which bounds the search


class Price(NamedTuple):
    """What some ops take, or what a rewrite adds."""

    persistent: int = 0
    multiply_accumulates: int = 0
    time: int = 0

    @classmethod
    def of(cls, ops: Sequence[Op], target: Target) -> "Price":
        tensors = {tensor for op in ops for tensor in (*op.input_tensors, *op.outputs)}
        time = sum(map(target.cost, filter(is_rewritable, ops)))
        return cls(persistent_bytes(ops, tensors), multiply_accumulates(ops), time)

    def plus(self, other: "Price", times: int = 1) -> "Price":
        return Price(*(own + times * more for own, more in zip(self, other, strict=True)))


def multiply_accumulates(ops: Iterable[Op]) -> int:
    return sum(op.multiply_accumulates for op in ops if isinstance(op, Linear | BatchMatMul) and is_rewritable(op))


class Stage:
    """The ops from step `start` to before step `stop`."""

    def __init__(self, timeline: "Timeline", start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self.ops = tuple(timeline.ops[start:stop])
        self.target = timeline.target
        results = {tensor for op in self.ops for tensor in op.outputs}
        handed_on = sum(tensor.type.nbytes for tensor in results if timeline.is_needed_from(stop, tensor))
        self.waiting = timeline.live_after[stop - 1] - handed_on
        """The bytes that are live from before it until after it."""
        read = (tensor for tensor in free_tensors(self.ops) if tensor in timeline.tensors)
        self.inputs = [tensor for tensor in read if not timeline.is_needed_from(stop, tensor)]
        """Those that it is the last to read."""
        self.floor = self.waiting + max((tensor.type.nbytes for tensor in self.inputs), default=0)
        self.widest = max(tensor.type.nbytes for tensor in results)

    @cached_property
    def price(self) -> Price:
        return Price.of(self.ops, self.target)

    def least_peak(self, parts: int) -> int:
        """No split does better: the first part runs beside an input, and in the end the parts are joined."""
        return max(self.floor + self.widest // parts, self.waiting + 2 * self.ops[-1].type.nbytes)


class Option:
    """A stage as one rule would leave it. `plan` is for the rule."""

    def __init__(self, choice: "Choice", expressions: Sequence[Op], **plan: Any) -> None:
        self.choice, self.plan = choice, plan
        stage, placer = choice.stage, Placer()
        self._ops = [placed for op in expressions for placed in placer.place(op, "")]
        for op in {(op.kind, op.type.dtype): op for op in self._ops if op.origin is UNKNOWN}.values():
            require(is_supported(op, stage.target))
        self.peak = stage.waiting + max(live_bytes(lifetimes(self._ops, stage.inputs, self._ops[-1].outputs).values()))
        """The most bytes that are then live while the stage runs."""
        self.more_products = multiply_accumulates(self._ops) - stage.price.multiply_accumulates

    @cached_property
    def price(self) -> Price:
        stage = self.choice.stage
        return Price.of(self._ops, stage.target).plus(stage.price, -1)


@dataclass(eq=False)
class Choice:
    """One way to rewrite a stage, in more and more parts. Each number of parts is worked out when first needed."""

    stage: Stage
    rule: Rule
    split: Split | None = None
    _options: dict[int, Option | None] = field(default_factory=dict)

    def under(self, peak: int, is_affordable: Callable[[Price], bool]) -> Option | None:
        """The option with the fewest parts that keeps to this peak. One that surely fails is not worked out."""
        stage, fewest, products = self.stage, 0.0, 0
        for parts in _PART_COUNTS if self.split else (1,):
            copied = (parts - 1) * stage.price.persistent if self.rule is tile_stage else 0
            if parts * len(stage.ops) > _MOST_COPIES or not is_affordable(Price(copied, products)):
                break
            if self.split is None or (parts >= fewest and stage.least_peak(parts) <= peak):
                if parts not in self._options:
                    self._options[parts] = self._option(parts)
                if option := self._options[parts]:
                    if option.peak <= peak:
                        return option
                    # At best, what lies above the floor shrinks in step with the parts.
                    fewest = parts * (option.peak - stage.floor) / max(peak - stage.floor, 1)
                    products = option.more_products
        return None

    def _option(self, parts: int) -> Option | None:
        try:
            if self.split is not None:
                split = self.split._replace(parts=parts)
                return Option(self, in_parts(split), split=split)
            pad, conv = self.stage.ops
            return Option(self, [without_pad(cast(Convolution, conv), cast(Pad, pad))])
        except Decline:
            return None


class Timeline:
    """A graph as a sequence of steps, with the memory in use at each."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.ops = graph.nodes()
        self.tensors = lifetimes(self.ops, graph.inputs, graph.exposed)
        self.live = live_bytes(buffers_of(graph).values())
        self.live += [0] * (len(self.ops) - len(self.live))
        kept = [life if t in graph.exposed else life._replace(last=life.last - 1) for t, life in self.tensors.items()]
        self.live_after = live_bytes([*kept, Buffer(0, 0, len(self.ops))])
        """The bytes that are live between each step and the next."""

    def is_needed_from(self, step: int, tensor: Tensor) -> bool:
        return self.tensors[tensor].last >= step or tensor in self.graph.exposed

    def choices(self, rules: Collection[Rule]) -> list[Choice]:
        """The shortest stages come first."""
        finders = {pad_into_kernel: self._pads, group_channels: self._groups, tile_stage: self._tiles}
        choices = [choice for rule, find in finders.items() if rule in rules for choice in find()]
        return sorted(choices, key=lambda choice: len(choice.stage.ops))

    def _pads(self) -> Iterator[Choice]:
        for start, op in enumerate(self.ops[:-1]):
            reader = self.ops[start + 1]
            is_pair = isinstance(op, Pad) and isinstance(reader, Convolution) and reader.x is op.outputs[0]
            if is_pair and is_rewritable(op) and is_rewritable(reader) and self._is_closed(start, start + 2):
                yield Choice(Stage(self, start, start + 2), pad_into_kernel)

    def _groups(self) -> Iterator[Choice]:
        for start, stop in self._runs(CHANNELS):
            if not any(isinstance(op, Convolution) and op.groups == 1 for op in self.ops[start + 1 : stop]):
                stage = Stage(self, start, stop)
                yield Choice(stage, group_channels, Split(stage.ops, CHANNELS, 2))

    def _tiles(self) -> Iterator[Choice]:
        """A stage starts and ends where little is live, or where it must."""
        written = [sum(tensor.type.nbytes for tensor in op.outputs) for op in self.ops]
        between = [live - size for live, size in zip(self.live, written, strict=True)] + [0]
        for axis in (ROWS, COLUMNS):
            runs = list(self._runs(axis))
            inner = {step for start, stop in runs for step in range(start + 1, stop)}
            unfit = {step for step in inner if between[step] > min(between[step - 1], between[step + 1])}
            for start, stop in runs:
                _, height, width, _ = self.ops[stop - 1].type.shape
                if unfit.isdisjoint((start, stop)) and axis == (ROWS if height >= width else COLUMNS):
                    stage = Stage(self, start, stop)
                    tensors = [t for op in stage.ops for t in op.computed_tensors]
                    wide = [tensor for tensor in tensors if 2 * tensor.type.nbytes > stage.widest]
                    for recomputed in dict.fromkeys(map(frozenset, ((), wide, tensors))):
                        yield Choice(stage, tile_stage, Split(stage.ops, axis, 2, recomputed))

    def _runs(self, axis: int) -> Iterator[tuple[int, int]]:
        """The start and stop of each run of several ops that can be split along this axis, and has one result."""
        can = [is_rewritable(op) and can_split(op, axis) for op in self.ops]
        for start in range(len(can)):
            for last in range(start, min(start + _LONGEST_STAGE, len(can))):
                if not can[last]:
                    break
                if last > start and self._is_closed(start, last + 1):
                    yield start, last + 1

    def _is_closed(self, start: int, stop: int) -> bool:
        inner = (op.outputs[0] for op in self.ops[start : stop - 1])
        return not any(self.is_needed_from(stop, tensor) for tensor in inner)
