"""Comparing before and after on the runtime that a model is meant for.

This follows verification on the CPU, and is kept apart from it: a delegate's rounding must not
widen the tolerance there, and a delegate's fault must not pass for a model that magnifies rounding.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial

from circlefuse.errors import LimitError, UsageError, VerificationError
from circlefuse.ir import Model
from circlefuse.runtimes.onert import ONERT
from circlefuse.runtimes.placement import Placement
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.worker import RunError
from circlefuse.verify.baseline import Baseline
from circlefuse.verify.outcome import Check, Delegation, Status
from circlefuse.verify.tolerance import CAP, Tolerance
from circlefuse.verify.trials import Outputs, Trial, distance, judge

PLAUSIBLE = Tolerance(CAP, by_rms=True)  # further than this from the CPU's outputs is not rounding
HALF_PRECISION = 2e-2


def requested(runtimes: Iterable[Runtime]) -> list[Runtime]:
    """The user's runtimes, once each is seen to be installed."""
    checked = list(runtimes)
    for runtime in checked:
        if not isinstance(runtime, Runtime):
            raise UsageError(f"a runtime is a Delegate or an Accelerator, not {type(runtime).__name__}")
        if runtime.extra is not None:
            runtime.extra.require()
    return checked


def implied(of_target: Runtime | None, *models: Model) -> list[Runtime]:
    """The runtimes that a target or a file's format calls for. One that is missing is only reported."""
    of_format = ONERT if any(model.format == ONERT.format for model in models) else None
    return [runtime for runtime in dict.fromkeys([of_target, of_format]) if runtime is not None]


def require_delegated(runtime: Runtime, placement: Placement | None, what: str) -> None:
    if runtime.is_requested and (placement is None or not placement.delegated):
        raise UsageError(f"{runtime.name} took no op of {what}, so all of it ran on the CPU and nothing was shown")


def unblamed(failure: Check) -> Check:
    """A failure on a runtime where the source fails too. It stops nothing, and the user is warned."""
    warning = f"Do not use the model on {failure.runtime}: {failure.detail}. Its source is no better there."
    return replace(failure, status="inconclusive", warning=warning)


class RuntimeBaseline:
    """What the source does on one more runtime, to hold results against."""

    def __init__(self, cpu: Baseline, runtime: Runtime) -> None:
        """Raises at once if the user named the runtime, and it cannot run the source."""
        self.runtime = runtime
        self._cpu = cpu
        self._absence = runtime.absence
        if runtime.is_requested:
            self._require_usable()

    def _require_usable(self) -> None:
        if isinstance(why := next(iter(self._wanted.values())), str):
            raise UsageError(f"nothing can be validated on {self.runtime.name}, since {why}")

    def compare(self, result: Model, allowed: Tolerance) -> list[Check]:
        if self._absence:
            return [Check("the model", self.runtime.name, "inconclusive", self._absence)]
        return [
            self._check(self._cpu.runnable(result), trial, wanted, allowed) for trial, wanted in self._wanted.items()
        ]

    def delegation(self, result: Model) -> Delegation | None:
        """What the runtime takes of both, if it delegates. One that the user named must take something."""
        is_source = result is self._cpu.source.model
        after = self._before if is_source else self._placement(result)
        require_delegated(self.runtime, after, "the model" if is_source else "the result")
        return None if self._before is None or after is None else Delegation(self.runtime.name, self._before, after)

    @cached_property
    def _trials(self) -> list[Trial]:
        trials = self._cpu.trials
        if not self.runtime.is_static:
            return trials
        calls = [call for call in trials[0].calls if call.signature is None]
        return [trials[0] if len(calls) == len(trials[0].calls) else replace(trials[0], calls=calls)]

    @cached_property
    def _wanted(self) -> dict[Trial, Outputs | str]:
        if self.runtime in self._cpu.runtimes:
            return {}  # it is here only to say what it delegates
        return {trial: self._run_source(trial) for trial in self._trials}

    @cached_property
    def _before(self) -> Placement | None:
        return self._placement(self._cpu.source.model)

    def _check(self, result: Runnable, trial: Trial, wanted: Outputs | str, allowed: Tolerance) -> Check:
        runtime, on_cpu = self.runtime, self._cpu.known_outputs(trial)
        verdict = partial(Check, trial.subject, runtime.name)
        try:
            got = self._cpu.run(result, trial, runtime)
        except LimitError as error:
            return Check.left_out(trial.subject, runtime.name, error)
        if isinstance(wanted, str):
            if not on_cpu or isinstance(got, str):
                return verdict("inconclusive", wanted)
            # A rewrite may be what makes the model run here. The CPU's outputs then stand in.
            check = self._against_cpu(trial, got, allowed)
            check = replace(check, detail=f"{check.detail} ({wanted})")
            if check.status != "failed":
                return check
            return unblamed(check) if self._is_implausible(trial, got) else replace(check, status="inconclusive")
        if isinstance(got, str):
            status: Status = "inconclusive" if runtime.lacks_ops else "failed"
            return verdict(status, f"the source runs and the result does not: {got}")
        if runtime.is_requested:
            took_ops = self._before is not None and self._before.delegated > 0
            if not took_ops or any(distance(wanted, outputs, allowed) > allowed.limit for outputs in on_cpu):
                allowed = allowed._replace(limit=max(allowed.limit, HALF_PRECISION))
        return judge(trial, runtime, wanted, got, allowed, lambda: on_cpu)

    def _run_source(self, trial: Trial) -> Outputs | str:
        outputs = self._cpu.outputs(trial, self.runtime) if trial.calls else "no inputs can be made for it"
        if isinstance(outputs, str):
            return outputs
        if self._is_implausible(trial, outputs):
            off = min(distance(each, outputs, PLAUSIBLE) for each in self._cpu.known_outputs(trial))
            why = f"the source's own outputs are {off:.2g} of their size from the CPU's"
            if self.runtime.is_requested:
                raise VerificationError(f"{self.runtime.name} is wrong before any rewrite: {why}")
            return why
        return outputs

    def _against_cpu(self, trial: Trial, got: Outputs, allowed: Tolerance) -> Check:
        on_cpu = self._cpu.known_outputs(trial)
        check = judge(trial, self.runtime, on_cpu[0], got, allowed, lambda: on_cpu)
        return replace(check, detail=f"against the CPU's, {check.detail}")

    def _is_implausible(self, trial: Trial, got: Outputs) -> bool:
        on_cpu = self._cpu.known_outputs(trial)
        return {judge(trial, self.runtime, each, got, PLAUSIBLE, lambda: on_cpu).status for each in on_cpu} == {
            "failed"
        }

    def _placement(self, model: Model) -> Placement | None:
        calls = self._cpu.trials[0].calls
        if self._absence or not calls:
            return None
        try:
            return self._cpu.runnable(model).place(self.runtime, calls[0])
        except (LimitError, RunError):
            return None  # the checks say why
