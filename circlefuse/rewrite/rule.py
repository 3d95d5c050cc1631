"""A rule is a pure function from an op to an equivalent expression."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import partial
from types import UnionType
from typing import Any, TypeAlias, overload

from circlefuse.ir import Graph, Op, Tensor, Value

Replacement: TypeAlias = Value | Mapping[Tensor, Value]
"""What equals the root's result; or, for a rewrite with several roots, what equals each of theirs."""

Census: TypeAlias = frozenset[type[Op]]
"""The kinds of op that a graph holds. A fused or implied activation counts as a `Clamp`."""

RuleFunction: TypeAlias = Callable[..., Replacement]
"""Takes the root and a `Match`, and as keywords whatever its pass has planned."""
Guard: TypeAlias = Callable[[Any, Graph], object]
_Kinds: TypeAlias = type[Op] | tuple[type[Op], ...]


class Tag(Flag):
    """What sort of rewrite a rule makes. Targets and tuning choose rules by these, and name none."""

    NONE = 0
    TRADE_OFF = auto()
    """It trades one kind of work for another, so a measurement may overrule the target's costs."""
    FITS_KERNELS = auto()
    """It adds ops or work, for a saving that depends on the runtime's kernels."""
    FILLS_VECTORS = auto()
    """It spends arithmetic or memory on the shapes that XNNPACK's vector kernels are fast on."""
    MOVES_RESHAPES = auto()
    GROWS_FILE = auto()
    """A larger file is its price, and the rule bounds that itself."""
    REQUANTIZES = auto()
    """It drops a quantization step that hides in a kernel, where no tensor's type shows it."""
    HALF_PRECISION = auto()
    """It adds ops that keep values within the range of float16."""
    SAVES_MEMORY = auto()
    """It adds ops or work for a lower peak of memory, and its pass weighs the two."""
    WIDENS_INT16 = auto()
    """It computes int16 activations in float, which is the only way on a target that has no int16."""
    AVOIDS_GPU_FAULTS = auto()
    """It parts ops that a GPU takes one by one, and gets wrong together."""


@dataclass(frozen=True, eq=False)
class Rule:
    """A function from an op to an equivalent expression, with what the engine must know of it. `rule` makes one."""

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
    may_apply: Callable[[Census], bool] = lambda _: True
    """False spares the rule its turn on every op of a graph that lacks what it looks for."""
    when: Guard | None = None
    """A condition that `function` relies on and nearly every op fails: returning False is cheaper than declining."""
    tags: Tag = Tag.NONE
    effects: bool = False
    """The rule also sees a root that has an effect, and answers for that effect."""

    @property
    def formula(self) -> str:
        return self.doc.partition("\n")[0]


@overload
def rule(function: RuleFunction, /) -> Rule: ...
@overload
def rule(
    *,
    exact: bool = False,
    activation: bool = False,
    opt_in: bool = False,
    needs: _Kinds = Op,
    when: Guard | None = None,
    tags: Tag = Tag.NONE,
    effects: bool = False,
) -> Callable[[RuleFunction], Rule]: ...
def rule(
    function: RuleFunction | None = None,
    /,
    *,
    exact: bool = False,
    activation: bool = False,
    opt_in: bool = False,
    needs: _Kinds = Op,
    when: Guard | None = None,
    tags: Tag = Tag.NONE,
    effects: bool = False,
) -> Rule | Callable[[RuleFunction], Rule]:
    """Make a rule. The first parameter's type selects the roots; the docstring opens with the formula.

    The rule is not tried in a graph that has no op of the kinds it `needs`, nor on a root that fails `when`.
    """

    def declare(function: RuleFunction) -> Rule:
        name, doc = function.__name__, inspect.getdoc(function) or ""
        may_apply = partial(holds, needs)
        return Rule(name, doc, _roots(function), function, exact, activation, opt_in, may_apply, when, tags, effects)

    return declare if function is None else declare(function)


def holds(kinds: _Kinds, census: Census) -> bool:
    return any(issubclass(kind, kinds) for kind in census)


def follows(kinds: _Kinds | UnionType) -> Guard:
    """For `when`: an op of these kinds computes one of the root's operands."""

    def guard(op: Op, graph: Graph) -> bool:
        for producer in map(graph.producer, op.input_tensors):  # noqa: SIM110 - `any` takes twice as long
            if isinstance(producer, kinds):
                return True
        return False

    return guard


def _roots(function: RuleFunction) -> tuple[type[Op], ...]:
    parameters = [p.name for p in inspect.signature(function).parameters.values() if p.kind is not p.KEYWORD_ONLY]
    hint: Any = typing.get_type_hints(function).get(parameters[0]) if len(parameters) == 2 else None
    roots = typing.get_args(hint) or (hint,)
    if not all(isinstance(root, type) and issubclass(root, Op) for root in roots):
        raise TypeError(f"{function.__name__} must take an op, annotated with its class, and a Match")
    return roots
