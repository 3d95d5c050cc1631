"""What each runtime supports, and what an op costs there."""

from dataclasses import replace

from circlefuse.errors import UsageError
from circlefuse.ir import Op
from circlefuse.rewrite import Target
from circlefuse.targets.circle import CIRCLE
from circlefuse.targets.ethos_u import ACCELERATORS, ETHOS_U55, ETHOS_U65, ETHOS_U85
from circlefuse.targets.gpu import GPU
from circlefuse.targets.limits import up_to_release, without_ops
from circlefuse.targets.litert import XNNPACK
from circlefuse.targets.portable import PORTABLE
from circlefuse.targets.profile import Profile
from circlefuse.targets.tflm import TFLM

__all__ = ["TARGETS", "Profile", "target_named", "up_to_release", "without_ops"]

TARGETS: dict[str, Profile] = {
    target.name: target for target in (PORTABLE, XNNPACK, GPU, TFLM, ETHOS_U55, ETHOS_U65, ETHOS_U85, CIRCLE)
}


def target_named(name: str) -> Profile:
    if target := TARGETS.get(name.lower()) or ACCELERATORS.get(name.lower()):
        return target
    sizes = [size for size in ACCELERATORS if name.lower().startswith(size.rpartition("-")[0])]
    raise UsageError(f"there is no target named {name!r}; choose from {', '.join(sizes or TARGETS)}")


def as_profile(target: Target) -> Profile:
    """A target that has only `name`, `supports` and `cost` gets the common gates, and a built-in namesake's runtime."""
    if isinstance(target, Profile):
        return target
    explain = getattr(target, "why_unsupported", lambda _: None)

    def limit(op: Op) -> str | None:
        return None if target.supports(op) else explain(op) or "the target gives no reason"

    plain = Profile(target.name, (limit,), lambda op: target.cost(op))  # looked up late, as `inspect` needs no cost
    namesake = TARGETS.get(target.name, plain)
    return replace(plain, runtime=namesake.runtime, meter=namesake.meter)
