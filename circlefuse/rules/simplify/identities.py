"""Ops that give back their operand."""

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import is_implied
from circlefuse.ir import DYNAMIC, Const, Graph, Op, Value, constant, require
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.known_range import known_range
from circlefuse.rules.common.reshaping import in_shape

_NEUTRAL: dict[type[Op], int] = {ops.Add: 0, ops.Sub: 0, ops.Mul: 1, ops.Div: 1, ops.Pow: 1}

# A quantized 1 is a product of a step and a count, which float32 does not always make exact.
_QUANTIZED_ONE = 1e-6
# ADD keeps 15 spare bits at least, at the coarser of its operands' scales.
_COARSEST_ZERO = 256


def _may_be_neutral(op: ops.Binary, _: Graph) -> bool:
    """The first element settles it for nearly every constant, and large ones then stay unread."""
    for const in op.input_tensors:
        if isinstance(const, Const) and const.type.size:
            is_plain = const.source is None and const.type.quant is None and type(op) in _NEUTRAL
            if not is_plain or const.is_packed or const.raw.item(0) == _NEUTRAL[type(op)]:
                return True
    return False


@rule(exact=True, when=_may_be_neutral)
def remove_neutral_operand(op: ops.Binary, m: Match) -> Value:
    """x·1  ⇒  x

    Also x + 0, x − 0, x ÷ 1, x¹, and a MINIMUM or MAXIMUM whose bound x cannot reach.
    """
    x, other = (op.b, op.a) if op.commutative and isinstance(op.a, Const) else (op.a, op.b)
    const = constant(other)
    require(type(op) in _NEUTRAL or isinstance(op, ops.Maximum | ops.Minimum))
    require(const.type.size and x.type.dtype is op.type.dtype and _is_neutral(op, x, const, m))
    require(x.type.quant == op.type.quant, f"{op.name} changes scale")
    if ops.activation_of(m.root) is not ops.Activation.NONE:
        require(x.type.shape == op.type.shape)
        f = m.absorb(x, ops.Fusable)  # it takes over the activation
        return _unless_broadcast(f.typed(f.type), const, op)
    return _unless_broadcast(x, const, op)


@rule(exact=True)
def remove_identity(op: ops.Conversion | ops.Pool | ops.Resize | ops.Clamp, m: Match) -> Value:
    """f(x) = x  ⇒  x

    A CAST or QUANTIZE to the same type, a 1×1 pool, a resize to the same size, and an activation
    whose bounds x already keeps.
    """
    x = op.x.type
    require(x.dtype is op.type.dtype and x.quant == op.type.quant)
    if isinstance(op, ops.Pool):
        require(op.kernel == (1, 1) and all(w.stride == 1 or w.size == 1 for w in op.windows))
    elif isinstance(op, ops.Resize):
        require(x.shape[1:3] == op.type.shape[1:3] and DYNAMIC not in x.shape[1:3])
        require(not (op.align_corners and op.half_pixel_centers))  # together they round up to the next pixel
    elif isinstance(op, ops.Clamp) and not is_implied(op.bounds, x):
        low, high = known_range(op.x, m)
        require(op.bounds.low <= low and high <= op.bounds.high)
    return op.x


@rule(exact=True)
def remove_select(op: ops.Select | ops.SelectV2, m: Match) -> Value:
    """select(true, a, b)  ⇒  a"""
    if op.a is op.b:
        chosen = op.a
    else:
        condition = constant(op.condition).raw
        require(condition.size and (condition.all() or not condition.any()))
        chosen = op.a if condition.all() else op.b
    others = [value.type for value in (op.condition, op.a, op.b) if value is not chosen]
    require(chosen.type.shape == op.type.shape and (op.type.is_static or all(t.is_static for t in others)))
    return chosen


def _is_neutral(op: ops.Binary, x: Value, const: Const, m: Match) -> bool:
    quant, own = x.type.quant, const.type.quant
    if isinstance(op, ops.Maximum | ops.Minimum):
        require(quant == own)  # their kernels compare what is stored
        (low, high), bound = known_range(x, m), const.rounded_values
        return bool(np.all(bound <= low if isinstance(op, ops.Maximum) else bound >= high))
    if quant is None or own is None:
        return quant is own and bool(np.all(const.rounded_values == _NEUTRAL[type(op)]))
    if isinstance(op, ops.Add | ops.Sub):
        return own.scale <= _COARSEST_ZERO * quant.scale and not const.rounded_values.any()
    return isinstance(op, ops.Mul) and bool(np.all(np.abs(const.rounded_values - 1) <= _QUANTIZED_ONE))


def _unless_broadcast(x: Value, const: Const, op: Op) -> Value:
    """A dynamic dimension may be 1, and then a constant of any other size would widen it."""
    sizes = zip(reversed(const.type.shape), (*reversed(x.type.shape), *(1,) * const.type.rank), strict=False)
    require(all(size in (1, own) for size, own in sizes), f"the constant of {op.name} widens its input")
    return in_shape(x, op.type.shape)
