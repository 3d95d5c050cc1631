"""Whether a model can ship on a target."""

from collections.abc import Iterable, Mapping
from typing import Any

from circlefuse.api.arguments import TargetLike, release_named, require_count, target_of
from circlefuse.api.files import ModelLike, load
from circlefuse.driver.budgets import checked
from circlefuse.errors import UsageError
from circlefuse.runtimes.compiler import Compiler


def check(
    model: ModelLike,
    *,
    target: TargetLike = "portable",
    max_size: int | None = None,
    max_memory: int | None = None,
    max_fallbacks: int | None = None,
    max_cycles: int | None = None,
    vela_options: Mapping[str, str] | None = None,
    without_ops: Iterable[str] = (),
    runtime_version: str | None = None,
) -> dict[str, Any]:
    """Whether a model runs on a target and keeps within budgets, in the format of schema/check.schema.json."""
    release = release_named(runtime_version)
    chosen = target_of(target, without_ops, vela_options, release)
    given = {"size": max_size, "memory": max_memory, "fallbacks": max_fallbacks, "cycles": max_cycles}
    budgets = {name: most for name, most in given.items() if most is not None}
    for name, most in budgets.items():
        require_count(f"max_{name}", most, {"fallbacks": "ops", "cycles": "cycles"}.get(name, "bytes"))
    if "cycles" in budgets and not isinstance(chosen.meter, Compiler):
        raise UsageError(f"--max-cycles is for an Ethos-U target, since nothing counts cycles for {chosen.name}")
    return checked(load(model), chosen, release, budgets)
