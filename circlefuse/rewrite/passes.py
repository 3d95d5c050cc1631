"""A pass decides where rules are tried and which rewrites stay. Each kind has its own reason to end."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar

from circlefuse.ir import Decode, Graph, Op, require
from circlefuse.rewrite.gain import falls_back, require_gain, require_joint_gain
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.rewriter import Rewriter
from circlefuse.rewrite.rule import Census, Rule
from circlefuse.rewrite.trades import on_every_machine, require_no_loss

_DEEPEST_EXPANSION = 6


@dataclass(frozen=True, eq=False)
class Pass:
    """A step of the pipeline. It changes a graph only by `rewriter.apply`, with its own `rules`."""

    name: str
    rules: Sequence[Rule]

    repeats: ClassVar[bool] = False
    """It takes turns with other such passes until none changes anything, so it must come to an end with them."""

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        raise NotImplementedError

    @lru_cache(maxsize=256)  # noqa: B019 - bounded, and passes are small
    def _rules_by_root(self, census: Census) -> dict[type[Op], list[Rule]]:
        """For each kind of op in a graph, the rules that are worth trying on it."""
        rules = [rule for rule in self.rules if rule.may_apply(census)]
        return {kind: [rule for rule in rules if issubclass(kind, rule.roots)] for kind in census}


@dataclass(frozen=True, eq=False)
class Greedy(Pass):
    """Makes every rewrite that is cheaper on the target, and looks again around each. It ends as the cost falls."""

    backward: bool = False
    """Visit the last op first, so that a rule meets a chain at its end and takes it whole."""

    repeats = True

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        by_root = self._rules_by_root(rewriter.census(graph))
        pending = self._stacked([op for op in graph.nodes() if by_root[type(op)]])
        judge = on_every_machine(require_gain, graph)
        while pending:
            op, _ = pending.popitem()
            if (rules := by_root[type(op)]) and (patch := rewriter.apply(rules, op, graph, judge=judge)):
                by_root = self._rules_by_root(rewriter.census(graph))
                pending |= self._stacked(_neighbours(patch, graph))

    def _stacked(self, ops: Sequence[Op]) -> dict[Op, None]:
        """A stack that holds no op twice, with the one to visit first on top."""
        return dict.fromkeys(ops if self.backward else reversed(ops))


@dataclass(frozen=True, eq=False)
class Legalize(Pass):
    """Expands each op that the target lacks, in as many steps as it takes and whatever that costs.

    A chain of expansions stays only if it ends in ops that the target has. Rules are tried in order, to a fixed depth.
    A chain that passes every gate is preferred, and failing that, one is forced.
    """

    unwanted: Callable[[Op], bool] = lambda _: False
    """Ops to expand though the target has them. What these rules have made is exempt, so that the pass ends."""

    avoids_fallbacks: bool = False
    """Also expand an op that the target leaves to its host, if the whole chain is cheaper."""

    concerns: Callable[[Op], bool] = lambda _: True
    """The ops that these rules could expand. The target is not asked about the others."""

    repeats = True

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        by_root, names = self._rules_by_root(rewriter.census(graph)), {rule.name for rule in self.rules}
        search = _Search(self, graph, rewriter)
        for op in reversed(graph.nodes()):
            if not (by_root[type(op)] and self.concerns(op)):
                continue
            if not rewriter._is_supported(op):
                _ = search.legalize(op) or replace(search, forced=True).legalize(op)
            elif self.unwanted(op) and names.isdisjoint(op.origin.rules()):
                search.legalize(op)
            else:
                search.avoid_fallback(op)


@dataclass(frozen=True)
class _Search:
    """Looks for a chain of at most `depth` expansions. Each method gives the patches that it has kept."""

    step: Legalize
    graph: Graph
    rewriter: Rewriter
    depth: int = _DEEPEST_EXPANSION
    forced: bool = False
    ancestors: tuple[str, ...] = ()
    """The kinds of op that the chain has come through. It may stay with one, but not return to one."""

    def legalize(self, op: Op) -> list[Patch]:
        """One step is preferred to several, which might begin with a needless one."""
        unfinished, shallow = [], replace(self, depth=1)
        for rule in self._rules(op):
            if chain := shallow._chain(rule, op):
                return chain
            if chain is not None and self.depth > 1:
                unfinished.append(rule)
        return next(filter(None, (self._chain(rule, op) for rule in unfinished)), [])

    def avoid_fallback(self, op: Op) -> list[Patch]:
        if not (self.step.avoids_fallbacks and falls_back(op, self.rewriter.target)):
            return []
        return next(filter(None, (self._chain(rule, op, must_gain=True) for rule in self._rules(op))), [])

    def _rules(self, op: Op) -> Sequence[Rule]:
        if not self.depth or (op.kind in self.ancestors and op.kind != self.ancestors[-1]):
            return ()
        return self.step._rules_by_root(self.rewriter.census(self.graph))[type(op)]

    def _chain(self, rule: Rule, op: Op, *, must_gain: bool = False) -> list[Patch] | None:
        """The chain that starts with this rule. It is empty if it was undone, and None if the rule declined."""
        rewriter, target = self.rewriter, self.rewriter.target
        with rewriter.trial() as trial:
            patch = rewriter.apply(rule, op, self.graph, judge=lambda p, _: require(op in p.old), forced=self.forced)
            if patch is None:
                return None
            chain, deeper = [patch], replace(self, depth=self.depth - 1, ancestors=(*self.ancestors, op.kind))
            for new in patch.new:
                if (new := _latest(new, chain)) not in self.graph:
                    continue
                if rewriter._is_supported(new):
                    chain += replace(deeper, forced=False).avoid_fallback(new)
                else:
                    steps = deeper.legalize(new)
                    require(steps, f"the {target.name} target does not support this {new.kind}")
                    chain += steps
            if must_gain:
                latest = (_latest(new, chain) for step in chain for new in step.new)
                made = [new for new in latest if new in self.graph and not isinstance(new, Decode)]
                require(not (made and all(falls_back(op, target) for op in made)), "its parts would fall back too")
                require_joint_gain(chain, target)
                require_no_loss(patch.old, made, self.graph, target)
        return chain if trial.kept else []


@dataclass(frozen=True, eq=False)
class Plan(Pass):
    """Tries each rule on each op once, and keeps the rewrites that lower an objective of the whole graph."""

    objective: Callable[[Graph], float]

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        by_root, best = self._rules_by_root(rewriter.census(graph)), self.objective(graph)
        for op in graph.nodes():
            for rule in by_root[type(op)]:
                with rewriter.trial():
                    require(rewriter.apply(rule, op, graph))
                    score = self.objective(graph)
                    require(score < best, f"it does not lower the objective of the {self.name} pass")
                    best = score


def _neighbours(patch: Patch, graph: Graph) -> list[Op]:
    near = set(patch.added())
    for op in patch.new:
        near.update(graph.succs(patch.successor(op)))
    return sorted(near, key=graph.position)


def _latest(op: Op, patches: Iterable[Patch]) -> Op:
    for patch in patches:
        op = patch.successor(op)
    return op
