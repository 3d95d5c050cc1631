"""Rewrites that add work in the hope of a faster kernel, and so must be clearly cheaper."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

from circlefuse.ir import Graph, Value, require
from circlefuse.ir.build import expressions
from circlefuse.rewrite import Pass, Patch, Rewriter
from circlefuse.rewrite.gain import require_supported
from circlefuse.rewrite.runner import LatePass
from circlefuse.rewrite.target import GatedTarget
from circlefuse.rewrite.trades import cost_of, paid_for, require_no_loss

_MOST_SHARE = 0.85
"""Of the old cost. A smaller gain is within the error of the tables."""
_LEAST_GAIN = 1000
_LEAST_WEIGHT = 0.003
"""Of the graph's cost. A lighter op is not worth more ops, or the time to price its forms."""


@dataclass(frozen=True, eq=False)
class Fitting(Pass):
    """Keeps a rewrite that saves 15% of the cost. A rule with several forms is given `choose`, for the cheapest."""

    repeats = True

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        by_root = self._rules_by_root(rewriter.census(graph))
        if not any(by_root.values()):
            return
        costs = {op: cost_of([op], rewriter.target) for op in graph.nodes()}
        least = _LEAST_WEIGHT * sum(costs.values())
        choose, judge = partial(_cheapest, rewriter.target), partial(_require_clear_gain, graph)
        choosing = {rule for rule in self.rules if "choose" in signature(rule.function).parameters}
        for op, cost in costs.items():
            for rule in by_root[type(op)] if cost >= least else ():
                plan: dict[str, Any] = {"choose": choose} if rule in choosing else {}
                rewriter.apply(rule, op, graph, judge=judge, **plan)


class LateFitting(Fitting, LatePass):
    """For rules whose results would hide a convolution from the other passes."""


def _cheapest(target: GatedTarget, forms: Sequence[Value]) -> Value:
    """By the geometric mean of the machines, so that one which suits them all wins."""

    def cost(form: Value) -> float:
        ops = list(expressions([form]))
        return math.prod(cost_of(ops, machine) for machine in (target, *target.other_machines))

    return min(forms, key=cost)


def _require_clear_gain(graph: Graph, patch: Patch, target: GatedTarget) -> None:
    require_supported(patch, target)
    before, after = cost_of(patch.old, target), cost_of(paid_for(patch.new, set(patch.old), graph), target)
    is_clear = after <= min(before * _MOST_SHARE, before - _LEAST_GAIN)
    require(is_clear, f"it is not clearly faster on the {target.name} target")
    require_no_loss(patch.old, patch.new, graph, target)
