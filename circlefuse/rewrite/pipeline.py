"""The order in which rules are tried."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import lru_cache

from circlefuse.errors import UsageError
from circlefuse.ir import Op
from circlefuse.rewrite.rule import Census, Rule


@dataclass(frozen=True, eq=False)
class Stage:
    """Rules that run to a fixpoint before the next stage's get their turn."""

    name: str
    rules: tuple[Rule, ...]
    backward: bool = False
    """Visit the last op first, so that a rule meets a chain at its end and takes it whole."""

    @lru_cache(maxsize=256)  # noqa: B019 - bounded, and stages are small
    def rules_by_root(self, census: Census) -> dict[type[Op], list[Rule]]:
        """For each kind of op in a graph, the rules that are worth trying on it."""
        rules = [rule for rule in self.rules if rule.may_apply(census)]
        return {kind: [rule for rule in rules if issubclass(kind, rule.roots)] for kind in census}


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Stage, ...]

    @property
    def rules(self) -> list[Rule]:
        return list(dict.fromkeys(rule for stage in self.stages for rule in stage.rules))

    def with_rules(self, rules: Iterable[Rule]) -> "Pipeline":
        """Users' rules run first, so that they see the model as it was written."""
        added = tuple(dict.fromkeys(rules))
        names = [rule.name for rule in (*self.rules, *added)]
        for rule in added:
            if names.count(rule.name) > 1:
                raise UsageError(f"there are two rules named {rule.name}")
        return Pipeline((Stage("user", added), *self.stages)) if added else self

    def select(
        self, only: Collection[str] = (), skip: Collection[str] = (), enable: Collection[str] = ()
    ) -> "Pipeline":
        known = [rule.name for rule in self.rules]
        for name in (*only, *skip, *enable):
            if name not in known:
                nearest = get_close_matches(name, known, 3)
                hint = f"did you mean {' or '.join(nearest)}?" if nearest else "`circlefuse rules` lists them"
                raise UsageError(f"there is no rule named {name!r}; {hint}")

        def is_on(rule: Rule) -> bool:
            wanted = rule.name in enable or (rule.name in only if only else not rule.opt_in)
            return wanted and rule.name not in skip

        stages = (replace(stage, rules=tuple(filter(is_on, stage.rules))) for stage in self.stages)
        return Pipeline(tuple(stage for stage in stages if stage.rules))
