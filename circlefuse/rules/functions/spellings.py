"""Sub-patterns for what exporters write in several ways."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from math import isfinite
from typing import Annotated, NamedTuple

import numpy as np

from circlefuse.ir import FLOAT32, Array, Const, Decline, Op, Value
from circlefuse.ops import Activation, Div, Maximum, Minimum, Mul, Neg, Pow, Relu, Sqrt, Square, activation_of
from circlefuse.rewrite.pattern_constants import rounding_error, scalar_operand
from circlefuse.rewrite.pattern_matchers import Matcher, Parameter, Site, State, compiled, match_all
from circlefuse.rewrite.patterns import either, lit, where
from circlefuse.rules.functions.polynomials import Expansion, Polynomial, Terms

Real = Annotated[Value, where(lambda x: x.type.is_real)]
Float = Annotated[Value, where(lambda x: x.type.dtype is FLOAT32, "it is formed only in float32")]

SIX_DIGITS = 4e-6
"""How nearly right a factor of the result must be, since such errors add up over the layers."""
_FIVE_DIGITS = 2e-5  # people write √2 as 1.4142; a gate hardly feels it

_LONGEST_PRODUCT = 5  # in ops


class Factor(NamedTuple):
    """A product of scalar constants, and the relative error that their storage may have added."""

    value: float = 1.0
    rounding: float = 0.0

    def times(self, value: float, rounding: float = 0.0) -> "Factor":
        return Factor(self.value * value, self.rounding + rounding)

    def is_about(self, number: float) -> bool:
        return abs(self.value - number) <= (self.rounding + SIX_DIGITS) * abs(number)

    def applied_to(self, x: Value) -> Value:
        return x if self.is_about(1) else Mul(x, Const(self.value))


def compact(numbers: Array) -> Array:
    """Without the leading axes along which they repeat."""
    while numbers.ndim and (numbers == numbers[:1]).all():
        numbers = numbers[0]
    return np.asarray(numbers)


def square(x: Value) -> Value:
    return either(Mul(x, x), Square(x), Pow(x, lit(2)))


def square_root(x: Value) -> Value:
    return either(Sqrt(x), Pow(x, lit(0.5)))


def negated(x: Value) -> Value:
    return either(Neg(x), Mul(x, lit(-1)))


def clipped(x: Value, high: float) -> Value:
    """To [0, high], in two ops."""

    def positive(y: Value) -> Value:
        return either(Relu(y), Maximum(y, lit(0)))

    return either(Minimum(positive(x), lit(high)), positive(Minimum(x, lit(high))))


def product(scale: Factor, *factors: Value) -> Value:
    """The factors and any scalar constants, multiplied in any order. The parameter `scale` gets the constants."""
    assert isinstance(scale, Parameter)
    return _Product(scale.name, children=[compiled(factor) for factor in factors])


def polynomial(x: Value, terms: Terms) -> Value:
    """Any arithmetic that comes to this polynomial in `x`, a parameter that the pattern has met before."""
    assert isinstance(x, Parameter)
    return _Polynomial(x.name, terms)


_Factoring = tuple[list[Site], Factor, State]


@dataclass(eq=False)
class _Product(Matcher):
    scale: str

    def matches(self, site: Site, state: State) -> Iterator[State]:
        for sites, scale, taken in self._factorings(site, state, len(state.taken) + _LONGEST_PRODUCT):
            if len(sites) == len(self.children):
                for bound in taken.binding(self.scale, scale):
                    for order in permutations(sites):
                        yield from match_all(self.children, order, bound)

    def _factorings(self, site: Site, state: State, most_taken: int) -> Iterator[_Factoring]:
        """Each way to see a value as a product, those that take the most ops first."""
        value = site.value
        if isinstance(value, Const):
            if (number := scalar_operand(value, site.reader)) and isfinite(number):
                yield [], Factor(number, rounding_error(value, number)), state
            return
        op = state.m.peek(value, (Mul, Div))
        is_open = op is not None and (site.reader is None or site.unclamped or activation_of(op) is Activation.NONE)
        if op is not None and is_open and len(state.taken) < most_taken:
            for left, scale, partly in self._factorings(Site(op.a, op), state.taking(op, site), most_taken):
                for right, (number, rounding), whole in self._factorings(Site(op.b, op), partly, most_taken):
                    if len(left + right) <= len(self.children) and not (right and isinstance(op, Div)):
                        yield left + right, scale.times(number if isinstance(op, Mul) else 1 / number, rounding), whole
        yield [site], Factor(), state

    @property
    def roots(self) -> tuple[type[Op], ...]:
        return Mul, Div

    def parameters(self, *, always: bool) -> set[str]:
        return super().parameters(always=always) | {self.scale}


@dataclass(eq=False)
class _Polynomial(Matcher):
    variable: str
    terms: Terms

    def matches(self, site: Site, state: State) -> Iterator[State]:
        x, op = state.bound[self.variable], state.m.peek(site.value, Op)
        if op is None or site.value is x:
            return
        expansion = Expansion(state.m, {x: Polynomial({"x": 1})})
        try:
            found = expansion.result_of(op)
        except Decline:
            return
        if found.is_close(self.terms, expansion.rounding + _FIVE_DIGITS):
            state = state.taking(op, site)
            for inner in expansion.ops:
                state = state.taking(inner, Site(inner.outputs[0], unclamped=True))  # the expansion has seen to it
            yield state
