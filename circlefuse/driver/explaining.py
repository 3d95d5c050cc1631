"""The rewrites that nearly applied, each with the flag that allows it."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from circlefuse.driver.hidden_faults import second_try
from circlefuse.ir import Model
from circlefuse.rewrite import Declined, Pipeline, Settings, rewrite
from circlefuse.targets import TARGETS, Profile
from circlefuse.targets.fit import fit_of
from circlefuse.targets.gates.portability import NOT_PORTABLE


def left_undone(source: Model, settings: Settings, offered: Pipeline, skip: Collection[str]) -> list[Declined]:
    """The opt-in rules of `offered` are tried too, unless they are to be skipped."""
    if source._copy_only is not None:
        return [Declined("every rule", 0, "the model", source._copy_only, None)]
    result, journal = rewrite(source, settings)
    if stricter := second_try(source, result, settings):
        result, journal = rewrite(source, stricter)
    return [*_with_target_flags(journal.declined, result, settings), *_opt_in(result, offered, settings, skip)]


def _with_target_flags(declined: list[Declined], result: Model, settings: Settings) -> list[Declined]:
    """Where the target stood in the way, name the targets that would not."""
    marks = (f"the {settings.target.name} target", NOT_PORTABLE)
    names = {entry.rule for entry in declined if any(mark in entry.reason for mark in marks)}
    takers: dict[tuple[str, int, str], list[str]] = {}
    for other in _suited(result) if names else ():
        trial = replace(settings, pipeline=settings.pipeline.select(only=names), target=other, requantize=True)
        for patch in rewrite(result, trial)[1].patches:
            flag = other.name + (" --requantize" if patch.requantizes and not settings.requantize else "")
            takers.setdefault((patch.rule, patch.subgraph, patch.root.name), []).append(flag)
    return [
        entry._replace(flag=f"--target {takers[entry[:3]][0]}") if entry.flag is None and entry[:3] in takers else entry
        for entry in declined
    ]


def _suited(model: Model) -> Iterator[Profile]:
    """The targets that leave at most half of a model's ops to the CPU. An NPU is no advice for a float model."""
    count = len(list(model.compute_ops()))
    for target in TARGETS.values():
        if 2 * len(fit_of(model, target)["fallback"]) <= count:
            yield target


def _opt_in(result: Model, pipeline: Pipeline, settings: Settings, skip: Collection[str]) -> Iterator[Declined]:
    for rule in pipeline.rules:
        if rule.opt_in and rule not in settings.pipeline.rules and rule.name not in skip:
            for patch in rewrite(result, replace(settings, pipeline=pipeline.select(only=[rule.name])))[1].patches:
                yield Declined(rule.name, patch.subgraph, patch.root.name, "it is opt-in", f"--enable {rule.name}")
