"""Comparing two models on LiteRT's CPU kernels."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile

from circlefuse.errors import LimitError
from circlefuse.ir import Model
from circlefuse.limits import current_limits
from circlefuse.runtimes.litert import BUILTIN, XNNPACK
from circlefuse.runtimes.runnable import Runnable, defined_ops
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify import probes
from circlefuse.verify.definition import miscomputed_op, with_float_weights
from circlefuse.verify.outcome import Check
from circlefuse.verify.probes import Style, Values
from circlefuse.verify.samples import Samples, sample_trial
from circlefuse.verify.tolerance import INTEGER_WEIGHTS, REQUANTIZED, Tolerance
from circlefuse.verify.trials import CONSTANT, Outputs, Trial, by_output, distance, judge, outputs_of

_CPU_RUNTIMES = (BUILTIN, XNNPACK)

_FLOAT_WEIGHTS = "float32 copies of its weights"
_FURTHER = tuple(values for values in Values if values is not Values.NORMAL)
_FURTHER_SHARE = 1 / 20  # further probes run only where the first one took less than this share of the time limit


class Baseline:
    """What a source model computes, to hold any number of results against. Each run is made once, when needed."""

    def __init__(
        self,
        source: Model,
        worker: Worker,
        runtimes: Sequence[Runtime] = _CPU_RUNTIMES,
        samples: Samples | None = None,
        styles: Sequence[Style] = probes.STORED_SHAPES,
        further: Sequence[Values] = _FURTHER,
        name: str = "source",
    ) -> None:
        """The fastest of `runtimes` comes last. `name` keeps apart the files of baselines that share a worker."""
        self.source = Runnable(source, name, worker)
        self.runtimes = runtimes
        self._worker, self._samples, self._name = worker, samples, name
        self._styles, self._further = styles, further
        self._outputs: dict[tuple[Trial, Runtime], Outputs | str] = {}
        self._seconds: dict[Runtime, float] = {}
        self._left_out: dict[Runtime, str] = {}
        self._was_stopped = False
        """A runtime that took one trial passed a limit on another, so larger ones are not worth trying."""
        self._style: Style | None = None
        self._result: Runnable | None = None

    @cached_property
    def trials(self) -> list[Trial]:
        """Those that every runtime makes: on the user's samples or the first probe, and at other sizes."""
        model = self.source.model
        trials = [] if self._samples is None else [sample_trial(model, self._samples)]
        if self._samples is not None and [signature.subgraph for signature in model.signatures] in ([], [0]):
            return trials
        try:
            self._style, first = probes.first_that_runs(model, self._styles, partial(self._tried, "the model"))
        except RunError as error:
            refused = Trial("the model", [])
            with contextlib.suppress(RunError):  # a further runtime may take it
                refused = self._probe("the model", self._styles[0])
            self._outputs |= {(refused, runtime): str(error) for runtime in self.runtimes}
            return [*trials, refused]
        trials.append(first)
        if self._samples is None and self.known_outputs(first):  # which runtimes are too slow shows on the first
            styles = takewhile(lambda _: not self._was_stopped, probes.other_shapes(self._style))
            resized = partial(self._tried, "the model at other sizes")
            with contextlib.suppress(RunError):
                trials.append(probes.first_that_runs(model, styles, resized, unlike=self._style)[1])
        return trials

    @cached_property
    def _further_trials(self) -> list[Trial]:
        """The other probes, which one runtime makes."""
        first = self.trials[0]
        styles = [self._style._replace(values=values) for values in self._further] if self._style else []
        return [trial for style in styles if (trial := self._probe(first.subject, style, first)).calls]

    def outputs(self, trial: Trial, runtime: Runtime) -> Outputs | str:
        """The source's outputs, or why there are none."""
        if (trial, runtime) not in self._outputs:
            self._outputs[trial, runtime] = self._left_out.get(runtime) or self._run_source(trial, runtime)
        return self._outputs[trial, runtime]

    def runnable(self, model: Model) -> Runnable:
        """The source or a result, which is written once for all runtimes. Only the latest result keeps its files."""
        if model is self.source.model:
            return self.source
        if self._result is None or self._result.model is not model:
            self._result = Runnable(model, f"result-of-{self._name}", self._worker)
        return self._result

    def run(self, model: Runnable, trial: Trial, runtime: Runtime) -> Outputs | str:
        """The outputs of the source or of a result, or why it does not run."""
        try:
            runs = model.run(runtime, trial.calls)
        except RunError as error:
            return str(error)
        return by_output((outputs_of(self.source.model, call) for call in trial.calls), runs)

    def known_outputs(self, trial: Trial) -> list[Outputs]:
        """The source's outputs on each runtime that takes it."""
        every = (self.outputs(trial, runtime) for runtime in self.runtimes)
        return [outputs for outputs in every if not isinstance(outputs, str)]

    def all_outputs(self) -> Iterator[Outputs]:
        """The source's outputs in each trial that has been made."""
        return (outputs for outputs in self._outputs.values() if not isinstance(outputs, str))

    def compare(self, result: Model, allowed: Tolerance, by_definition: Tolerance | None = None) -> list[Check]:
        """One check for each of `trials` on each runtime, and for hybrid ops one more with float weights."""
        runnable = self.runnable(result)
        checks = [self._check(runnable, trial, runtime, allowed) for trial in self.trials for runtime in self.runtimes]
        if self._samples is None and not any(check.status == "failed" for check in checks):
            checks = self._with_further_trials(checks, runnable, allowed)
        if not any(check.status == "failed" for check in checks):
            checks += self._with_float_weights(result, by_definition or allowed)
        if self._samples is None and self._style and len(self.trials) < 2 and probes.has_dynamic_inputs(result):
            checks.append(Check("its dynamic dimensions", "", "inconclusive", "the source ran at no other size"))
        if kinds := " and ".join(sorted({*defined_ops(self.source.model), *defined_ops(result)})):
            note = f", with {kinds} evaluated from the definition"
            return [replace(c, detail=c.detail + note) if c.status == "passed" else c for c in checks]
        return checks

    @cached_property
    def _definition(self) -> "Baseline | None":
        """The source with float weights in its hybrid ops, if it has any and there is the time."""
        fastest = self.runtimes[-1]
        model = with_float_weights(self.source.model) if self._has_time(fastest) else None
        if model is None or model is self.source.model:
            return None
        name = f"float-{self._name}"
        return Baseline(model, self._worker, [fastest], self._samples, self._styles, self._further, name)

    def _with_float_weights(self, result: Model, allowed: Tolerance) -> list[Check]:
        if self._definition is None or (defined := with_float_weights(result)) is None:
            return []
        checks = []
        with contextlib.suppress(LimitError):  # the checks on the real kernels stand without these
            checks = self._definition.compare(defined, allowed)
        return [replace(check, runtime=_FLOAT_WEIGHTS) for check in checks if check.status != "inconclusive"]

    def _run_source(self, trial: Trial, runtime: Runtime) -> Outputs | str:
        """Only the first run of all must keep to the limits. A runtime whose own first run does not is left out."""
        start = time.monotonic()
        try:
            outputs = self.run(self.source, trial, runtime)
        except LimitError as error:
            if not self._outputs:
                raise
            why, self._was_stopped = f"left out, since {error}", runtime in self._seconds
            return why if self._was_stopped else self._left_out.setdefault(runtime, why)
        self._seconds[runtime] = max(self._seconds.get(runtime, 0), time.monotonic() - start)
        return f"the source does not run: {outputs}" if isinstance(outputs, str) else outputs

    def _has_time(self, runtime: Runtime) -> bool:
        return self._seconds.get(runtime, 0) < current_limits().time * _FURTHER_SHARE

    def _probe(self, subject: str, style: Style, usual: Trial | None = None) -> Trial:
        model = self.source.model
        calls = probes.probe_calls(model, style, probes.rounds_for(model, style))
        return Trial(subject, calls, style.values.value, usual)

    def _tried(self, subject: str, style: Style) -> tuple[Style, Trial]:
        """Raises RunError unless some runtime takes the probe."""
        trial = self._probe(subject, style)
        for runtime in reversed(self.runtimes):
            if not isinstance(outputs := self.outputs(trial, runtime), str):
                return style, trial
        raise RunError(outputs)

    def _with_further_trials(self, checks: list[Check], result: Runnable, allowed: Tolerance) -> list[Check]:
        """Extend the check of one runtime that has the time: the first, or for a large model the fastest."""
        is_large = self._style is not None and not probes.spare_rounds(self.source.model, self._style)
        for place, runtime in sorted(enumerate(self.runtimes), reverse=is_large):
            check = checks[place]
            if (check.status == "passed" or check.detail == CONSTANT) and not check.warning and self._has_time(runtime):
                return [*checks[:place], self._extended(check, result, runtime, allowed), *checks[place + 1 :]]
        if all(map(self._has_time, self.runtimes)):
            return checks
        why = f"only {self.trials[0].inputs} fits the time; --limit time=SECONDS allows more"
        return [*checks, Check("other kinds of input", "", "inconclusive", why)]

    def _extended(self, first: Check, result: Runnable, runtime: Runtime, allowed: Tolerance) -> Check:
        """The worst of all probes. One that the source refuses, or is ill-conditioned on, counts for nothing."""
        checks = [first]
        for trial in self._further_trials:
            checks.append(self._check(result, trial, runtime, allowed))
            if checks[-1].status == "failed":
                return checks[-1]
        if not (passed := [check for check in checks if check.status == "passed"]):
            return first
        worst = max(passed, key=lambda check: (check.error or 0) / (check.allowed or 1))
        return replace(worst, probes=tuple(probe for check in passed for probe in check.probes))

    def _check(self, result: Runnable, trial: Trial, runtime: Runtime, allowed: Tolerance) -> Check:
        wanted = self.outputs(trial, runtime)
        if isinstance(wanted, str):
            return Check(trial.subject, runtime.name, "inconclusive", wanted)
        try:
            check = self._judged(result, trial, runtime, wanted, allowed)
        except LimitError as error:
            return Check.left_out(trial.subject, runtime.name, error)
        return replace(check, probes=(trial.inputs,) if trial.inputs else ())

    def _judged(self, result: Runnable, trial: Trial, runtime: Runtime, wanted: Outputs, allowed: Tolerance) -> Check:
        got = self.run(result, trial, runtime)
        if isinstance(got, str):
            return Check(trial.subject, runtime.name, "failed", f"the source runs and the result does not: {got}")
        if trial.usual is None and (check := self._against_definition(trial, runtime, wanted, got)):
            return check
        usual = None if trial.usual is None else self.outputs(trial.usual, runtime)
        assert not isinstance(usual, str)
        check = judge(trial, runtime, wanted, got, allowed, partial(self._alternatives, trial, runtime, allowed), usual)
        if check.status == "failed":
            again = self.run(self.source, trial, runtime)
            if isinstance(again, str) or judge(trial, runtime, wanted, again, allowed).status == "failed":
                return Check(trial.subject, runtime.name, "inconclusive", "its outputs differ from run to run")
        return check

    def _alternatives(self, trial: Trial, runtime: Runtime, allowed: Tolerance) -> Iterator[Outputs]:
        """What the source gives on inputs that differ by rounding, and then on the other kernels."""
        if not isinstance(nudged := self.run(self.source, trial.nudged(allowed), runtime), str):
            yield nudged
        yield from self.known_outputs(trial)

    def _against_definition(self, trial: Trial, runtime: Runtime, wanted: Outputs, got: Outputs) -> Check | None:
        """The check for a source that the runtime computes wrongly; None for any other."""
        if self._definition is None or isinstance(defined := self._definition.outputs(trial, self.runtimes[-1]), str):
            return None
        is_off = distance(defined, wanted, INTEGER_WEIGHTS, finite_only=True) > INTEGER_WEIGHTS.limit
        if not is_off or (op := miscomputed_op(self.source.model, runtime, self._worker)) is None:
            return None
        warning = f"The source is at risk: LiteRT computes its {op.kind} {op.name!r} wrongly with integer weights."
        check = judge(trial, runtime, defined, got, REQUANTIZED)
        if check.status == "passed":
            return replace(check, detail=f"against its ops' definitions, {check.detail}", warning=warning)
        detail = f"the source is computed wrongly; against its ops' definitions, {check.detail}"
        return Check(trial.subject, runtime.name, "inconclusive", detail, warning=warning)
