"""A rule is a pure function from an op to an equivalent expression."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

from circlefuse.ir import Op, Tensor, Value
from circlefuse.rewrite.match import Match

Replacement: TypeAlias = Value | Mapping[Tensor, Value]
"""What equals the root's result; or, for a rewrite with several roots, what equals each of theirs."""

RuleFunction: TypeAlias = Callable[[Any, Match], Replacement]


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    doc: str
    roots: tuple[type[Op], ...]
    function: RuleFunction
    exact: bool = False
    """The result is the same bit for bit. A rule for which that depends sets `m.exact`."""
    activation: bool = False
    """The rule sees the root's fused activation and answers for it. Otherwise the engine does."""
    opt_in: bool = False
    """The rule runs only when asked for."""

    @property
    def formula(self) -> str:
        return self.doc.partition("\n")[0]


@overload
def rule(function: RuleFunction, /) -> Rule: ...
@overload
def rule(*, exact: bool = False, activation: bool = False, opt_in: bool = False) -> Callable[[RuleFunction], Rule]: ...
def rule(
    function: RuleFunction | None = None, /, *, exact: bool = False, activation: bool = False, opt_in: bool = False
) -> Rule | Callable[[RuleFunction], Rule]:
    """Make a rule. The first parameter's type selects the roots; the docstring opens with the formula."""

    def declare(function: RuleFunction) -> Rule:
        doc = inspect.getdoc(function) or ""
        return Rule(function.__name__, doc, _roots(function), function, exact, activation, opt_in)

    return declare if function is None else declare(function)


def _roots(function: RuleFunction) -> tuple[type[Op], ...]:
    parameters = list(inspect.signature(function).parameters)
    hint: Any = typing.get_type_hints(function).get(parameters[0]) if len(parameters) == 2 else None
    roots = typing.get_args(hint) or (hint,)
    if not all(isinstance(root, type) and issubclass(root, Op) for root in roots):
        raise TypeError(f"{function.__name__} must take an op, annotated with its class, and a Match")
    return roots
