"""Arithmetic with a constant as a scale and a shift, and when several of those may be merged."""

import math
from typing import NamedTuple

import numpy as np

from circlefuse.analysis.ranges import effective_activation
from circlefuse.ir import Array, Const, Decline, Op, Value, require
from circlefuse.ops import Activation, Add, Arithmetic, Binary, Div, Linear, Neg, Sub
from circlefuse.rewrite import Match
from circlefuse.rules.common.weights import parameters, peak

AffineOp = Arithmetic | Neg
AFFINE_OPS = (Arithmetic, Neg)

LARGEST_SHIFT = 1024.0
"""A shift that is moved and later cancels leaves its rounding behind: up to this size, 6e-5 in float32."""
_ROUNDING_SHIFT = 2.0**22  # from here on, adding it in float32 is a way of rounding
_LARGEST_INPUT_SHIFT = 2.0**14  # beyond it, the input that it cancels keeps fewer than 10 bits after the point
_FINEST_SHIFT = 2.0**-17  # relative to what it is added to; float32 rounds a finer one by more than 1%
_ONE, _ZERO = np.broadcast_to(1.0, 1), np.broadcast_to(0.0, 1)  # shared, so read-only


class Affine(NamedTuple):
    """x·scale + shift. Both are vectors along the last axis, of its length or of length 1."""

    x: Value
    scale: Array
    shift: Array

    def after(self, inner: "Affine") -> "Affine":
        if self.scale is _ONE and inner.shift is _ZERO:  # a MUL and then an ADD, as nearly always
            return Affine(inner.x, inner.scale, self.shift)
        return Affine(inner.x, inner.scale * self.scale, inner.shift * self.scale + self.shift)

    def per_channel(self, channels: int) -> tuple[Array, Array]:
        return np.broadcast_to(self.scale, channels), np.broadcast_to(self.shift, channels)


def identity(x: Value) -> Affine:
    return Affine(x, _ONE, _ZERO)


def split_constant(op: Binary) -> tuple[Value, Const]:
    """The operand that is computed and the one that is constant, whatever their order."""
    x, c = (op.b, op.a) if isinstance(op.a, Const) else (op.a, op.b)
    if isinstance(x, Const) or not isinstance(c, Const):
        raise Decline
    return x, c


def affine(op: Op) -> Affine:
    """An ADD, SUB, MUL or DIV with a per-channel constant, or a NEG; its activation apart."""
    require(op.type.is_real)
    if not isinstance(op, Arithmetic):
        assert isinstance(op, Neg)
        return Affine(op.x, -_ONE, _ZERO)
    x, const = split_constant(op)
    shape, channels, divides = const.type.shape, const.type.size, isinstance(op, Div)
    require(channels > 0 and (channels == 1 or shape[-1] == channels) and (x is op.a or not divides))
    if len(shape) > x.type.rank:
        raise Decline(f"the constant of {op.name} raises the rank")
    if channels > 1 and x.type.shape[-1] != channels:
        raise Decline(f"the constant of {op.name} widens its input")
    c = const.values.ravel()
    if not math.isfinite(peak(c)) or (divides and not c.all()):
        raise Decline(f"{op.name} is not finite")
    if isinstance(op, Add):
        return Affine(x, _ONE, c)
    if isinstance(op, Sub):
        return Affine(x, _ONE, -c) if x is op.a else Affine(x, -_ONE, c)
    return Affine(x, 1 / c if divides else c, _ZERO)


def affine_behind(value: Value, m: Match) -> Affine:
    """Absorb the chain of affine ops that ends in `value`. It may be empty."""
    return _extended(identity(value), m)


def affine_chain(op: Op, m: Match) -> Affine:
    """`op` and the affine ops before it as one scale and shift. This is how a batch norm arrives."""
    return _extended(affine(op), m)


def _extended(chain: Affine, m: Match) -> Affine:
    for op in m.path(chain.x, AFFINE_OPS):
        if not m.is_private(chain.x) or effective_activation(op, m.graph) is not Activation.NONE:
            break
        try:
            link = affine(op)
        except Decline:
            break
        if order_matters(link, chain):
            break
        m.take(op)
        chain = chain.after(link)
    return chain


def order_matters(first: Affine, then: Affine) -> bool:
    """So it does in (1 − p) + 1e-8, in (mask − 1)·1e9 + bias, and in rounding by (x + 1.5·2²³) − 1.5·2²³."""
    if first.shift is _ZERO:
        return False
    moved = first.shift * then.scale
    if _loses_epsilon(then.shift, moved, then.scale) or peak(first.shift) > _LARGEST_INPUT_SHIFT:
        return True
    remaining = peak(first.scale * then.scale) + peak(moved + then.shift)
    return peak(moved) > LARGEST_SHIFT * min(1.0, remaining)


def _loses_epsilon(shift: Array, earlier: Array, scale: Array) -> bool:
    """Whether `shift` is a guard that float32 would round away if it were added to `earlier` and not after it.

    A guard has one sign, or had before it was scaled. A learned shift has both, and may be tiny in a dead channel.
    """
    is_fine = np.abs(shift) < _FINEST_SHIFT * np.abs(earlier)
    is_lost = np.count_nonzero(is_fine) and np.any(is_fine & (shift != 0))
    return bool(is_lost) and any(signs.min() >= 0 or signs.max() <= 0 for signs in (shift, shift * scale))


def require_epsilon_kept(shift: Array, earlier: Array, scale: Array = _ONE) -> None:
    require(not _loses_epsilon(shift, earlier, scale), "an epsilon would be lost in the sum")


def folded(f: Linear, chain: Affine) -> Linear:
    """The linear op that computes `f` and then the affine."""
    w, b = parameters(f)
    _, scale, shift = chain
    if (largest := peak(shift)) >= _ROUNDING_SHIFT and f.type.quant is None:
        require(largest < _ROUNDING_SHIFT * peak(scale), f"so large a bias would round each product in {f.name}")
    scaled = b * scale
    require_epsilon_kept(shift, np.abs(scaled) + np.abs(scale), scale)  # kernels start their sum from the bias
    bias = scaled + shift
    if (moved := peak(scaled) / LARGEST_SHIFT) > peak(bias):
        require(moved <= peak(w.values) * peak(scale), f"the huge bias of {f.name} rounds its result")
    return f.with_parameters(w.scaled(scale, f.out_axis), Const(bias))
