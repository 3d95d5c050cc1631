"""A second try, for a result that would bring a fault of its source onto the GPU."""

from dataclasses import replace
from functools import partial

from circlefuse.ir import Model
from circlefuse.rewrite import Settings
from circlefuse.targets import as_profile
from circlefuse.targets.gates.hidden_faults import Faults, HiddenFaultGate


def second_try(source: Model, result: Model, settings: Settings) -> Settings | None:
    """The settings to rewrite the source with again, or None if the result can stand."""
    limits = as_profile(settings.target).gpu_faults
    faults = Faults(limits)
    if not (limits and any(map(faults.exposed, source.graphs, result.graphs))):
        return None
    return replace(settings, gates=(*settings.gates, partial(HiddenFaultGate, faults=faults)))
