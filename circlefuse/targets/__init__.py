"""What each runtime supports, and what an op costs there."""

from circlefuse.errors import UsageError
from circlefuse.targets.portable import CIRCLE, PORTABLE
from circlefuse.targets.profile import Profile

__all__ = ["TARGETS", "Profile", "target_named"]

TARGETS: dict[str, Profile] = {target.name: target for target in (PORTABLE, CIRCLE)}


def target_named(name: str) -> Profile:
    if name.lower() not in TARGETS:
        raise UsageError(f"there is no target named {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name.lower()]
