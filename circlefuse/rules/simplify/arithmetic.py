"""Chains of arithmetic, casts and reductions. Per-channel scales and shifts are `merge_affine`'s."""

from dataclasses import replace

import numpy as np

from circlefuse import ops
from circlefuse.ir import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    UINT8,
    Array,
    Const,
    Decline,
    Op,
    Opaque,
    Value,
    constant,
    require,
)
from circlefuse.rewrite import Match, Replacement, follows, rule
from circlefuse.rules.common.affine import LARGEST_SHIFT, affine, require_epsilon_kept, split_constant
from circlefuse.rules.common.known_range import require_nonzero
from circlefuse.rules.common.readers import bypassing
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.common.weights import parameters

# The types between which every runtime casts, each with those that hold all of its values.
_WIDER = {BOOL: (UINT8, INT32, INT64, FLOAT32), UINT8: (INT32, INT64, FLOAT32), INT32: (INT64,)}


_OPPOSITES: dict[type[Op], type[ops.Comparison]] = {
    one: other
    for pair in ((ops.Equal, ops.NotEqual), (ops.Less, ops.GreaterEqual), (ops.Greater, ops.LessEqual))
    for one, other in (pair, pair[::-1])
}


@rule(exact=True, needs=ops.Neg)
def absorb_negation(op: ops.Add | ops.Sub | ops.Neg, m: Match) -> Value:
    """a + (−b)  ⇒  a − b

    Also a − (−b) and −(−a).
    """
    require(_is_plain_number(op))
    if isinstance(op, ops.Neg):
        return m.through(op.x, ops.Neg).x
    a, b = (op.b, op.a) if isinstance(op, ops.Add) and m.peek(op.b, ops.Neg) is None else (op.a, op.b)
    require(a is not b and op.type.rank <= 5)
    return (ops.Sub if isinstance(op, ops.Add) else ops.Add)(a, m.absorb(b, ops.Neg).x)


@rule(exact=True)
def absorb_logical_not(op: Opaque, m: Match) -> Replacement:
    """select(¬c, a, b)  ⇒  select(c, b, a)

    Also ¬¬c, and the negation of a comparison.
    """
    require(op.kind == "LOGICAL_NOT" and len(op.input_tensors) == 1)
    (x,) = op.input_tensors
    if (comparison := m.peek(x, ops.Comparison)) is not None and m.is_private(x):
        # With a NaN, an ordering and its opposite are both false.
        is_total = isinstance(comparison, ops.Equal | ops.NotEqual) or comparison.a.type.dtype in (INT32, INT64)
        if is_total:
            m.take(comparison)
            return _OPPOSITES[type(comparison)](comparison.a, comparison.b)

    def without(reader: Op) -> Value:
        if reader.kind == op.kind:
            return x
        if not isinstance(reader, ops.Select | ops.SelectV2) or op.outputs[0] in (reader.a, reader.b):
            raise Decline
        return reader.with_inputs([x, reader.b, reader.a]).typed(reader.type)

    return bypassing(op, m, without)


@rule(needs=ops.Div)
def merge_reciprocal(op: ops.Mul | ops.Div, m: Match) -> Value:
    """c ÷ (x·s)  ⇒  (c ÷ s) ÷ x

    Also (c ÷ x)·s, and y·(1 ÷ x) where that takes no more divisions and x is not zero.
    """
    require(op.type.dtype is FLOAT32)
    if isinstance(op, ops.Div):
        numerator = constant(op.a)
        x, scale = split_constant(m.absorb(op.b, ops.Mul))
        require(scale.values.all(), "a scale is zero")
        return ops.Div(_no_larger(numerator.values / scale.values, numerator, scale), x)
    for quotient, factor in ((op.a, op.b), (op.b, op.a)):
        if (div := m.peek(quotient, ops.Div)) is not None and isinstance(div.a, Const) and quotient is not factor:
            require(div.type.shape == op.type.shape)
            m.absorb(quotient, ops.Div)
            if isinstance(factor, Const):
                return ops.Div(_no_larger(div.a.values * factor.values, div.a, factor), div.b)
            require(div.a.type.size == 1 and div.a.values.item() == 1 and div.b.type.rank == div.type.rank)
            require_nonzero(div.b, m)
            return ops.Div(factor, div.b)
    raise Decline


@rule(when=lambda op, graph: type(op) in map(type, map(graph.producer, op.input_tensors)))
def merge_constant_operands(op: ops.Add | ops.Mul, m: Match) -> Value:
    """(x + a) + b  ⇒  x + (a + b)

    And the same for MUL, for integers and for constants that vary along other axes than the last.
    """
    require(_is_plain_number(op))
    y, b = split_constant(op)
    inner = m.peek(y, type(op))
    if inner is None:
        raise Decline
    x, a = split_constant(inner)
    m.exact = op.type.dtype is not FLOAT32
    require(m.exact or any(c.type.size > max(c.type.shape[-1:], default=1) for c in (a, b)))
    m.absorb(y, type(op))
    require(np.prod(np.broadcast_shapes(a.type.shape, b.type.shape)) <= max(a.type.size, b.type.size))
    combine = np.add if isinstance(op, ops.Add) else np.multiply
    if not m.exact:
        if isinstance(op, ops.Add):
            _require_modest(a.values)
            require_epsilon_kept(b.values, a.values)
        return replace(op, a=x, b=_no_larger(combine(a.values, b.values), a, b))
    wide = combine(a.values.astype(np.float64), b.values)
    require(np.all(np.abs(wide) < op.type.dtype.limits[1]), f"the new constant overflows {op.type.dtype}")
    return replace(op, a=x, b=Const.from_raw(np.asarray(combine(a.raw, b.raw))))


@rule(when=follows(ops.Add))
def fold_shift_into_summand(op: ops.Add | ops.Sub, m: Match) -> Value:
    """(W∗x + b + y) + t  ⇒  (W∗x + (b + t)) + y

    As in the gates of a recurrent cell, whose bias is added after both of its products.
    """
    total = m.peek(split_constant(op)[0], ops.Add)
    if total is None or op.type.dtype is not FLOAT32:
        raise Decline
    _, scale, shift = affine(op)
    require((scale == 1).all() and total.a is not total.b and not any(isinstance(v, Const) for v in total.inputs))
    _require_modest(shift)
    for summand, other in ((total.a, total.b), (total.b, total.a)):
        f = m.peek(summand, ops.Linear)
        is_free = f is not None and f.activation is ops.Activation.NONE and m.is_private(summand)
        if f is not None and is_free and f.out_channels == op.type.shape[-1]:
            m.absorb(total.outputs[0], ops.Add)
            m.absorb(summand, ops.Linear)
            _, bias = parameters(f)
            require_epsilon_kept(shift, np.abs(bias) + 1)  # the two summands may cancel
            return ops.Add(replace(f, bias=Const(bias + shift)), other)
    raise Decline


@rule
def merge_reductions(op: ops.Reduction, m: Match) -> Value:
    """mean(mean(x, a), b)  ⇒  mean(x, a ∪ b)

    Likewise for sums, products, maxima and minima.
    """
    inner = m.absorb(op.x, type(op))
    require(op.type.is_real or not isinstance(op, ops.Mean))  # a mean of integers rounds each time
    is_choice = isinstance(op, ops.ReduceMax | ops.ReduceMin)
    m.exact = is_choice or not op.type.is_real
    require(not is_choice or inner.x.type.quant == inner.type.quant == op.type.quant)
    left = [axis for axis in range(inner.x.type.rank) if inner.keep_dims or axis not in inner.axes]
    axes = ops.vector(tuple(sorted({*inner.axes, *(left[axis] for axis in op.axes)})))
    merged = replace(op, x=inner.x, axis=axes)
    return in_shape(merged.typed(op.type.with_shape(merged.type.shape)), op.type.shape)


@rule(exact=True)
def merge_casts(op: ops.Cast, m: Match) -> Value:
    """cast(cast(x))  ⇒  cast(x), or x

    Where the first cast loses nothing.
    """
    x = m.through(op.x, ops.Cast).x
    require(op.x.type.dtype in _WIDER.get(x.type.dtype, ()) and not any(v.type.quant for v in (x, op.x, op)))
    require(op.type.dtype in (x.type.dtype, BOOL, INT32, INT64, FLOAT32))
    return x if x.type.dtype is op.type.dtype else ops.Cast(x, x.type.dtype, op.type.dtype).typed(op.type)


def _is_plain_number(op: Op) -> bool:
    """Of a type for which ADD, SUB and MUL all have a kernel that needs no scale."""
    return op.type.quant is None and op.type.dtype in (FLOAT32, INT32, INT64)


def _require_modest(shift: Array) -> None:
    """Adding a large constant rounds, and models use that: (x + 1.5·2²³) − 1.5·2²³ is the integer nearest to x."""
    require(np.all(np.abs(shift) <= LARGEST_SHIFT), "the constant is so large that the order of the sums matters")


def _no_larger(values: Array, *operands: Const) -> Const:
    require(np.size(values) <= max(const.type.size for const in operands), "the new constant would be larger")
    require(all(const.storage.type.quant is None for const in operands), "the weights would be widened")
    require(np.isfinite(values).all(), "the new constant is not finite")
    return Const(values)
