"""From the options that `optimize` and `explain` share to the engine's settings."""

from collections.abc import Collection, Iterable

from circlefuse.api.arguments import listed
from circlefuse.formats.files import StrPath
from circlefuse.ops.releases import Release
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.plugins.rules import installed_rules, load_rules
from circlefuse.rewrite import Pass, Pipeline, Rule, Settings
from circlefuse.rules.fusion.composites import inline_composites
from circlefuse.targets import Profile
from circlefuse.targets.gates.new_ops import NoNewOpsGate
from circlefuse.targets.limits import lowered_to, no_composites

Names = Collection[str]


def all_rules(rules: Iterable[Rule | Pass | StrPath] = ()) -> Pipeline:
    """The built-in rules, with those of installed packages and the given ones or their files."""
    given = [
        rule for entry in listed(rules) for rule in ([entry] if isinstance(entry, Rule | Pass) else load_rules(entry))
    ]
    return PIPELINE.with_rules([*given, *installed_rules()])


def settings_for(
    pipeline: Pipeline,
    target: Profile,
    requantize: bool,
    only: Names,
    skip: Names,
    enable: Names,
    no_new_ops: bool,
    release: Release | None = None,
) -> Settings:
    only, skip, enable = listed(only), listed(skip), listed(enable)
    if release is not None:
        target = target.refusing(lowered_to(release))
    if inline_composites.name in (*only, *enable):
        target = target.refusing(no_composites)  # to ask for that is to say that the runtime refuses them
    return Settings(
        pipeline.select(only, skip, enable, target.avoids, target.wants),
        target,
        requantize,
        gates=[NoNewOpsGate] if no_new_ops else [],
    )
