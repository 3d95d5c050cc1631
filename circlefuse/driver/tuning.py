"""`optimize` with `tune`: what to try, and what comes of it."""

from dataclasses import asdict, dataclass
from typing import Any

from circlefuse.formats import finished
from circlefuse.ir import Model
from circlefuse.measure.tuning import Attempt, Tuner
from circlefuse.rewrite import Journal, Settings, Tag, rewrite
from circlefuse.verify.outcome import Verification
from circlefuse.verify.verifier import Verifier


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


def tuned(
    source: Model, settings: Settings, verifier: Verifier | None, tuner: Tuner
) -> tuple[Model, Journal, Verification | None, Tuning]:
    """Rewrite with what measures best, and give the source back if even that is slower."""
    settings = tuner.search([rule.name for rule in settings.pipeline.rules if Tag.TRADE_OFF in rule.tags])
    result, journal, verification = verifier.rewrite(settings) if verifier else (*rewrite(source, settings), None)
    # Verification may have declined some rewrites, and the search favours what was lucky. So measure afresh.
    verdict = tuner.confirm(finished(result)[0] if journal.changed else source)
    outcome = Attempt((), "by cost", len(journal.patches), *verdict)
    if not verdict.wins:
        tuner.require_source_fits(verdict.reason)
        result, journal = source, Journal()
        verification = verifier.unchanged() if verifier else None
    meter = tuner.meter
    tuning = Tuning(meter.name, meter.method, meter.memory_name, tuple(tuner.attempts), outcome)
    return result, journal, verification, tuning
