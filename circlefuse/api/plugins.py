"""Users' own rules, from a Python file or from an installed package."""

import itertools
import os
import sys
import traceback
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from circlefuse.errors import UsageError
from circlefuse.rewrite import Rule
from circlefuse.rules import PIPELINE

ENTRY_POINT_GROUP = "circlefuse.rules"

_module_numbers = itertools.count()


def load_rules(path: str | os.PathLike[str]) -> list[Rule]:
    """Run a Python file, and return its `RULES`, or else every rule in it whose name has no leading underscore."""
    path = Path(path)
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the rules in {path}: {error.strerror}") from None
    module = ModuleType(f"_circlefuse_rules_{next(_module_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise UsageError(f"{path}{_line_of(error, path)}: {_described(error)}") from error
    return _rules_in(module, str(path))


def installed_rules() -> list[Rule]:
    """The rules behind each entry point, which may name a rule, a list of rules or a module."""
    rules: list[Rule] = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: (entry.name, entry.value)):
        source = f"the {ENTRY_POINT_GROUP} entry point {entry.name!r}" + (
            f" of {entry.dist.name}" if entry.dist else ""
        )
        try:
            loaded = entry.load()
        except (Exception, SystemExit) as error:
            raise UsageError(f"{source} does not load: {_described(error)}") from error
        rules += _rules_in(loaded, source)
    return list(dict.fromkeys(rules))


def _rules_in(holder: object, source: str) -> list[Rule]:
    if isinstance(holder, ModuleType):
        holder = holder.RULES if hasattr(holder, "RULES") else _public_rules(holder)
    rules = []
    for rule in holder if isinstance(holder, Iterable) else [holder]:
        if not isinstance(rule, Rule):
            raise UsageError(f"{source} gives a {type(rule).__name__} where a rule should be")
        rules.append(rule)
    if not rules:
        raise UsageError(f"{source} defines no rule; make one with @rule, or with @pattern and its .replace")
    return list(dict.fromkeys(rules))


def _public_rules(module: ModuleType) -> list[Rule]:
    """A built-in rule that the module has only imported is not one of its own."""
    public = (value for name, value in vars(module).items() if not name.startswith("_"))
    return [value for value in public if isinstance(value, Rule) and value not in PIPELINE.rules]


def _line_of(error: BaseException, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    if isinstance(error, SyntaxError) and not lines:
        lines = [error.lineno]
    return f", line {lines[-1]}" if lines and lines[-1] else ""


def _described(error: BaseException) -> str:
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return " ".join(f"{type(error).__name__}: {message}".split())
