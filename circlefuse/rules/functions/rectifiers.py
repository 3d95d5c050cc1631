"""PRELU and LEAKY_RELU. Their spellings are many, but each is a line through zero with one kink there."""

from contextlib import suppress
from typing import NamedTuple, get_args

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import effective_activation, value_range
from circlefuse.ir import Array, Const, Decline, Op, Value, require
from circlefuse.ir.types import broadcast_shapes
from circlefuse.ops import Activation
from circlefuse.rewrite import Match, rule
from circlefuse.rewrite.match import first_computed_operand
from circlefuse.rewrite.pattern_constants import rounding_error
from circlefuse.rules.common.affine import split_constant
from circlefuse.rules.common.reshaping import PORTABLE_RANK
from circlefuse.rules.functions.spellings import SIX_DIGITS, compact

_LONGEST_PATH = 7

_Join = ops.Add | ops.Sub | ops.Maximum | ops.Minimum | ops.Select | ops.SelectV2
_STEPS: tuple[type[Op], ...] = (
    *get_args(_Join), ops.Mul, ops.Div, ops.Neg, ops.Abs, ops.Relu, ops.Quantize,
    ops.Greater, ops.GreaterEqual, ops.Less, ops.LessEqual,
)  # fmt: skip


@rule(needs=(ops.Clamp, ops.Abs, ops.Maximum, ops.Minimum, ops.Select, ops.SelectV2))
def fuse_prelu(op: _Join, m: Match) -> Value:
    """relu(x) − α·relu(−x)  ⇒  prelu(x, α)

    Also relu(x) + α·(x − |x|)/2, max(x, 0) + α·min(x, 0), max(x, α·x), a SELECT on the sign of x, and
    any other mix of those ops. A single α gives LEAKY_RELU. where(x > 0, x, 0) is RELU only if x is known to be finite.
    """
    x, slopes, walk = _kinked_line(op, m)
    for step in walk.ops:
        m.absorb(step.outputs[0], Op, activation=True)
    above, below = np.broadcast_arrays(*slopes)
    require((above != below).any() and above.all() and np.isfinite([above, below]).all())
    require(not walk.selects_zero or value_range(x, m.graph).is_finite, "the SELECT may be there to clean out NaN")
    if np.allclose(above, 1, rtol=walk.rounding + SIX_DIGITS, atol=0):
        return _rectified(x, below)
    return ops.Mul(_rectified(x, below / above), Const(compact(above)))


class _Slopes(NamedTuple):
    """A function that is `above`·x where x > 0, and `below`·x where x < 0."""

    above: Array
    below: Array

    def times(self, factor: Array | float) -> "_Slopes":
        return _Slopes(self.above * factor, self.below * factor)

    def plus(self, other: "_Slopes") -> "_Slopes":
        return _Slopes(self.above + other.above, self.below + other.below)

    def maximum(self, other: "_Slopes") -> "_Slopes":
        return _Slopes(np.maximum(self.above, other.above), np.minimum(self.below, other.below))


_ZERO, _IDENTITY = _Slopes(np.zeros(()), np.zeros(())), _Slopes(np.ones(()), np.ones(()))


def _kinked_line(op: Op, m: Match) -> "tuple[Value, _Slopes, _Walk]":
    """Every path back from `op` must end in x, so x is the nearest value on one path for which they do."""
    for step in (op, *m.path(first_computed_operand(op), _STEPS, longest=_LONGEST_PATH - 1)):
        x = first_computed_operand(step)
        if x is not None and x.type.is_real and x.type.shape == op.type.shape and len(m.readers(x)) > 1:
            with suppress(Decline):
                walk = _Walk(x, m)
                return x, walk.result_of(op), walk
    raise Decline


class _Walk:
    """Finds the slopes of values as functions of `x`. Declines at any that is no such function."""

    def __init__(self, x: Value, m: Match) -> None:
        self.ops: list[Op] = []
        self.rounding = 0.0
        self.selects_zero = False
        """A SELECT has a constant choice, which it may take for a NaN."""
        self._x = x
        self._m = m

    def result_of(self, op: Op) -> _Slopes:
        """The op's activation apart."""
        require(op.type.dtype is self._x.type.dtype)
        match op:
            case ops.Add():
                return self._slopes(op.a).plus(self._slopes(op.b))
            case ops.Sub():
                return self._slopes(op.a).plus(self._slopes(op.b).times(-1))
            case ops.Mul():
                y, factor = split_constant(op)
                return self._slopes(y).times(self._numbers(factor))
            case ops.Div():
                divisor = self._numbers(op.b)
                require(divisor.all())
                return self._slopes(op.a).times(1 / divisor)
            case ops.Neg():
                return self._slopes(op.x).times(-1)
            case ops.Quantize():
                return self._slopes(op.x)
            case ops.Relu():
                return self._slopes(op.x).maximum(_ZERO)
            case ops.Abs():
                slopes = self._slopes(op.x)
                return slopes.maximum(slopes.times(-1))
            case ops.Maximum() | ops.Minimum():
                require(op.a.type.quant == op.b.type.quant == op.type.quant)  # kernels compare what is stored
                sign = 1 if isinstance(op, ops.Maximum) else -1
                return self._slopes(op.a).times(sign).maximum(self._slopes(op.b).times(sign)).times(sign)
            case ops.Select() | ops.SelectV2():
                require(op.a.type.quant == op.b.type.quant == op.type.quant)
                (above, below), a, b = self._truth(op.condition), self._slopes(op.a), self._slopes(op.b)
                self.selects_zero |= isinstance(op.a, Const) or isinstance(op.b, Const)
                return _Slopes(np.where(above, a.above, b.above), np.where(below, a.below, b.below))
        raise Decline

    def _slopes(self, value: Value) -> _Slopes:
        if value is self._x:
            return _IDENTITY
        if isinstance(value, Const):
            require(not self._numbers(value).any())
            return _ZERO
        op = self._producer(value)
        slopes, activation = self.result_of(op), effective_activation(op, self._m.graph)
        require(activation in (Activation.NONE, Activation.RELU))
        return slopes if activation is Activation.NONE else slopes.maximum(_ZERO)

    def _truth(self, condition: Value) -> tuple[Array, Array]:
        """Whether it holds above zero, and below. At zero both choices are the same."""
        op = self._producer(condition)
        if not isinstance(op, ops.Greater | ops.GreaterEqual | ops.Less | ops.LessEqual):
            raise Decline
        larger, smaller = (op.a, op.b) if isinstance(op, ops.Greater | ops.GreaterEqual) else (op.b, op.a)
        above, below = self._slopes(larger).plus(self._slopes(smaller).times(-1))
        require(above.all() and below.all())
        return above > 0, below < 0

    def _producer(self, value: Value) -> Op:
        op = self._m.peek(value, _STEPS)
        if op is None or op.type.shape != self._x.type.shape or len(self.ops) > 2 * _LONGEST_PATH:
            raise Decline
        self.ops.append(op)
        return op

    def _numbers(self, value: Value) -> Array:
        shape = self._x.type.shape
        if not isinstance(value, Const) or not value.type.size or broadcast_shapes(shape, value.type.shape) != shape:
            raise Decline
        numbers = value.values
        require(np.isfinite(numbers).all())
        self.rounding += rounding_error(value, float(np.abs(numbers).max()))
        return numbers


def _rectified(x: Value, alpha: Array) -> Value:
    alpha = compact(alpha)
    if alpha.ndim:
        require(x.type.rank <= PORTABLE_RANK, f"not every PRELU kernel takes rank {x.type.rank}")
        return ops.Prelu(x, Const(alpha))
    if alpha == -1 and x.type.quant is None:
        return ops.Abs(x)
    return ops.LeakyRelu(x, float(alpha)) if alpha else ops.Relu(x)
