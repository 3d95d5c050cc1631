"""The rewrites that nearly applied."""

from collections.abc import Iterable

from circlefuse.api.arguments import TargetLike, listed, release_named, target_of
from circlefuse.api.files import ModelLike, load
from circlefuse.api.settings import Names, all_rules, settings_for
from circlefuse.driver.explaining import left_undone
from circlefuse.formats.files import StrPath
from circlefuse.rewrite import Declined, Pass, Pipeline, Rule


def explain(
    model: ModelLike,
    *,
    target: TargetLike = "portable",
    requantize: bool = False,
    only: Names = (),
    skip: Names = (),
    enable: Names = (),
    rules: Iterable[Rule | Pass | StrPath] = (),
    no_new_ops: bool = False,
    runtime_version: str | None = None,
    without_ops: Iterable[str] = (),
) -> list[Declined]:
    """What `optimize` would leave undone and why, with the flag that allows it where there is one."""
    pipeline, only, skip = all_rules(rules), listed(only), listed(skip)
    chosen, release = target_of(target, without_ops), release_named(runtime_version)
    settings = settings_for(pipeline, chosen, requantize, only, skip, enable, no_new_ops, release)
    return left_undone(load(model), settings, Pipeline(()) if only else pipeline, skip)
