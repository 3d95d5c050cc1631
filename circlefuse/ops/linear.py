"""Ops with weights: W∗x + b."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from circlefuse.ir import (
    DYNAMIC,
    FLOAT32,
    Array,
    AxisMap,
    AxisMove,
    Const,
    Decline,
    DType,
    Op,
    TensorType,
    Use,
    Value,
    integers,
    record,
    require,
)
from circlefuse.ir.types import broadcast_shapes
from circlefuse.ops.activation import Activation, Fusable
from circlefuse.ops.elementwise import real
from circlefuse.ops.window import Padding, Pair, Window, Windowed

_SCALE_TOLERANCE = 1e-3


def product_scales(x: Value, weights: Value) -> Array | None:
    """What 1 stands for in the integer sum of each channel, or None unless both are quantized.

    Kernels take a bias to be in these scales, and never read its own.
    """
    if x.type.quant is None or weights.type.quant is None:
        return None
    return np.multiply(weights.type.quant.scales, x.type.quant.scale)


class Linear(Fusable):
    """Output channels are the result's last axis, and axis `out_axis` of the weights."""

    out_axis: ClassVar[int] = 0

    x: Value
    weights: Value
    bias: Value | None

    @property
    def out_channels(self) -> int:
        return self.weights.type.shape[self.out_axis]

    @property
    def is_hybrid(self) -> bool:
        """Float in and out with integer weights: the kernel quantizes its input at run time."""
        return self.x.type.dtype is FLOAT32 and self.weights.type.dtype is not FLOAT32

    @property
    def multiply_accumulates(self) -> int:
        return self.type.size * self.weights.type.size // max(self.out_channels, 1)

    @property
    def has_stale_bias_scale(self) -> bool:
        """Whether the file gives the bias other scales than the `product_scales`, as it can get away with."""
        products = product_scales(self.x, self.weights)
        bias = None if self.bias is None else self.bias.type.quant
        if products is None or bias is None or len({1, len(products), len(bias.scales)}) > 2:
            return False
        return bool((np.abs(products - bias.scales) > _SCALE_TOLERANCE * products).any())

    def with_parameters(self, weights: Value, bias: Value | None) -> Self:
        return replace(self, weights=weights, bias=bias)

    @property
    def data_operands(self) -> tuple[Value, ...]:
        return (self.x, self.weights) if self.bias is None else (self.x, self.weights, self.bias)

    def evaluate(self, *data: Array) -> Array:
        x, weights, *bias = map(real, data)
        return self.product(x, weights) + (bias[0].ravel() if bias else 0)

    def product(self, x: Array, weights: Array) -> Array:
        """W∗x."""
        raise Decline

    def _with_channels(self, axes: AxisMap, use: Use, in_axis: int | None) -> AxisMap:
        """`in_axis` is that of the weights with a slice for each input channel."""
        inputs = () if in_axis is None else (("weights", in_axis),)
        outputs = ("weights", self.out_axis), *(() if self.bias is None else [("bias", 0)])
        return axes.pinned(-1, use, operand_weights=inputs, result_weights=outputs)


@record()
class Convolution(Linear, Windowed):
    x: Value
    weights: Value
    bias: Value | None
    stride: Pair = (1, 1)
    padding: Padding = Padding.SAME
    dilation: Pair = (1, 1)
    activation: Activation = Activation.NONE

    @property
    def kernel(self) -> Pair:
        _, height, width, _ = self.weights.type.shape
        return height, width

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.stride == (1, 1)

    @property
    def groups(self) -> int:
        raise NotImplementedError

    @property
    def windows(self) -> tuple[Window, Window]:
        return self.slide(self.kernel, self.dilation)

    def infer(self) -> TensorType:
        channels, groups = self.out_channels, self.groups
        shape = self.output_shape(channels)
        if groups < 1 or channels % groups:
            raise ValueError("the filter does not fit the input's channels")
        _check_bias(self)
        return TensorType._plain(shape, self.x.type.dtype)

    def axis_map(self) -> AxisMap:
        axes = Windowed.axis_map(self)
        if self.is_hybrid:  # the kernel quantizes its input by the range of the whole image
            return axes.pinned(-3, Use.MIXED).pinned(-2, Use.MIXED).pinned(-1, Use.MIXED)
        if self.groups == self.x.type.shape[3] == self.out_channels:
            return self._with_channels(axes, Use.KEPT, None)
        return self._with_channels(axes, Use.MIXED, 3 if self.groups == 1 and self.out_axis == 0 else None)

    def product(self, x: Array, weights: Array) -> Array:
        filters = np.moveaxis(weights, [self.out_axis, 3 - self.out_axis], [0, 3])
        groups, patches = x.shape[3] // filters.shape[3], self.patches(x, 0)
        pixels = patches.shape[:3]
        patches = patches.reshape(*pixels, groups, -1, *self.kernel)
        filters = filters.reshape(groups, -1, *filters.shape[1:])
        return np.asarray(np.einsum("nyxgihw,gohwi->nyxgo", patches, filters, optimize=True)).reshape(*pixels, -1)


@record("CONV_2D", "Conv2DOptions")
class Conv2D(Convolution):
    """Weights are [out, height, width, in ÷ groups]."""

    quantized_bias_type: DType = FLOAT32

    @property
    def groups(self) -> int:
        channels, per_group = self.x.type.shape[3], self.weights.type.shape[3]
        return 1 if channels == DYNAMIC else 0 if channels % per_group else channels // per_group


@record("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions")
class DepthwiseConv2D(Convolution):
    """Weights are [1, height, width, out]; output channel c·multiplier + m reads channel c."""

    out_axis = 3

    @property
    def groups(self) -> int:
        return abs(self.x.type.shape[3])

    @property
    def depth_multiplier(self) -> int:
        return self.out_channels // self.groups


@record("TRANSPOSE_CONV", "TransposeConvOptions")
class TransposeConv(Linear):
    """Weights are [out, height, width, in]."""

    output_shape: Value
    weights: Value
    x: Value
    bias: Value | None = None
    stride: Pair = (1, 1)
    padding: Padding = Padding.SAME
    activation: Activation = Activation.NONE
    quantized_bias_type: DType = FLOAT32

    @property
    def windows(self) -> list[Window]:
        """Those of the convolution that it transposes, which slide over the result."""
        axes = zip(self.type.shape[1:3], self.weights.type.shape[1:3], self.stride, strict=True)
        return [Window(*axis, 1, self.padding) for axis in axes]

    @property
    def multiply_accumulates(self) -> int:
        return self.x.type.size * self.weights.type.size // max(self.weights.type.shape[3], 1)

    def infer(self) -> TensorType:
        if self.x.type.rank != 4 or self.weights.type.rank != 4:
            raise ValueError("the input or the filter is not of rank 4")
        if min(*self.stride, *map(abs, self.weights.type.shape[1:3])) < 1:
            raise ValueError("a kernel size or stride is not positive")
        _check_bias(self)
        known = isinstance(self.output_shape, Const)
        batch, height, width, _ = integers(self.output_shape) if known else (DYNAMIC,) * 4
        return TensorType((batch, height, width, self.out_channels), self.x.type.dtype)


@record("FULLY_CONNECTED", "FullyConnectedOptions")
class FullyConnected(Linear):
    """Weights are [out, in]. The input is read as rows of `in` elements, whatever its shape."""

    x: Value
    weights: Value
    bias: Value | None = None
    activation: Activation = Activation.NONE
    keep_num_dims: bool = False
    asymmetric_quantize_inputs: bool = False
    quantized_bias_type: DType = FLOAT32

    @property
    def keeps_axes(self) -> bool:
        """onert drops them all the same, and later ops then fail or take other axes."""
        return self.keep_num_dims and self.type.rank != 2

    def infer(self) -> TensorType:
        x = self.x.type
        units, depth = self.weights.type.shape
        _check_bias(self)
        if self.keep_num_dims:
            return TensorType._plain((*x.shape[:-1], units), x.dtype)
        if x.is_static and depth != DYNAMIC and x.size % depth:
            raise ValueError("the input is not a whole number of rows")
        return TensorType._plain((x.size // depth if x.is_static and depth != DYNAMIC else DYNAMIC, units), x.dtype)

    def product(self, x: Array, weights: Array) -> Array:
        rows = x.reshape(-1, weights.shape[1]) @ weights.T
        return np.asarray(rows.reshape(*x.shape[:-1], -1) if self.keep_num_dims else rows)

    def axis_map(self) -> AxisMap:
        x = self.x.type.shape
        require(x[:-1] == self.type.shape[:-1] and x[-1:] == self.weights.type.shape[1:])
        return self._with_channels(AxisMap.of([self.x]), Use.MIXED, 1)

    def with_axes(self, operands: Sequence[Value], before: AxisMove, after: AxisMove) -> Op:
        (x,) = operands
        require(x.type.rank > 1)
        return replace(self, x=x, keep_num_dims=x.type.rank != 2)


@record("BATCH_MATMUL", "BatchMatMulOptions")
class BatchMatMul(Op):
    a: Value
    b: Value
    adj_x: bool = False
    adj_y: bool = False
    asymmetric_quantize_inputs: bool = False

    @property
    def multiply_accumulates(self) -> int:
        return self.type.size * abs(self.a.type.shape[-2 if self.adj_x else -1])

    def infer(self) -> TensorType:
        a, b = self.a.type.shape, self.b.type.shape
        rows, columns = a[-1 if self.adj_x else -2], b[-2 if self.adj_y else -1]
        return TensorType((*broadcast_shapes(a[:-2], b[:-2]), rows, columns), self.a.type.dtype)

    def evaluate(self, *data: Array) -> Array:
        a, b = map(real, data)
        return np.asarray((a.swapaxes(-1, -2) if self.adj_x else a) @ (b.swapaxes(-1, -2) if self.adj_y else b))

    def axis_map(self) -> AxisMap:
        require(self.a.type.rank == self.b.type.rank)
        return AxisMap.of([self.a, self.b]).pinned(-2, Use.MIXED).pinned(-1, Use.MIXED)


def _check_bias(op: Linear) -> None:
    if op.bias is not None and op.bias.type.is_static and op.bias.type.size != op.out_channels:
        raise ValueError("the bias does not fit the output's channels")
