"""Validating on a device that the target implies, which may be missing, slow, or wrong on the source."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from circlefuse.errors import LimitError, UsageError, VerificationError
from circlefuse.ir import Model
from circlefuse.runtimes.placement import Placement
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.worker import RunError
from circlefuse.verify import tolerance
from circlefuse.verify.baseline import Baseline
from circlefuse.verify.outcome import Check, Delegation
from circlefuse.verify.tolerance import Tolerance
from circlefuse.verify.validation import HALF_PRECISION, PLAUSIBLE, RuntimeBaseline, require_delegated, unblamed

_NOTHING = Placement(0, 0, ())


class DeviceBaseline(RuntimeBaseline):
    """Holds a result against the CPU's outputs. The source runs on the device only to tell who is to blame."""

    def __init__(self, cpu: Baseline, runtime: Runtime) -> None:
        super().__init__(cpu, runtime)
        self._placements: WeakKeyDictionary[Model, Placement] = WeakKeyDictionary()
        """Of the models that the device took some of."""

    def _require_usable(self) -> None:
        """The rewrites may be what makes the model run here."""

    def compare(self, result: Model, allowed: Tolerance) -> list[Check]:
        check = self._check_on_device(result)
        if check.status != "failed" or (result is not self._cpu.source.model and self._is_right_on_source):
            return [check]
        has_loaded = result in self._placements
        if self.runtime.is_requested:
            error = VerificationError if has_loaded else UsageError
            raise error(f"neither the source nor the result passes on {self.runtime.name}: {check.detail}")
        return [unblamed(check) if has_loaded else replace(check, status="inconclusive")]

    def delegation(self, result: Model) -> Delegation | None:
        require_delegated(self.runtime, after := self._placements.get(result), "the result")
        if after is None:
            return None
        before = self._placements.get(self._cpu.source.model) or self._before
        return Delegation(self.runtime.name, before or _NOTHING, after)

    @cached_property
    def _is_right_on_source(self) -> bool:
        return self._check_on_device(self._cpu.source.model).status == "passed"

    def _check_on_device(self, model: Model) -> Check:
        runtime, trial, runnable = self.runtime, self._trials[0], self._cpu.runnable(model)
        if not trial.calls or not self._cpu.known_outputs(trial):
            return Check(trial.subject, runtime.name, "inconclusive", "there are no outputs of the CPU to compare with")
        try:
            placement = runnable.place(runtime, trial.calls[0])
            if placement is None or not placement.delegated:
                return Check(trial.subject, runtime.name, "inconclusive", "it took no op, so all ran on the CPU")
            self._placements[model] = placement
            got = self._cpu.run(runnable, trial, runtime)
        except LimitError as error:
            return Check.left_out(trial.subject, runtime.name, error)
        except RunError as error:
            got = str(error)
        if isinstance(got, str):
            return Check(trial.subject, runtime.name, "failed", f"it does not run: {got}")
        return self._against_cpu(trial, got, self._allowed)

    @cached_property
    def _allowed(self) -> Tolerance:
        """A GPU computes quantized ops in float, so it rounds in other places than the CPU."""
        source = self._cpu.source.model
        has_integers = tolerance.rounding_of(source.ops()) == tolerance.INTEGER_WEIGHTS
        is_quantized = has_integers or any(tensor.type.quant for op in source.ops() for tensor in op.outputs)
        return PLAUSIBLE if is_quantized else Tolerance(HALF_PRECISION, by_rms=True)


def baselines(cpu: Baseline, runtimes: Sequence[Runtime]) -> list[RuntimeBaseline]:
    """Where the target is such a device, the runtimes that the user names stand for it too."""
    is_for_device = any(runtime.is_optional_device for runtime in runtimes)
    return [
        (DeviceBaseline if is_for_device and (r.is_optional_device or r.is_requested) else RuntimeBaseline)(cpu, r)
        for r in runtimes
    ]
