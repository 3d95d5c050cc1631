"""Interval arithmetic for each channel of a group, in real numbers. Floats are taken to be finite.

`analysis.ranges` bounds a whole tensor, and widens every bound to be safe. These bounds round as kernels do, since
they must meet to prove a channel constant.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import GREATEST_FLOAT, Range
from circlefuse.ir import INT16, Array, Const, Decline, Op, Value, constant, require
from circlefuse.ops.linear import product_scales
from circlefuse.passes.channels.group import Group, Link, channels_of
from circlefuse.rules.common.weights import parameters

_LARGEST_SUM = 2**31
_DOUBLE_ROUNDING = 0.25  # in steps, beyond the half step of any rounding; some kernels round a product and its shift
_MULTIPLIER_ERROR = 1e-4  # relative; kernels for int16 keep 15 bits of a multiplier
_ELEMENTWISE_ERROR = 0.4  # in steps; these kernels also rescale each operand
_HYBRID_STEP = 1 / 127  # of the input's peak

_WITHIN_OPERANDS = (ops.Movement, ops.Concatenation, ops.Pool, ops.Resize, ops.Mean, ops.ReduceMax, ops.ReduceMin)
_KEEPING_ZERO = (ops.HardSwish, ops.LeakyRelu, ops.Prelu, ops.Gelu, ops.Tanh, ops.Quantize, ops.Dequantize)


class Bounds(NamedTuple):
    """The least and greatest value of each channel."""

    low: Array
    high: Array

    @property
    def is_constant(self) -> Array:
        return np.asarray(self.low == self.high)

    @property
    def is_zero(self) -> Array:
        return np.asarray((self.low == 0) & (self.high == 0))

    def at(self, channels: Array) -> "Bounds":
        return Bounds(self.low[channels], self.high[channels])

    def with_zero(self) -> "Bounds":
        return Bounds(np.minimum(self.low, 0), np.maximum(self.high, 0))

    def only_where(self, is_known: Array | bool) -> "Bounds":
        return Bounds(np.where(is_known, self.low, -np.inf), np.where(is_known, self.high, np.inf))


class ChannelRanges:
    """`outer` gives the range of a value that comes from outside the group."""

    def __init__(self, group: Group, outer: Callable[[Value], Range]) -> None:
        self._outer = outer
        self._known: dict[Value, Bounds] = {}
        for op in group.ops:
            if op in group.writers or op in group.links:
                self._known[op.outputs[0]] = self._result(op, group.links.get(op, []))

    def of(self, value: Value) -> Bounds:
        count = abs(channels_of(value))
        if value in self._known:
            return self._known[value]
        if isinstance(value, Const) and value.type.size:
            rows = _finite(value).reshape(-1, count)
            return Bounds(rows.min(0), rows.max(0))
        low, high = np.clip(self._outer(value)[:2], -GREATEST_FLOAT, GREATEST_FLOAT)
        return Bounds(np.full(count, low), np.full(count, high))

    def of_columns(self, op: ops.Linear) -> Bounds:
        """Of the input, for each position along the last axis of the weights."""
        columns, x = np.arange(op.weights.type.shape[-1]), self.of(op.x)
        return x.at(columns // op.depth_multiplier if isinstance(op, ops.DepthwiseConv2D) else columns % len(x.low))

    def _result(self, op: Op, links: list[Link]) -> Bounds:
        if isinstance(op, ops.Linear):
            return self._of_linear(op)
        count = channels_of(op)
        if isinstance(op, ops.Elementwise):
            operands = (self.of(x).at(np.arange(count) % channels_of(x)) for x in op.data_operands)
            return _stored(_of_elementwise(op, *operands), op, _ELEMENTWISE_ERROR)
        low, high = np.full(count, np.inf), np.full(count, -np.inf)
        for operand, sources, targets in links:
            part = self.of(operand).at(sources)
            low[targets], high[targets] = np.minimum(low[targets], part.low), np.maximum(high[targets], part.high)
        hull = Bounds(low, high)
        if isinstance(op, ops.Pad):
            hull = Bounds(*np.where(low > high, 0.0, hull))
            hull = hull.with_zero() if op.padded_axes.keys() - {op.type.rank - 1} else hull
        if all(link.operand.type.quant == op.type.quant for link in links):
            is_known: Array | bool = isinstance(op, _WITHIN_OPERANDS) and not isinstance(op, ops.PadV2)
        else:
            is_known = hull.is_zero & (isinstance(op, ops.Mean) and _keeps_zero_point(op))
        return _stored(hull.only_where(is_known), op, _DOUBLE_ROUNDING)

    def _of_linear(self, op: ops.Linear) -> Bounds:
        x, weights, bias = self.of_columns(op), weights_of(op), parameters(op)[1]
        if isinstance(op, ops.FullyConnected) and op.weights.type.shape[-1] % channels_of(op.x):
            x = Bounds(np.full_like(x.low, self.of(op.x).low.min()), np.full_like(x.high, self.of(op.x).high.max()))
        if op.is_hybrid:
            step = _HYBRID_STEP * np.abs(x).max() * ~x.is_zero
            x = Bounds(x.low - step, x.high + step)
        if reads_padding(op):
            x = x.with_zero()
        positive, negative = np.maximum(weights, 0).sum(1), np.minimum(weights, 0).sum(1)
        times = np.multiply if isinstance(op, ops.DepthwiseConv2D) else np.matmul
        low = np.ravel(times(positive, x.low) + times(negative, x.high)) + bias
        high = np.ravel(times(positive, x.high) + times(negative, x.low)) + bias
        if op.type.quant is None:
            return _stored(Bounds(low, high), op, 0)
        unit, peak = accumulator_scales(op), np.maximum(-low, high)
        multiplier, steps = unit / op.type.quant.scale, peak / op.type.quant.scale
        fits = np.maximum(peak / unit, 2 * steps) < _LARGEST_SUM  # kernels shift the sum left for a large multiplier
        return _stored(Bounds(low, high).only_where(fits), op, np.minimum(multiplier, _DOUBLE_ROUNDING))


def weights_of(op: ops.Linear) -> Array:
    """As the file holds them, in real numbers: [first axis, taps, last axis]."""
    weights = _finite(constant(op.weights))
    return weights.reshape(len(weights), -1, weights.shape[-1])


def accumulator_scales(op: ops.Linear) -> Array:
    """The `product_scales`. Declines unless there is one for all channels, or one for each."""
    scales = product_scales(op.x, op.weights)
    if scales is None or len(scales) not in (1, op.out_channels):
        raise Decline
    return scales


def reads_padding(op: ops.Linear) -> bool:
    """Whether some taps may meet a zero in place of a pixel."""
    if isinstance(op, ops.Convolution):
        return op.padding is ops.Padding.SAME and op.kernel != (1, 1)
    return isinstance(op, ops.TransposeConv)


def _finite(const: Const) -> Array:
    values = const.rounded_values
    require(np.isfinite(values).all(), f"{const.name} is not finite")
    return values


def _of_elementwise(op: ops.Elementwise, x: Bounds, *others: Bounds) -> Bounds:
    if isinstance(op, ops.Add | ops.Sub | ops.Mul | ops.Clamp):  # their extremes lie at the corners
        corners = [op.evaluate(a, b) for a in x for b in others[0]] if others else [op.evaluate(a) for a in x]
        result = Bounds(np.min(corners, 0), np.max(corners, 0))
        return result.only_where(result.is_zero | (op.type.dtype is not INT16))  # kernels for int16 keep fewer bits
    if op.type.quant is None and op.data_operands[0].type.quant is None:
        value = op.evaluate(x.low, *(other.low for other in others))
        is_constant = x.is_constant & (others[0].is_constant if others else True)
        return Bounds(value, value).only_where(is_constant)
    # Quantized kernels approximate the rest, and those for int16 interpolate a table even at zero.
    return x.only_where(x.is_zero & (isinstance(op, _KEEPING_ZERO) and op.type.dtype is not INT16))


def _keeps_zero_point(mean: ops.Mean) -> bool:
    """Some kernels rescale the sum and the zero point apart, and near a tie the two round differently."""
    before, after = mean.x.type.quant, mean.type.quant
    if before is None or after is None:
        return False
    ratio = before.scale / after.scale
    offset, multiplier = before.zero_point * ratio, ratio * mean.type.size / mean.x.type.size
    return abs(offset % 1 - 0.5) > min(multiplier, _DOUBLE_ROUNDING) + _MULTIPLIER_ERROR * abs(offset)


def _stored(result: Bounds, op: Op, error: Array | float) -> Bounds:
    """After the op's activation, in its result's type. `error` is what a quantized kernel adds to rounding."""
    type, activation = op.type, ops.activation_of(op)
    limits = np.clip([activation.low, activation.high], -GREATEST_FLOAT, GREATEST_FLOAT)
    if type.quant is None:
        return Bounds(*np.clip(result, *limits).astype(np.float32).astype(np.float64))
    require(type.quant.scale > 0)
    steps = np.clip(result, *limits) / type.quant.scale
    reach = 0.5 + error + _MULTIPLIER_ERROR * np.abs(steps)
    rounded = np.ceil(steps[0] - reach[0]), np.floor(steps[1] + reach[1])
    return Bounds(*np.clip(np.multiply(rounded, type.quant.scale), *type.real_range))
