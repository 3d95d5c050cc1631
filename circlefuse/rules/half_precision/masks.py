"""Attention masks without huge constants.

In float16, −1e9 is −∞. That makes NaN of a product with zero, and of the softmax of a row that is masked whole.
ML Drift's softmax also gives NaN for a row that only begins with −∞.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import GREATEST_FLOAT, GREATEST_HALF, constant_range
from circlefuse.ir import FLOAT32, Const, Decline, Value, require
from circlefuse.ops import Abs, Add, Maximum, Minimum, Mul, ReduceMin, SelectV2, Softmax, Sub, vector
from circlefuse.rewrite import Match
from circlefuse.rewrite.pattern_constants import scalar_operand
from circlefuse.rules.half_precision.scaling import mending

_DEPTH = 2.0**15  # masked logits are set to minus this, and the others are kept above minus half of it
_ABSORBING = 2.0**29  # added to a float32 of this size, an ordinary logit is lost
_MOST_STEPS = 6
_FURTHER_MASK = "its logits may hold another mask"
_Select = ops.Select | SelectV2


class _Mask(NamedTuple):
    """Stands for level·constant."""

    level: Value
    constant: float


@mending
def bound_mask(op: Softmax, m: Match) -> Value:
    """softmax(x − 1e9·t)  ⇒  softmax(x·[t = 0] − 2¹⁵·[t > min(t)])

    For a mask that is a constant, a product or a SELECT. A row that is masked whole stays uniform. Rows whose logits
    fall below −2¹⁴ are raised first, so that in float32 the mask works at any size. An added mask of −∞ is
    bounded too, but a row that it masks whole stays −∞.
    """
    require(op.type.dtype is FLOAT32 and op.beta == 1)
    return Softmax(_bounded(op.x, m))


def _bounded(logits: Value, m: Match) -> Value:
    op = m.absorb(logits, (ops.Reshaping, Add, Sub, ops.Select, SelectV2))
    if isinstance(op, ops.Reshaping):
        require(op.x.type.shape[-1:] == op.type.shape[-1:])
        return op.with_inputs([_bounded(op.x, m), *op.inputs[1:]])
    if isinstance(op, _Select):
        is_first = _is_huge(scalar_operand(op.a, None))
        x, filler = (op.b, op.a) if is_first else (op.a, op.b)
        number = scalar_operand(filler, None) or 0
        require(-math.inf < number < -GREATEST_HALF and x.type.shape == op.type.shape)
        _require_unmasked([x], m)
        branches = _raised(x), Const(np.full(filler.type.shape, -_DEPTH))
        return op.with_inputs([op.condition, *(reversed(branches) if is_first else branches)])
    assert isinstance(op, Add | Sub)
    others, masks = _terms(op, m, _MOST_STEPS)
    require(others and masks)
    require(all(mask.constant <= -_ABSORBING for mask in masks), "its mask is too small to hide the logits in float32")
    require(len({mask.constant for mask in masks}) == 1, "its masks have different constants")
    _require_unmasked(others, m)
    x, level = reduce(Add, others), reduce(Add, [mask.level for mask in masks])
    require(level.type.shape[-1:] == x.type.shape[-1:] == op.type.shape[-1:])
    weight, bias = _weight_and_bias(level)
    if masks[0].constant == -math.inf:
        bias = _with_infinite_rows(bias, weight)
    return Add(Mul(_raised(x), weight), bias)


def _terms(op: Add | Sub, m: Match, steps: int) -> tuple[list[Value], list[_Mask]]:
    """The terms of a sum, with the masks apart."""
    others: list[Value] = []
    masks: list[_Mask] = []
    signed = (op.a, 1), (op.b, 1 if isinstance(op, Add) else -1)
    for term, sign in ((part, sign) for operand, sign in signed for part in _parts(operand)):
        if mask := m.attempt(_mask, term):
            masks.append(mask._replace(constant=sign * mask.constant))
            continue
        inner = m.attempt(lambda value, m: _masked_terms(value, m, steps - 1), term) if steps else None
        require(sign > 0)
        others += inner[0] if inner else [term]
        masks += inner[1] if inner else []
    return others, masks


def _parts(term: Value) -> list[Value]:
    """A constant may be a mask and a bias in one."""
    if not (isinstance(term, Const) and _is_huge(constant_range(term).low)):
        return [term]
    is_masked = term.values < -GREATEST_HALF
    return [Const(part) for where in (is_masked, ~is_masked) if (part := np.where(where, term.values, 0)).any()]


def _masked_terms(value: Value, m: Match, steps: int) -> tuple[list[Value], list[_Mask]]:
    others, masks = _terms(m.through(value, Add), m, steps)
    require(masks)
    return others, masks


def _mask(value: Value, m: Match) -> _Mask:
    """Declines unless `value` is a multiple of a huge constant."""
    *moves, source = [value, *(op.x for op in m.path(value, ops.Movement, via=lambda op: op.x, longest=_MOST_STEPS))]
    level, constant = _unmoved_mask(source, m)
    for moved in reversed(moves):
        op = m.through(moved, ops.Movement)
        require(not isinstance(op, ops.PadV2))
        level = op.with_inputs([level if operand is op.x else operand for operand in op.inputs])
    return _Mask(level, constant)


def _unmoved_mask(value: Value, m: Match) -> _Mask:
    if isinstance(value, Const):
        require(_is_huge(constant_range(value).low))
        constant = float(value.values[value.values != 0].max())
        require(constant < -GREATEST_HALF)
        return _Mask(Const(np.where(value.values == constant, 1, value.values / constant)), constant)
    op = m.through(value, (Mul, ops.Select, SelectV2))
    assert isinstance(op, Mul | _Select)
    for mine, other in ((op.a, op.b), (op.b, op.a)):
        if not _is_huge(number := scalar_operand(mine, op if isinstance(op, Mul) else None) or 0):
            continue
        if isinstance(op, Mul):
            require(math.isfinite(number))
            most = GREATEST_FLOAT / abs(number)  # the product saturates there, and so must the level
            return _Mask(other if _is_huge(most) else Minimum(Maximum(other, Const(-most)), Const(most)), number)
        require(scalar_operand(other, None) == 0)
        return _Mask(op.with_inputs([Const(np.ones(mine.type.shape)) if v is mine else v for v in op.inputs]), number)
    raise Decline


def _require_unmasked(terms: Sequence[Value], m: Match, steps: int = _MOST_STEPS, *, is_added: bool = False) -> None:
    """Raising the logits by the depth of a further mask would round them away. An input that is added may be one."""
    is_added |= sum(not isinstance(term, Const) for term in terms) > 1
    for term in terms:
        if isinstance(term, Const):
            require(constant_range(term).peak <= GREATEST_HALF, _FURTHER_MASK)
        elif steps and (op := m.peek(term, (ops.Arithmetic, ops.Movement, ops.Select, SelectV2))):
            operands = [operand for operand in op.input_tensors if operand.type.dtype is FLOAT32]
            for group in [operands] if isinstance(op, Add | Sub) else ([operand] for operand in operands):
                _require_unmasked(group, m, steps - 1, is_added=is_added)
        else:
            require(not (is_added and term in m.graph.inputs), _FURTHER_MASK)


def _is_huge(number: float | None) -> bool:
    return number is not None and abs(number) > GREATEST_HALF


def _weight_and_bias(level: Value) -> tuple[Value, Value]:
    """[level = 0], and −2¹⁵·[level is not the least of its row]."""
    if isinstance(level, Const):
        levels = level.values
        return Const((levels == 0) * 1.0), Const((levels > levels.min(-1, keepdims=True)) * -_DEPTH)

    def is_positive(x: Value) -> Value:
        return Minimum(Mul(Minimum(x, Const(1.0)), Const(_DEPTH)), Const(1.0))  # the product must not overflow

    return Sub(Const(1.0), is_positive(Abs(level))), Mul(is_positive(Sub(level, _least(level))), Const(-_DEPTH))


def _with_infinite_rows(bias: Value, weight: Value) -> Value:
    """Models test for the NaN of a row that is −∞ throughout."""
    if isinstance(bias, Const) and isinstance(weight, Const):
        require(bias.values[..., 0].any())  # else the mask does no harm as it is
        return Const(bias.values + np.log(weight.values.max(-1, keepdims=True)))
    return Add(bias, ops.Log(ops.ReduceMax(weight, vector((weight.type.rank - 1,)), keep_dims=True)))


def _raised(x: Value) -> Value:
    """Softmax ignores a shift of a whole row. This one is zero for logits of any ordinary size."""
    return Add(x, Sub(Const(-_DEPTH / 2), _least(x), ops.Activation.RELU))


def _least(x: Value) -> Value:
    return ReduceMin(x, vector((x.type.rank - 1,)), keep_dims=True)
