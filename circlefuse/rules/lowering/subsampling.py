"""A stride moved up, so that pixels which are about to be dropped are never computed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import numpy as np

from circlefuse.ir import INT8, UINT8, Const, Op, Quantization, Shape, Tensor, Use, Value, require
from circlefuse.ops import Convolution, DepthwiseConv2D, Padding, Pair, Pool, Window, Windowed
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.padding import padded
from circlefuse.rules.common.shortening import rounds_by_position
from circlefuse.rules.regions import Frame, Layout, Plan, Region

_MOST_STEPS = 256  # bounds the work of one attempt


@rule(activation=True, tags=Tag.TRADE_OFF | Tag.FITS_KERNELS)
def hoist_stride(op: Convolution | Pool, m: Match) -> Mapping[Tensor, Value]:
    """f(x)[::s], read only by 1×1 ops  ⇒  f(x[::s]), or f with a stride

    Through 1×1 convolutions and other ops that work on each pixel alone, as far as the first wider
    convolution. At the end of each stage of a ResNet this saves three quarters of two convolutions.
    """
    require(_only_drops_pixels(op) and op.x.type.is_real)
    require(min(op.x.type.shape[1:]) > 0, "the size of the image is dynamic")
    region = Region(m.graph, m.root, m.root.input_tensors[0], Subsampled.by(op.stride))
    region.grow(_MOST_STEPS)
    closed = region.closed_part()
    require(m.root in closed and m.peek(op.x, Op) in closed)
    members = {}
    for member, frame in region.members.items():
        if isinstance(member, Windowed) and m.peek(member.x, Op) not in closed:  # it can skip pixels by itself
            frame = frame._replace(before=_WHOLE)
        if member in closed and (frame.before, frame.after) != (_WHOLE, _WHOLE):
            members[member] = frame
    require(any(isinstance(member, Convolution) and frame.after != _WHOLE for member, frame in members.items()))
    # A float kernel's order of summing follows the image's size, and so does the rounding of a QUANTIZE.
    sizes = {member: abs(math.prod(frame.after.shape(member.type.shape))) for member, frame in members.items()}
    m.exact = all(member.type.quant and not rounds_by_position(member, size) for member, size in sizes.items())
    return Plan(m.graph, members).results(m)


def subsampled(x: Value, stride: Pair) -> Value:
    """x[:, ::s, ::s], as the one op that every back end takes and computes exactly."""
    channels = x.type.shape[3]
    require(channels > 0 and x.type.is_real, "the number of channels is dynamic")
    ones = np.ones((1, 1, 1, channels))
    # With a scale of 1, so that a quantized kernel rescales by exactly 1.
    stored = Const.quantized(ones, Quantization.of(1.0), UINT8 if x.type.dtype is UINT8 else INT8)
    conv = DepthwiseConv2D(x, stored if x.type.quant else Const(ones), None, stride, Padding.VALID)
    return conv.typed(conv.type.with_quant(x.type.quant))


@dataclass(frozen=True)
class Subsampled(Layout):
    """An NHWC image is held as every so many of its rows and columns."""

    rows: Fraction
    columns: Fraction

    @classmethod
    def by(cls, stride: Pair) -> Self:
        return cls(*map(Fraction, stride))

    @property
    def stride(self) -> Pair:
        require(self.rows.denominator == self.columns.denominator == 1)  # dropped pixels do not come back
        return self.rows.numerator, self.columns.numerator

    @property
    def is_identity(self) -> bool:
        return self.rows == self.columns == 1

    @property
    def drops_elements(self) -> bool:
        return not self.is_identity

    def shape(self, shape: Shape) -> Shape:
        batch, height, width, channels = shape
        return batch, -(-height // self.rows), -(-width // self.columns), channels

    def axes(self, axes: Shape) -> Shape:
        return axes

    def spreads_to(self, shape: Shape) -> bool:
        """Not to an operand that is the same for every pixel."""
        return not self.is_identity and any(size != 1 for size in shape[-3:-1])

    def inverse(self) -> Self:
        return type(self)(1 / self.rows, 1 / self.columns)

    def then(self, later: Self) -> Self:
        return type(self)(self.rows * later.rows, self.columns * later.columns)

    def convert(self, x: Value) -> Value:
        return subsampled(x, self.stride) if self.spreads_to(x.type.shape) else x

    def frame(self, op: Op, *, of_result: bool) -> Frame:
        axes = op.axis_map()
        require(axes.keeps_axes and axes.rank == op.type.rank == 4)
        images = [x for x in axes.operands if self.spreads_to(x.type.shape)]
        require(all(x.type.is_real and x.type.rank == 4 and min(x.type.shape[1:]) > 0 for x in images))
        require(not any(isinstance(x, Const) for x in images))
        uses = {axis.use for axis in axes.axes[1:3]}
        if uses == {Use.KEPT} or (uses == {Use.WINDOW} and isinstance(op, Convolution) and op.is_pointwise):
            require(all(x.type.shape[1:3] == op.type.shape[1:3] for x in images))
            return Frame.of(op, axes, self, self)
        require(uses == {Use.WINDOW})
        if of_result:
            require(isinstance(op, Convolution))
            return Frame.of(op, axes, _WHOLE, self)
        require(isinstance(op, Convolution | Pool) and _only_drops_pixels(op) and op.stride == self.stride)
        return Frame.of(op, axes, self, _WHOLE)

    def rebuilt(self, op: Op, operands: Sequence[Value], before: Self) -> Op:
        if not isinstance(op, Windowed) or before == self:
            return op.with_axes(operands, before, self)
        stride = before.inverse().then(self.by(op.stride)).then(self).stride
        return _with_stride(op, operands[0], stride)


_WHOLE = Subsampled.by((1, 1))


def _with_stride(op: Windowed, x: Value, stride: Pair) -> Op:
    """SAME pads less under a stride, so on an even size it would centre on the wrong pixels."""
    old = op.windows
    rows, columns = (replace(window, stride=step) for window, step in zip(old, stride, strict=True))
    if (rows.pads[0], columns.pads[0]) == (old[0].pads[0], old[1].pads[0]):
        return replace(op, x=x, stride=stride)
    amounts = [(0, 0), _explicit_pads(old[0], rows), _explicit_pads(old[1], columns), (0, 0)]
    return replace(op, x=padded(x, amounts), stride=stride, padding=Padding.VALID)


def _explicit_pads(old: Window, new: Window) -> Pair:
    before = old.pads[0]
    return before, max((new.output_size - 1) * new.stride + new.span - before - new.size, 0)


def _only_drops_pixels(op: Convolution | Pool) -> bool:
    return op.kernel == (1, 1) and op.stride != (1, 1)
