"""A second try, for a result that would bring a fault of its source onto the GPU."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from circlefuse.ir import Decline, Model
from circlefuse.rewrite import Settings
from circlefuse.targets import as_profile
from circlefuse.targets.gates.hidden_faults import Faults, HiddenFaultGate


def second_try(source: Model, result: Model, settings: Settings) -> Settings | None:
    """The settings to rewrite the source with again, or None if the result can stand."""
    limits = as_profile(settings.target).gpu_faults
    faults = Faults(limits)
    with suppress(Decline):  # no GPU runs a model whose constants cannot be read
        if limits and result is not source and any(map(faults.exposed, source.graphs, result.graphs)):
            return replace(settings, gates=(*settings.gates, partial(HiddenFaultGate, faults=faults)))
    return None
