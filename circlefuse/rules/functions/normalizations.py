"""Finding γ·(x − mean)/√(variance + ε) + β, however it is spelled.

The arithmetic is multiplied out into a polynomial in x, its mean m, its mean square q, and the root
s and its reciprocal r. All spellings of a variance then come to q − m², and of a norm to γ·r·x − γ·r·m + β.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np

from circlefuse import ops
from circlefuse.ir import DYNAMIC, FLOAT32, Array, Const, Decline, Op, Shape, Value, require
from circlefuse.ops import Activation
from circlefuse.ops.axes import at_rank
from circlefuse.rewrite import Match
from circlefuse.rewrite.pattern_constants import scalar_operand
from circlefuse.rules.functions.polynomials import Expansion, Polynomial

Root = ops.Rsqrt | ops.Sqrt | ops.Pow

_LONGEST_PATH = 10
_NEGLIGIBLE_OFFSET = 2.0**-26  # added to a deviation of 1/4 or more, it does not change a float32
_LEAST_EPSILON = 1e-12  # kernels compute q − m², which can fall a little below zero


class Normalization(NamedTuple):
    x: Value
    axes: Shape
    is_centred: bool
    epsilon: float
    gamma: Array
    beta: Array
    """Both have the rank of `x`."""
    last: Op
    """The op that gives the result, before its activation."""
    ops: list[Op]
    is_approximate: bool
    """A negligible ε was added to the root, not under it."""


def normalizations(root: Root, m: Match) -> Iterator[Normalization]:
    """Each normalization that `root` is part of: those that take more of the ops after it first."""
    exponent = (
        scalar_operand(root.b, root) if isinstance(root, ops.Pow) else -0.5 if isinstance(root, ops.Rsqrt) else 0.5
    )
    require(root.type.dtype is FLOAT32 and exponent in (0.5, -0.5))
    readings = _statistics(root.input_tensors[0], m)
    for last, statistics in product(reversed(list(_ops_after(root, m))), readings):
        if last.type.shape == statistics.x.type.shape:
            with suppress(Decline):
                yield _normalization(root, exponent == 0.5, statistics, last, m)


class _Statistics(NamedTuple):
    """The value under the root is scale·(variance + epsilon), or that with the mean square."""

    x: Value
    axes: Shape
    is_centred: bool
    scale: float
    epsilon: float


def _statistics(radicand: Value, m: Match) -> list[_Statistics]:
    """The values of which `radicand` is the variance, and then those of which it is the mean square."""
    path = list(m.path(radicand, _BEFORE, via=_largest_operand, longest=_LONGEST_PATH))
    start = next((i for i, op in enumerate(path) if isinstance(op, ops.Mean | ops.Sum)), len(path))
    found = []
    for op in path[start : start + 3]:  # the mean, the square, and the subtraction
        reduction, x = path[start], _largest_operand(op)
        assert isinstance(reduction, ops.Reduction)
        with suppress(Decline):
            moments = _Moments(m, x, reduction.axes)
            polynomial = moments.of(radicand)
            is_centred = moments.is_variance(polynomial, centred=True)
            require(is_centred or moments.is_variance(polynomial, centred=False))
            scale = float(polynomial["q"])
            found.append(_Statistics(x, reduction.axes, is_centred, scale, float(polynomial[""]) / scale))
    require(found)
    return sorted(found, key=lambda statistics: not statistics.is_centred)


def _normalization(root: Op, is_root: bool, statistics: _Statistics, last: Op, m: Match) -> Normalization:
    x, axes, is_centred, scale, epsilon = statistics
    known = Polynomial({"s": math.sqrt(scale)} if is_root else {"r": 1 / math.sqrt(scale)})
    moments = _Moments(m, x, axes, {root.outputs[0]: known})
    moments.of(root.input_tensors[0])
    result = moments.result_of(last)
    gamma, beta = result["rx"], result[""]
    require(gamma.any() and result.is_close({"rx": gamma, "mr": -gamma * is_centred, "": beta}, moments.tolerance))
    require(not moments.offset or not epsilon)
    if np.allclose(gamma, 1, rtol=moments.tolerance if scale != 1 else 0, atol=0):
        gamma = np.ones_like(gamma)
    gamma, beta = (c.reshape(at_rank(c.shape, x.type.rank)) for c in (gamma, beta))
    taken = [root, last, *moments.ops]
    epsilon = _LEAST_EPSILON if moments.offset else epsilon
    return Normalization(x, axes, is_centred, epsilon, gamma, beta, last, taken, bool(moments.offset))


class _Moments(Expansion):
    """An expansion that also knows means along `axes`, and reshapes of them."""

    def __init__(self, m: Match, x: Value, axes: Shape, known: dict[Value, Polynomial] | None = None) -> None:
        super().__init__(m, {x: Polynomial({"x": 1})} | (known or {}))
        self.offset = 0.0
        self._shape, self._axes = x.type.shape, axes
        require(x.type.dtype is FLOAT32 and max(axes, default=x.type.rank) < x.type.rank and 0 not in self._shape)
        self._kept = tuple(1 if axis in axes else size for axis, size in enumerate(self._shape))

    @property
    def tolerance(self) -> float:
        return 2 * self.rounding

    def is_variance(self, polynomial: Polynomial, *, centred: bool) -> bool:
        if not polynomial.is_scalar:
            return False
        scale, epsilon = float(polynomial["q"]), float(polynomial[""])
        wanted = {"q": scale, "mm": -scale * centred, "": epsilon}
        return scale > 0 and epsilon >= 0 and polynomial.is_close(wanted, 0, self.tolerance * scale)

    def clamped(self, polynomial: Polynomial, activation: Activation) -> Polynomial:
        """A variance is clamped only against rounding."""
        is_harmless = activation is Activation.RELU and self.is_variance(polynomial, centred=True)
        return polynomial if is_harmless else super().clamped(polynomial, activation)

    def result_of(self, op: Op) -> Polynomial:
        if isinstance(op, ops.Mean | ops.Sum):
            return self._reduced(op)
        if isinstance(op, ops.Reshaping):
            polynomial = self.of(op.x)
            require(polynomial.is_scalar and "x" not in "".join(polynomial.terms) and self._kept.count(DYNAMIC) <= 1)
            return polynomial
        if isinstance(op, ops.Relu):
            return self.clamped(self.of(op.x), Activation.RELU)
        if isinstance(op, ops.Maximum):
            require(0 in (scalar_operand(op.a, op), scalar_operand(op.b, op)))
            return self.clamped(self.of(_largest_operand(op)), Activation.RELU)
        # Statistics that have lost their axes meet only their like; the others broadcast as they should.
        shapes = {value.type.shape for value in op.computed_tensors}
        require(len(shapes) == 1 or all(map(self._is_aligned, shapes)))
        return super().result_of(op)

    def coefficient(self, const: Const, reader: Op) -> Array:
        if scalar_operand(const, reader) is not None or not self._is_aligned(_largest_operand(reader).type.shape):
            return super().coefficient(const, reader)
        dims = zip(reversed(const.type.shape), reversed(self._shape), strict=False)
        require(const.type.rank <= len(self._shape) and all(size in (1, full) for size, full in dims))
        require(np.isfinite(const.values).all())
        return const.values

    def reciprocal(self, divisor: Polynomial) -> Polynomial:
        if "s" not in divisor.terms:
            return super().reciprocal(divisor)
        require(divisor.terms.keys() <= {"s", ""} and divisor["s"].all() and divisor[""].ndim == 0)
        self.offset = float(divisor[""])
        require(not self.offset or (0 < self.offset <= _NEGLIGIBLE_OFFSET and (divisor["s"] == 1).all()))
        return Polynomial({"r": 1 / divisor["s"]})

    def _reduced(self, op: ops.Reduction) -> Polynomial:
        require(op.x.type.shape == self._shape and op.axes == self._axes)
        sizes = [self._shape[axis] for axis in self._axes]
        require(isinstance(op, ops.Mean) or DYNAMIC not in sizes)
        terms = self.of(op.x)
        require(terms.is_scalar and all(set(name) <= set("mx") and name.count("x") <= 2 for name in terms.terms))
        means = (Polynomial({name.replace("xx", "q").replace("x", "m"): c}) for name, c in terms.terms.items())
        return sum(means, Polynomial({})) * Polynomial({"": 1 if isinstance(op, ops.Mean) else math.prod(sizes)})

    def _is_aligned(self, shape: Shape) -> bool:
        padded = at_rank(shape, len(self._shape))
        dims = zip(padded, self._shape, self._kept, strict=False)
        return len(padded) == len(self._shape) and all(size in (full, kept) for size, full, kept in dims)


def _largest_operand(op: Op) -> Value:
    require(op.computed_tensors)
    return max(op.computed_tensors, key=lambda value: (value.type.shape.count(DYNAMIC), value.type.size))


_BEFORE = ops.Binary, ops.Square, ops.Relu, ops.Reshaping, ops.Mean, ops.Sum
_AFTER = ops.Arithmetic, ops.Neg, ops.Reshaping


def _ops_after(op: Op, m: Match) -> Iterator[Op]:
    """One path on from `op`. Where it forks inside the norm, it joins again before the end."""
    for _ in range(_LONGEST_PATH):
        reader = next(iter(m.readers(op.outputs[0])), None)
        if reader is None or not reader.outputs or not m.peek(reader.outputs[0], _AFTER):
            break
        yield (op := reader)
