"""Arguments that may be given in more than one form."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TypeAlias, TypeVar, cast

from circlefuse.errors import UsageError
from circlefuse.formats.dialect import CIRCLE, TFLITE
from circlefuse.formats.files import StrPath
from circlefuse.ops.releases import OLDEST, Release, spelled
from circlefuse.plugins.targets import is_target_file, load_target
from circlefuse.rewrite import Target
from circlefuse.targets import Profile, as_profile, limits, target_named
from circlefuse.targets.ethos_u import with_vela_options

TargetLike: TypeAlias = StrPath | Target
"""A built-in target's name, the path of a Python file that defines a target, or the target itself."""

_T = TypeVar("_T")


def listed(values: Iterable[_T]) -> list[_T]:
    """One value stands for a list of it. Above all, a name or a path is never taken letter by letter."""
    is_one = isinstance(values, str | bytes) or not isinstance(values, Iterable)
    return [cast(_T, values)] if is_one else list(values)


def target_of(
    target: TargetLike,
    without_ops: Iterable[str] = (),
    vela_options: Mapping[str, str] | None = None,
    release: Release | None = None,
) -> Profile:
    """The target, narrowed by its options. The ops that `release` of LiteRT cannot run count as unsupported."""
    chosen = with_vela_options(_profile_of(target), vela_options)
    if kinds := [_kind_named(name) for name in listed(without_ops)]:
        chosen = chosen.refusing(limits.without_ops(*kinds))
    return chosen if release is None else chosen.refusing(limits.up_to_release(*release))


def release_named(version: str | None) -> Release | None:
    """Its major and minor number. A float is refused, since 2.10 would be 2.1."""
    if version is None:
        return None
    found = isinstance(version, str) and re.fullmatch(r"(\d{1,4})\.(\d{1,4})(\.\d+)?", version)
    if not found:
        raise UsageError(f"a runtime version is text such as '2.11' or '2.11.0', not {version!r}")
    release = int(found[1]), int(found[2])
    if release < OLDEST[:2]:
        raise UsageError(f"the first release of TensorFlow Lite was {spelled(OLDEST[:2])}, so there is no {version}")
    return release


def require_count(name: str, value: int | None, of: str) -> None:
    if not isinstance(value, int | None):
        raise UsageError(f"{name} is a whole number of {of}, not {value!r}")


def _kind_named(name: str) -> str:
    """Any code is taken for a custom op, since only the model knows which there are."""
    known = sorted({*TFLITE.names("BuiltinOperator").values(), *CIRCLE.names("BuiltinOperator").values()} - {"CUSTOM"})
    if name.upper() not in known and not name.upper().startswith("CUSTOM:"):
        nearest = get_close_matches(name.upper(), known, 3)
        hint = f"did you mean {' or '.join(nearest)}?" if nearest else "`circlefuse inspect` lists those of a model"
        raise UsageError(f"there is no kind of op named {name!r}; {hint}")
    return name


def _profile_of(target: TargetLike) -> Profile:
    if is_target_file(target):
        return load_target(target)
    if isinstance(target, str):
        return target_named(target)
    if not hasattr(target, "supports"):
        raise UsageError(f"a target is a name, the path of a Python file or a Target, not {type(target).__name__}")
    return as_profile(cast(Target, target))
