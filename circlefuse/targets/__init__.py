"""What each runtime supports, and what an op costs there."""

from circlefuse.errors import UsageError
from circlefuse.rewrite import Target
from circlefuse.targets.portable import Portable

TARGETS: dict[str, Target] = {target.name: target for target in (Portable(),)}


def target_named(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise UsageError(f"there is no target named {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name.lower()]
