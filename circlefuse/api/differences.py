"""What differs between two models."""

from typing import Any

from circlefuse.api.arguments import TargetLike, target_of
from circlefuse.api.files import ModelLike, load
from circlefuse.driver.differences import differences
from circlefuse.errors import UsageError
from circlefuse.runtimes.runtime import Runtime
from circlefuse.verify.samples import Samples
from circlefuse.verify.validation import requested


def diff(
    a: ModelLike,
    b: ModelLike | None = None,
    *,
    values: bool = True,
    tolerance: float | None = None,
    inputs: Samples | None = None,
    on: Runtime | TargetLike | None = None,
) -> dict[str, Any]:
    """How two models differ in ops, size, interface and values, in the format of schema/diff.schema.json.

    `tolerance` is the error, relative to a layer's size, up to which it agrees. By default that
    follows from how the two store their numbers. `on` is a delegate, an accelerator or a target
    that runs B, while A stays on the CPU. B may then be left out, and is A.
    """
    if tolerance is not None and not tolerance >= 0:
        raise UsageError(f"the tolerance must be 0 or more, not {tolerance}")
    if b is None and on is None:
        raise UsageError("give a second model, or a delegate, an accelerator or a target to compare the CPU with")
    runtime = None if on is None else _runtime_of(on)
    if runtime and not values:
        raise UsageError(f"with --no-values, nothing would run on {runtime.name}")
    first = load(a)
    second = first if b is None else load(b)
    return differences(first, second, values, tolerance, inputs, runtime)


def _runtime_of(on: Runtime | TargetLike) -> Runtime:
    if isinstance(on, Runtime):
        return requested([on])[0]
    target = target_of(on)
    if target.runtime is None:
        raise UsageError(f"the {target.name} target has no runtime of its own to compare the CPU with")
    return _runtime_of(target.runtime)
