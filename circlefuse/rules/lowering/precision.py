"""Quantized ops computed in float, where a back end has no better kernel for them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from circlefuse import ops
from circlefuse.analysis.groups import connected
from circlefuse.analysis.ranges import is_implied
from circlefuse.ir import (
    FLOAT32,
    INT8,
    INT16,
    UINT8,
    Const,
    Decline,
    Graph,
    Op,
    Quantization,
    Tensor,
    TensorType,
    Value,
    constant,
    require,
)
from circlefuse.ops import Convolution, DepthwiseConv2D, Dequantize, Quantize, Relu, Relu6, ReluN1To1
from circlefuse.ops.linear import product_scales
from circlefuse.rewrite import Match, Replacement, Tag, rule
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.common.weights import is_per_channel

_Widenable = (
    ops.Unary | ops.Softmax | ops.AveragePool2D | ops.Arithmetic | ops.Maximum | ops.Minimum | ops.Prelu
    | ops.SquaredDifference | ops.BatchMatMul
)  # fmt: skip
# Their kernels work on the stored integers, and their results lie within the range of their operands.
_AT_ONE_SCALE = (
    ops.Movement, ops.Concatenation, ops.Pack, ops.Pool, ops.Resize, ops.Maximum, ops.Minimum, ops.ReduceMax,
    ops.ReduceMin,
)  # fmt: skip
# No op that can give a NaN, which a later one would spread where the source had a number.
_IN_REGIONS = (
    *_AT_ONE_SCALE, ops.Linear, ops.BatchMatMul, ops.Add, ops.Sub, ops.Mul, ops.SquaredDifference, ops.Mean, ops.Sum,
    ops.Softmax, ops.Logistic, ops.Tanh, ops.Gelu, ops.LeakyRelu, ops.Abs, ops.Exp, ops.Rsqrt, ops.Clamp, Quantize,
    Dequantize,
)  # fmt: skip

_ConvolutionT = TypeVar("_ConvolutionT", bound=Convolution)

_LEAST_PIXELS = 16
_NEARLY_ZERO = 1e-30


@rule(tags=Tag.TRADE_OFF)
def clamp_to_requantize(op: Relu | Relu6 | ReluN1To1, m: Match) -> Value:
    """relu(x), whose quantized range ends where it clamps  ⇒  quantize(x)

    XNNPACK has no quantized RELU of its own.
    """
    require(op.x.type.quant and op.x.type.is_real and op.x.type.dtype is op.type.dtype)
    require(is_implied(op.bounds, op.type))
    return Quantize(op.x).typed(op.type)


@rule(tags=Tag.TRADE_OFF | Tag.FITS_KERNELS)
def compute_in_float(op: _Widenable, m: Match) -> Value:
    """f(x), quantized  ⇒  quantize(f(dequantize(x)))

    On XNNPACK this keeps an int8 BATCH_MATMUL, HARD_SWISH, DIV, PRELU or average pool in the partition.
    """
    require(op.type.quant and not isinstance(op, ops.Conversion | ops.Neg))  # NEG takes no notice of a zero point
    require(all(tensor.type.quant and tensor.type.is_real for tensor in (*op.input_tensors, *m.root.outputs)))
    return Quantize(_in_float(op, {})).typed(op.type)


@rule(tags=Tag.TRADE_OFF | Tag.FITS_KERNELS | Tag.GROWS_FILE | Tag.WIDENS_INT16)
def compute_int16_in_float(root: Op, m: Match, *, region: Sequence[Op] = ()) -> Replacement:
    """g(f(x)), in int16  ⇒  quantize(g(clip(f(dequantize(x)))))

    XNNPACK and GPUs have no int16 kernels. Every result still saturates where it did. Weights in int8 stay so in the
    file, and other constants become float32.
    """
    require(not all(isinstance(op, ops.Conversion) for op in region))  # those at its border stay off XNNPACK
    real: dict[Value, Value] = {}
    results: dict[Tensor, Value] = {}
    for op in map(m.take, region):
        if isinstance(op, Quantize | Dequantize):
            values = [_real(op.x, real)]
        else:
            widened = _in_float(op, real)
            values = [widened.result(index) if index else widened for index in range(len(op.outputs))]
        for tensor, value in zip(op.outputs, values, strict=True):
            results[tensor] = Quantize(value).typed(tensor.type) if tensor.type.quant else value
            real[tensor] = _saturated(value, op)
    return results


def int16_regions(graph: Graph) -> list[list[Op]]:
    """The ops on int16 activations that float ones can stand in for, grouped by those activations."""
    members = [op for op in graph.nodes() if any(map(_is_int16, (*op.input_tensors, *op.outputs))) and _fits_region(op)]
    return connected(members, _is_int16)


@rule(when=lambda f, _: f.is_hybrid, tags=Tag.TRADE_OFF | Tag.FITS_KERNELS | Tag.REQUANTIZES)
def widen_legacy_weights(f: ops.Conv2D | ops.FullyConnected, m: Match) -> Value:
    """W∗x + b, with x in float and W declared uint8  ⇒  (W∗round(x / s))·s + b in float, where s = max|x| / 127

    XNNPACK refuses the weights of such old files, which the builtin kernels read as int8. Those kernels round each
    image or row so coarsely that a model's outputs depend on it. So the rounding stays, and the sums are of integers.
    """
    weights, x, quant = constant(f.weights), f.x, f.weights.type.quant
    if weights.type.dtype is not UINT8 or weights.is_sparse or quant is None or quant.per_channel:
        raise Decline
    if isinstance(f, ops.FullyConnected):
        require(not f.asymmetric_quantize_inputs and f.type.shape[:-1] == x.type.shape[:-1])
    axes = (1, 2, 3) if isinstance(f, ops.Conv2D) else (x.type.rank - 1,)
    peak = ops.Maximum(ops.ReduceMax(ops.Abs(x), ops.vector(axes), keep_dims=True), Const(_NEARLY_ZERO))
    steps, integers = float(INT8.limits[1]), Const.from_raw(weights.unpacked().raw, Quantization.of(1))
    sums = replace(f, x=ops.Round(ops.Mul(x, ops.Div(Const(steps), peak))), weights=integers.decoded(), bias=None)
    scaled = ops.Mul(sums, ops.Mul(peak, Const(quant.scale / steps)))
    return scaled if f.bias is None else ops.Add(scaled, f.bias)


@rule(when=lambda conv, _: conv.is_hybrid, tags=Tag.TRADE_OFF)
def widen_hybrid_weights(conv: Convolution, m: Match) -> Value:
    """W∗x, with x in float and W in int8  ⇒  dequantize(W)∗x

    XNNPACK leaves a hybrid depthwise convolution to the CPU, and a shallow one with a single scale spends
    more on rounding its input than it saves. The weights stay int8 in the file.
    """
    require(isinstance(conv, DepthwiseConv2D) or not is_per_channel(conv.weights))
    return with_float_weights(conv)


def with_float_weights(conv: _ConvolutionT) -> _ConvolutionT:
    """A hybrid convolution as a float one, which does not round its input."""
    weights = constant(conv.weights)
    quant = weights.type.quant
    require(weights.type.dtype is INT8 and not weights.is_packed and quant and not any(quant.zero_points))
    _, height, width, _ = conv.type.shape
    is_reused = isinstance(conv, DepthwiseConv2D) or height * width >= _LEAST_PIXELS
    require(is_reused, "its time goes into reading the weights, which would be four times as large")
    return replace(conv, weights=weights.decoded())


def _is_int16(tensor: Tensor) -> bool:
    return tensor.type.dtype is INT16 and tensor.type.is_real and not isinstance(tensor, Const)


def _fits_region(op: Op) -> bool:
    if not isinstance(op, _IN_REGIONS) or not is_rewritable(op):
        return False
    if isinstance(op, ops.Linear):
        return isinstance(op.weights, Const) and isinstance(op.bias, Const | None) and op.type.is_real
    return all(value.type.is_real for value in (*op.data_operands, *op.outputs))


def _in_float(op: Op, real: dict[Value, Value]) -> Op:
    """`real` holds the float values of quantized tensors, and gains those of the op's operands."""
    data = op.data_operands
    if isinstance(op, _AT_ONE_SCALE):
        require(len({value.type.quant for value in (*data, op, *op.outputs)}) == 1, f"{op.name} changes scale")
    if isinstance(op, ops.Linear):
        widened: Op = _layer_in_float(op, _real(op.x, real))
    elif isinstance(op, ops.Rsqrt):  # at zero the quantized kernel saturates, and XNNPACK's float one gives NaN
        widened = replace(op, x=ops.Maximum(_real(op.x, real), Const(_NEARLY_ZERO)))
    else:
        widened = op.with_inputs([_real(value, real) if value in data else value for value in op.inputs])
    return widened.typed(*(TensorType(type.shape) for type in op.types))


def _layer_in_float(op: ops.Linear, x: Value) -> ops.Linear:
    weights = constant(op.weights)
    if (scales := product_scales(op.x, weights)) is None:
        raise Decline
    bias = op.bias and Const(constant(op.bias).raw.ravel() * scales)
    if isinstance(op, ops.FullyConnected) and not op.keep_num_dims:  # GPUs go wrong if the layer flattens its input
        x = in_shape(x, (op.type.shape[0], weights.type.shape[1]))
    is_decodable = weights.type.dtype is INT8 and not weights.is_packed
    layer = replace(op, x=x, weights=weights.decoded() if is_decodable else Const(weights.rounded_values), bias=bias)
    return layer if isinstance(layer, DepthwiseConv2D) else replace(layer, quantized_bias_type=FLOAT32)


def _real(x: Value, real: dict[Value, Value]) -> Value:
    if x.type.quant and x not in real:
        real[x] = Const(x.rounded_values) if isinstance(x, Const) else Dequantize(x)
    return real.get(x, x)


def _saturated(value: Value, op: Op) -> Value:
    """The op's float result, kept within the range of its quantized one."""
    if op.type.quant is None or op.fixed_range or isinstance(op, _AT_ONE_SCALE):
        return value
    (low, high), bounds = op.type.real_range, op.bounds if isinstance(op, ops.Clamp) else ops.activation_of(op)
    if bounds.low < low:
        value = ops.Maximum(value, Const(low))
    return ops.Minimum(value, Const(high)) if high < bounds.high else value
