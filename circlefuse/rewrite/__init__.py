"""The rewrite engine."""

from circlefuse.rewrite.journal import Declined, Journal
from circlefuse.rewrite.match import Match
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.pipeline import Pipeline, Stage
from circlefuse.rewrite.rule import Replacement, Rule, follows, rule
from circlefuse.rewrite.runner import Settings, replay, rewrite
from circlefuse.rewrite.target import Target

__all__ = [
    "Declined", "Journal", "Match", "Patch", "Pipeline", "Replacement", "Rule", "Settings", "Stage", "Target",
    "follows", "replay", "rewrite", "rule",
]  # fmt: skip
