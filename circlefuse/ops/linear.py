"""Ops with weights: W∗x + b."""

from typing import ClassVar, Self

from circlefuse.ir import DYNAMIC, FLOAT32, Const, DType, Op, TensorType, Value, integers, record
from circlefuse.ir.types import broadcast_shapes
from circlefuse.ops.activation import Activation, Fusable
from circlefuse.ops.window import Padding, Pair, Window, Windowed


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

    def with_parameters(self, weights: Value, bias: Value | None) -> Self:
        """What `dataclasses.replace` gives for these two, in half the time."""
        new = {"weights": weights, "bias": bias}
        return self.of_operands(tuple(map(new.get, self.operand_names, self.inputs)), self.options)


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
        return TensorType.plain(shape, self.x.type.dtype)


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
            return TensorType.plain((*x.shape[:-1], units), x.dtype)
        if x.is_static and depth != DYNAMIC and x.size % depth:
            raise ValueError("the input is not a whole number of rows")
        return TensorType.plain((x.size // depth if x.is_static and depth != DYNAMIC else DYNAMIC, units), x.dtype)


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


def _check_bias(op: Linear) -> None:
    if op.bias is not None and op.bias.type.is_static and op.bias.type.size != op.out_channels:
        raise ValueError("the bias does not fit the output's channels")
