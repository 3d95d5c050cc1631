"""What is known of the values in a tensor: their bounds, whether they are numbers, and the clamps that this reveals."""

import math
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from circlefuse import ops
from circlefuse.ir import BOOL, FLOAT32, INT32, INT64, Const, Decline, Graph, Op, Tensor, TensorType, Value
from circlefuse.ops import Activation, activation_of

GREATEST_FLOAT = float(np.finfo(np.float32).max)
GREATEST_HALF, LEAST_HALF = 65504.0, 2.0**-24
"""The range of float16, in which GPUs compute by default."""

_DEEPEST = 8
_LARGEST_CONSTANT = 1 << 20  # in elements; larger ones are weights, which stay unread
_SLACK_STEPS = 1.5  # a converter nudges the range so that zero can be stored
_KERNEL_ERROR = 1e-5  # relative; an average of numbers at a bound can round to just beyond it
_LEAST_NORMAL_FLOAT = 2.0**-126

_COPYING = (ops.Movement, ops.Concatenation, ops.Pack, ops.MaxPool2D, ops.ResizeNearestNeighbor, ops.Clamp)
_AVERAGING = (ops.AveragePool2D, ops.Mean, ops.ResizeBilinear)


class Range(NamedTuple):
    """Every element lies within the bounds, or is NaN."""

    low: float = -math.inf
    high: float = math.inf
    is_number: bool = False
    """No element is NaN."""

    @classmethod
    def of_type(cls, type: TensorType) -> "Range":
        if type.quant is not None:
            return cls(is_number=True) if type.quant.per_channel else cls(*type.real_range, True)
        if type.dtype is BOOL:
            return cls(0, 1, True)
        return cls(*type.dtype.limits, True) if is_integer(type) else cls()

    @classmethod
    def covering(cls, ranges: Iterable["Range"]) -> "Range":
        lows, highs, are_numbers = zip(*ranges, strict=True)
        return cls(min(lows), max(highs), all(are_numbers))

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return self.is_number and self.peak < math.inf

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def clamped(self, low: float, high: float) -> "Range":
        return Range(min(max(self.low, low), high), max(min(self.high, high), low), self.is_number)

    def magnitude(self) -> "Range":
        return Range(max(self.low, -self.high, 0.0), self.peak, self.is_number)

    def negated(self) -> "Range":
        return Range(-self.high, -self.low, self.is_number)

    def plus(self, other: "Range") -> "Range":
        return _computed(self.low + other.low, self.high + other.high, self.is_finite and other.is_finite)

    def times(self, other: "Range") -> "Range":
        corners = [a * b if a and b else 0.0 for a in (self.low, self.high) for b in (other.low, other.high)]
        return _computed(min(corners), max(corners), self.is_finite and other.is_finite)

    def squared(self) -> "Range":
        return self.magnitude().times(self.magnitude())


_ZERO, _ONE = Range(0.0, 0.0, True), Range(1.0, 1.0, True)


def is_integer(type: TensorType) -> bool:
    """Whether it holds plain integers, and not quantized numbers."""
    return type.quant is None and type.dtype.numpy is not None and type.dtype.numpy.kind in "iu"


def value_range(value: Value, graph: Graph, *, through: Container[Op] | None = None) -> Range:
    """What the type of `value` and the nearest ops before it say of its elements; only these ops, if given."""
    return _Evaluation(graph, through).of(value, _DEEPEST)


def constant_range(value: Value) -> Range:
    """The extremes of a small constant. Of any other value, only what its type says."""
    is_numeric = value.type.is_real or value.type.dtype in (INT32, INT64)
    if isinstance(value, Const) and is_numeric and 0 < value.type.size <= _LARGEST_CONSTANT:
        with suppress(Decline):  # it is sparse, packed or damaged
            values = value.rounded_values
            if not np.isnan(values).any():
                return Range(values.min().item(), values.max().item(), True)
    return Range.of_type(value.type)


def effective_activation(op: Op, graph: Graph) -> Activation:
    """The clamp on an op's result, whether it is fused or only implied by the output's range.

    Converters drop a RELU whose bounds the quantized range has.
    """
    fused = activation_of(op)
    type = op.type
    if type.quant is None or not type.is_real or (implied := _implied_by(type)) is Activation.NONE:
        return fused
    low, high, _ = _Evaluation(graph, None).unclamped(op, _DEEPEST)
    slack = _SLACK_STEPS * type.quant.scale
    if implied.low - slack <= low and high <= implied.high + slack:
        return fused
    return fused.then(implied) or fused


def is_implied(activation: Activation, type: TensorType) -> bool:
    """Whether saturating to `type` does all that the activation does."""
    low, high = type.real_range
    slack = 0.0 if type.quant is None else type.quant.scale / 2
    return activation.low - slack < low and high < activation.high + slack


def _implied_by(type: TensorType) -> Activation:
    assert type.quant is not None
    low, high = type.real_range
    slack = _SLACK_STEPS * type.quant.scale
    if -slack < low <= 0:  # a narrow range leaves out the type's least value
        return Activation.RELU6 if abs(high - 6) <= slack else Activation.RELU
    return Activation.RELU_N1_TO_1 if max(abs(low + 1), abs(high - 1)) <= slack else Activation.NONE


class _Evaluation:
    """Interval arithmetic, a few ops deep."""

    def __init__(self, graph: Graph, through: Container[Op] | None) -> None:
        self._graph = graph
        self._through = through
        self._known: dict[Op, Range] = {}

    def of(self, value: Value, depth: int) -> Range:
        if isinstance(value, Const):
            return constant_range(value)
        op = self._graph.producer(value) if depth and isinstance(value, Tensor) else None
        if op is None or (self._through is not None and op not in self._through):
            return Range.of_type(value.type)
        if op not in self._known:
            # Integer kernels overflow or approximate, so arithmetic on bounds holds only for floats.
            is_followed = value.type.dtype is FLOAT32 or isinstance(op, (*_COPYING, *_AVERAGING))
            self._known[op] = self.unclamped(op, depth - 1) if is_followed else Range()
        return _stored(self._known[op], op.bounds if isinstance(op, ops.Clamp) else activation_of(op), value.type)

    def unclamped(self, op: Op, depth: int) -> Range:
        """The result before a fused activation, and before it saturates."""
        return result_range(op, lambda value: self.of(value, depth))


def result_range(op: Op, of: Callable[[Value], Range]) -> Range:
    """The bounds of the real-valued result, before any activation, from those `of` the operands."""
    match op:
        case ops.PadV2():
            return Range.covering(of(value) for value in (op.x, op.input_tensors[-1]))
        case ops.Pad() | ops.SpaceToBatch():
            return Range.covering([of(op.x), _ZERO])
        case ops.Movement() | ops.MaxPool2D() | ops.ResizeNearestNeighbor() | ops.ReduceMax() | ops.ReduceMin():
            return of(op.x)
        case ops.Concatenation() | ops.Pack():
            return Range.covering(of(part) for part in op.parts)
        case ops.Select() | ops.SelectV2():
            return Range.covering([of(op.a), of(op.b)])
        case ops.AveragePool2D() | ops.Mean() | ops.ResizeBilinear():
            return of(op.x).times(_ONE)
        case ops.Sum() if op.x.type.is_static and op.type.is_static and op.type.size:
            count = op.x.type.size / op.type.size
            return of(op.x).times(Range(count, count, True))
        case ops.Sum():
            return of(op.x).times(Range(0.0, math.inf))
        case ops.Softmax():
            return _computed(0.0, 1.0, of(op.x).is_finite)
        case ops.Linear() if op.type.quant is None and (x := of(op.x)).is_finite:
            terms = op.weights.type.size / max(op.out_channels, 1)
            total = x.times(of(op.weights)).times(Range(0.0, terms, True))
            return total if op.bias is None else total.plus(of(op.bias))
        case ops.Unary():
            return _of_unary(op, of(op.x))
        case ops.Binary():
            return _of_binary(op, of(op.a), of(op.b))
    return Range()


def _of_unary(op: ops.Unary, x: Range) -> Range:
    match op:
        case ops.Cast() if op.x.type.quant is not None:  # it takes the integers, and not what they stand for
            return Range.of_type(op.x.type.with_quant(None))
        case ops.Conversion() | ops.Dequantize():
            return x if op.x.type.dtype is FLOAT32 else _computed(*x)
        case ops.Clamp():
            return x.clamped(op.bounds.low, op.bounds.high)
        case ops.Neg():
            return x.negated()
        case ops.Abs():
            return x.magnitude()
        case ops.Square():
            return x.squared()
        case ops.Sqrt():
            return _computed(math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0)), x.is_finite and x.low >= 0)
        case ops.Rsqrt() | ops.Exp():
            return Range(0.0, math.inf, x.is_finite and (x.low > 0 or isinstance(op, ops.Exp)))
        case ops.Logistic() | ops.Relu0To1():
            return _computed(0.0, 1.0, x.is_number)
        case ops.Tanh() | ops.Sin() | ops.Cos():
            return _computed(-1.0, 1.0, x.is_finite)
    return Range()


def _of_binary(op: ops.Binary, a: Range, b: Range) -> Range:
    match op:
        case ops.Add():
            return a.plus(b)
        case ops.Sub():
            return a.plus(b.negated())
        case ops.Mul():
            return a.squared() if op.a is op.b else a.times(b)
        case ops.Div() if b.excludes_zero:
            return a.times(Range(1 / b.high, 1 / b.low, b.is_number))
        case ops.SquaredDifference():
            return a.plus(b.negated()).squared()
        case ops.Pow() if b.low == b.high == 2:
            return a.squared()
        case ops.Maximum() | ops.Minimum():
            pick = max if isinstance(op, ops.Maximum) else min
            return Range(pick(a.low, b.low), pick(a.high, b.high), a.is_number and b.is_number)
    return Range()


def _computed(low: float, high: float, is_number: bool) -> Range:
    """Exact bounds, widened by what a float32 kernel may round, flush to zero or overflow."""
    return Range(_rounded_down(low), -_rounded_down(-high), is_number)


def _rounded_down(bound: float) -> float:
    if not bound >= -GREATEST_FLOAT:  # also the NaN of ∞ − ∞
        return -math.inf
    if 0 <= bound < _LEAST_NORMAL_FLOAT:
        return 0.0
    return min(bound, GREATEST_FLOAT) * (1 - math.copysign(_KERNEL_ERROR, bound))


def _stored(result: Range, activation: Activation, type: TensorType) -> Range:
    """After the activation, in a tensor of this type. A quantized value may round to the step beyond its bound."""
    low, high, is_number = result.clamped(activation.low, activation.high)
    if type.quant is not None and (step := max(type.quant.scales)) > 0:
        low, high = (low if low == 0 else low - step / 2), (high if high == 0 else high + step / 2)
    limits = Range.of_type(type)
    return Range(low, high, is_number or limits.is_number).clamped(limits.low, limits.high)
