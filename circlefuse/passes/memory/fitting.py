"""The pass that takes, of the candidates, the one that serves its goal best."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from circlefuse.analysis.arena import arena_of
from circlefuse.ir import Decode, Graph, Model, Tensor, require
from circlefuse.passes.memory.options import Choice, Price, Timeline
from circlefuse.passes.memory.search import Candidate, candidates
from circlefuse.rewrite import Pass, Pipeline, Rewriter, Settings
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.memory import group_channels, pad_into_kernel, plan_memory, tile_stage
from circlefuse.runtimes.vela import Vela
from circlefuse.targets import as_profile

_FREE_TIME = 0.01
_LEAST_FREE_GAIN = 0.02
_PATIENCE = 4  # lower peaks to try after the best one
_MOST_MADE = 4  # candidates that are applied on trial

_Rank = tuple[float, ...]


class Goal(NamedTuple):
    """With both bounds, the least memory if that is within the limit. With neither, what is free."""

    most_multiply_accumulates: int | None = None
    """The least memory within so many."""
    limit: int | None = None
    """The fastest graph within so many bytes: of arena where the target has one, and else of live activations."""
    share: float | None = None
    """A limit as a share of the memory before the pass."""


@dataclass(frozen=True, eq=False)
class FitMemory(Pass):
    """Runs last, on the main graph. Without a goal or a target with an arena, it only renews the source's plan."""

    goal: Goal = Goal()  # noqa: RUF009 - it is immutable
    progress: Callable[[str], None] | None = None

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        if graph is not rewriter.model.graphs[0] or not len(graph):
            return
        if self.goal != Goal() or as_profile(rewriter.target).has_arena:
            _Fitting(self, graph, rewriter).run()
        else:
            self.plan(graph, rewriter)

    def plan(self, graph: Graph, rewriter: Rewriter) -> Mapping[Tensor, int]:
        """A source with a plan is meant for an arena of just that size, on any target. But Vela plans for itself."""
        target = as_profile(rewriter.target)
        is_wanted = target.has_arena or (rewriter.has_voided_plan and not isinstance(target.meter, Vela))
        if not is_wanted or plan_memory not in self.rules:
            return {}
        root = next((op for op in graph.nodes() if is_rewritable(op) and not isinstance(op, Decode)), None)
        patch = root and rewriter.apply(plan_memory, root, graph)
        return patch.offsets if patch else {}


MEMORY = FitMemory("memory", (pad_into_kernel, group_channels, tile_stage, plan_memory))


def with_goal(settings: Settings, goal: Goal, progress: Callable[[str], None] | None = None) -> Settings:
    passes = (
        replace(step, goal=goal, progress=progress) if isinstance(step, FitMemory) else step
        for step in settings.pipeline.passes
    )
    return replace(settings, pipeline=Pipeline(tuple(passes)))


def with_peak_below(settings: Settings, share: float) -> Settings:
    """For a caller with a meter of its own, which tries several shares and measures each result."""
    return with_goal(settings, Goal(share=share))


class _Fitting:
    def __init__(self, step: FitMemory, graph: Graph, rewriter: Rewriter) -> None:
        self._step, self._graph, self._rewriter = step, graph, rewriter
        self._timeline = Timeline(graph, rewriter.target)
        self._has_arena = as_profile(rewriter.target).has_arena
        self._persistent = arena_of(rewriter.model).persistent if self._has_arena else 0
        self._declined: set[Choice] = set()
        self._size = self._size_with(Candidate())
        most, limit, share = step.goal
        self._is_free = step.goal == Goal()
        self._limit = limit if share is None else int(share * self._size)
        price = Price.of(self._timeline.ops, rewriter.target)
        self._spare_products = (
            0 if self._is_free else -math.inf if most is None else max(most - price.multiply_accumulates, 0)
        )
        self._spare_time = _FREE_TIME * price.time if self._is_free else math.inf

    def run(self) -> None:
        rules = [rule for rule in self._step.rules if rule is group_channels or not self._is_free]
        choices = self._timeline.choices(rules)
        while True:  # again without the choices that a gate has declined
            self._declined.clear()
            best = self._best(self._search(choices))
            if not self._declined:
                break
            choices = [choice for choice in choices if choice not in self._declined]
        self._apply(best)

    def _search(self, choices: Sequence[Choice]) -> list[Candidate]:
        """The candidates that look better than the graph as it is."""
        found: list[Candidate] = []
        best, since = self._rank(self._size, Price()), 0
        most = (1 - _LEAST_FREE_GAIN) * self._size if self._is_free else self._size
        for ways in candidates(self._timeline.live, choices, self._is_allowed):
            if self._step.progress is not None:
                self._step.progress(f"fitting the activations into {ways[0].peak:,} bytes")
            found += [way for way in ways if way.options and self._least_size(way) < most]
            rank = min(map(self._best_rank, ways))
            best, since = (rank, 0) if rank < best else (best, since + 1)
            if since >= _PATIENCE:
                break
        return found

    def _best(self, found: Iterable[Candidate]) -> Candidate:
        """A planner may leave gaps, so candidates are really made, for as long as one could beat the best."""
        best, rank = Candidate(), self._rank(self._size, Price())
        for candidate in sorted(found, key=self._best_rank)[:_MOST_MADE]:
            if self._declined or self._best_rank(candidate) >= rank:
                break
            if (real := self._rank(self._size_with(candidate), candidate.price)) < rank:
                best, rank = candidate, real
        return best

    def _rank(self, size: int, price: Price) -> _Rank:
        """The lower the better."""
        excess = 0 if self._limit is None else max(size - self._limit, 0)
        return (excess, 0, size) if self._is_affordable(price) else (excess, 1, price.time)

    def _best_rank(self, candidate: Candidate) -> _Rank:
        return self._rank(self._least_size(candidate), candidate.price)

    def _least_size(self, candidate: Candidate) -> int:
        return candidate.peak + (self._persistent + candidate.price.persistent if self._has_arena else 0)

    def _is_affordable(self, price: Price) -> bool:
        return price.multiply_accumulates <= self._spare_products and price.time <= self._spare_time

    def _is_allowed(self, price: Price) -> bool:
        return self._limit is not None or self._is_affordable(price)

    def _size_with(self, candidate: Candidate) -> int:
        with self._rewriter.trial():
            model = self._apply(candidate)
            size = arena_of(model).total if self._has_arena else max(Timeline(self._graph, self._rewriter.target).live)
            require(False)  # it was only to be measured
        return size

    def _apply(self, candidate: Candidate) -> Model:
        """The model with these rewrites and, if that helps, a memory plan."""
        graph, rewriter = self._graph, self._rewriter
        for option in candidate.options:
            if not rewriter.apply(option.choice.rule, option.choice.stage.ops[-1], graph, **option.plan):
                self._declined.add(option.choice)
        return rewriter.model._with(_offsets=self._step.plan(graph, rewriter))
