"""`optimize` with `tune`: what to try, and what comes of it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from circlefuse.errors import UsageError
from circlefuse.formats import finished
from circlefuse.ir import Model
from circlefuse.measure import meter_for
from circlefuse.measure.tuning import Attempt, Tuner
from circlefuse.rewrite import Journal, Pipeline, Settings, rewrite
from circlefuse.rules.fusion import residual
from circlefuse.verify.outcome import Verification
from circlefuse.verify.runtimes import Runtime
from circlefuse.verify.samples import Samples
from circlefuse.verify.validation import Validator
from circlefuse.verify.worker import Worker

_SECONDS = 0.7  # for each model of a comparison


@dataclass(frozen=True)
class Tuning:
    measured_on: str
    method: str
    memory_name: str
    attempts: tuple[Attempt, ...]
    outcome: Attempt
    """The verified result against the input. If it is not kept, the input was given back."""

    def to_data(self) -> dict[str, Any]:
        def attempt(a: Attempt) -> dict[str, Any]:
            return asdict(a) | {"rules": list(a.rules), "ratio": a.ratio and a.ratio._asdict()}

        return asdict(self) | {"attempts": list(map(attempt, self.attempts)), "outcome": attempt(self.outcome)}


def check_options(verify: bool, tune: bool, max_memory: int | None, runtimes: Sequence[Runtime]) -> None:
    """Refuse an option that would be ignored."""
    if runtimes and not (verify or tune):
        raise UsageError(f"with --no-verify, nothing would run on {runtimes[0].name}")
    if max_memory is not None and not tune:
        raise UsageError("--max-memory needs --tune, which is what measures memory")


def tuned(
    source: Model,
    settings: Settings,
    validator: Validator | None,
    worker: Worker,
    runtimes: Sequence[Runtime],
    max_memory: int | None,
    inputs: Samples | None,
    progress: Callable[[str], None] | None,
) -> tuple[Model, Journal, Verification | None, Tuning]:
    """Rewrite with what measures best on the first of `runtimes`, or else on the target."""
    meter = meter_for(runtimes[0] if runtimes else settings.target.name, _SECONDS, inputs)
    tuner = Tuner(source, settings, meter, worker, max_memory, progress or (lambda _: None))
    settings = tuner.search(_doubtful(settings.pipeline))
    result, journal, verification = validator.rewrite(settings) if validator else (*rewrite(source, settings), None)
    # Verification may have declined some rewrites, and the search favours what was lucky. So measure afresh.
    verdict = tuner.confirm(finished(result)[0] if journal.changed else source)
    outcome = Attempt((), "by cost", len(journal.patches), *verdict)
    if not verdict.wins:
        tuner.require_source_fits(verdict.reason)
        result, journal = source, Journal()
        verification = validator.unchanged() if validator else None
    tuning = Tuning(meter.name, meter.method, meter.memory_name, tuple(tuner.attempts), outcome)
    return result, journal, verification, tuning


def _doubtful(pipeline: Pipeline) -> list[str]:
    """The rules that trade one kind of work for another, in the order in which they run."""
    names = (
        rule.name
        for stage in pipeline.stages
        for rule in stage.rules
        if stage.name == "lower" or rule in (residual.fuse_identity_branch, residual.fuse_parallel_convs)
    )
    return list(dict.fromkeys(names))
