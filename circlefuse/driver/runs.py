"""The part of `optimize` that runs models: verifying, tuning and measuring memory around the rewriting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from circlefuse.driver.hidden_faults import second_try
from circlefuse.driver.memory import arena_size, goal_for, require_fit, with_activations, without_growth
from circlefuse.driver.rewritten import Rewritten
from circlefuse.driver.sram import with_sram, within_sram
from circlefuse.driver.tuning import tuned
from circlefuse.errors import UsageError
from circlefuse.ir import Model
from circlefuse.measure import meter_for
from circlefuse.measure.tuning import Tuner
from circlefuse.passes.memory import with_goal
from circlefuse.rewrite import Journal, Settings, rewrite
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.vela import Vela
from circlefuse.runtimes.worker import Worker
from circlefuse.targets import Profile, as_profile
from circlefuse.verify.samples import Samples
from circlefuse.verify.validation import implied, requested
from circlefuse.verify.verifier import Verifier

_TUNING_SECONDS = 0.7  # for each model of a comparison


@dataclass(frozen=True)
class Runs:
    """These options are those of `optimize`. One that would be ignored is an error."""

    verify: bool = True
    verify_each: bool = False
    runtimes: Sequence[Runtime] = ()
    tune: bool = False
    max_memory: int | None = None
    progress: Callable[[str], None] | None = None
    minimize: str | None = None

    def __post_init__(self) -> None:
        if requested(self.runtimes) and not (self.verify or self.tune):
            raise UsageError(f"with --no-verify, nothing would run on {self.runtimes[0].name}")
        if self.verify_each and not self.verify:
            raise UsageError("give --verify-each or --no-verify, not both")
        if self.minimize not in (None, "memory"):
            raise UsageError(f"only memory can be minimized, not {self.minimize!r}")
        if self.minimize and self.tune:
            raise UsageError("give --minimize memory or --tune, which is for the least time, not both")

    def rewrite(self, source: Model, settings: Settings, samples: Samples | None) -> Rewritten:
        """With the memory that counts on the target: an NPU's SRAM, an arena, or else the live activations."""
        limit = self._memory_limit(as_profile(settings.target))
        has_goal = self.minimize is not None or limit is not None
        with Worker() as worker:
            settings = self._with_memory_goal(source, settings, limit, worker)
            target = as_profile(settings.target)
            runtimes = [*self.runtimes, *implied(target.runtime, source)]
            verifier = Verifier(source, worker, samples, self.verify_each, runtimes) if self.verify else None
            rewritten = partial(self._rewritten, source, samples, verifier, worker)
            if isinstance(target.meter, Vela):
                outcome = rewritten(settings)
                if has_goal or target.meter.options or (self.verify and not self.tune):
                    outcome = with_sram(source, outcome, target.meter, worker, has_goal)
            elif target.has_arena:
                size_of = partial(arena_size, runtime=target.runtime if self.verify else None, worker=worker)
                outcome = without_growth(source, settings, rewritten, partial(_unchanged, source, verifier), size_of)
            else:
                outcome = rewritten(settings)
                if stricter := second_try(source, outcome.model, settings):
                    outcome = rewritten(stricter)
                outcome = with_activations(source, outcome) if has_goal else outcome
        if limit is not None:
            require_fit(outcome, limit)
        return outcome

    def _memory_limit(self, target: Profile) -> int | None:
        """Tuning holds the limit against its own meter, which the memory pass knows only if that is the arena."""
        return self.max_memory if not self.tune or (target.has_arena and not self.runtimes) else None

    def _with_memory_goal(self, source: Model, settings: Settings, limit: int | None, worker: Worker) -> Settings:
        meter = as_profile(settings.target).meter
        if not isinstance(meter, Vela):
            return with_goal(settings, goal_for(source, self.minimize is not None, limit), self.progress)
        if (self.minimize is None and limit is None) or source._copy_only is not None:
            return settings
        return within_sram(source, settings, meter, limit, worker, self._show)

    def _rewritten(
        self, source: Model, samples: Samples | None, verifier: Verifier | None, worker: Worker, settings: Settings
    ) -> Rewritten:
        if source._copy_only is not None:
            return _unchanged(source, verifier)
        if self.tune:
            meter = meter_for(self.runtimes[0] if self.runtimes else settings.target, _TUNING_SECONDS, samples)
            tuner = Tuner(source, settings, meter, worker, self.max_memory, self._show)
            return Rewritten(*tuned(source, settings, verifier, tuner))
        return Rewritten(*verifier.rewrite(settings)) if verifier else Rewritten(*rewrite(source, settings))

    def _show(self, step: str) -> None:
        if self.progress:
            self.progress(step)


def _unchanged(source: Model, verifier: Verifier | None) -> Rewritten:
    return Rewritten(source, Journal(), verifier.unchanged() if verifier else None)
