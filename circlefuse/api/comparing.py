"""Comparing any two models."""

from circlefuse.api.files import ModelLike, load
from circlefuse.verify.models import Baseline
from circlefuse.verify.outcome import Verification
from circlefuse.verify.samples import Samples
from circlefuse.verify.verifier import CPU_RUNTIMES, allowed_between
from circlefuse.verify.worker import Worker


def compare(
    source: ModelLike, result: ModelLike, *, inputs: Samples | None = None, requantize: bool = False
) -> Verification:
    """Run both on the same inputs. With `requantize`, quantized outputs need only be close."""
    before, after = load(source), load(result)
    with Worker() as worker:
        baseline = Baseline(before, worker, CPU_RUNTIMES, inputs)
        return Verification(tuple(baseline.compare(after, allowed_between(before, after, requantize))))
