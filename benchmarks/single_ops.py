"""One op of each kind, in any size and precision: what the targets' tables are measured on."""

from collections.abc import Callable
from functools import partial

import numpy as np

from circlefuse import ops
from circlefuse.ir import (
    FLOAT32,
    INT8,
    INT16,
    QUANTIZED_TYPES,
    UINT8,
    Const,
    DType,
    Op,
    Quantization,
    Tensor,
    TensorType,
    Value,
)
from circlefuse.ir.encoding import weight_quantization
from circlefuse.ops import Padding, vector
from circlefuse.targets.gates.depthwise import MOST_FLOAT_CHANNELS
from circlefuse.testing import positive, randn

Builder = Callable[[Value], Op]
"""Makes an op on an NHWC image."""

_UNARY = (
    ops.Abs, ops.Ceil, ops.Cos, ops.Elu, ops.Exp, ops.Floor, ops.Gelu, ops.HardSwish, ops.Log, ops.Logistic, ops.Neg,
    ops.Relu, ops.Relu0To1, ops.Relu6, ops.ReluN1To1, ops.Round, ops.Rsqrt, ops.Sin, ops.Softmax, ops.Sqrt, ops.Square,
    ops.Tanh,
)  # fmt: skip
_BINARY = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Maximum, ops.Minimum, ops.SquaredDifference, ops.Prelu, ops.Pow)


def single_op(build: Builder, size: int, channels: int, precision: str) -> Op | None:
    """An unplaced op on inputs of its own, or None if it has no such precision."""
    dtype = FLOAT32 if precision == "hybrid" else DType.named(precision.upper())
    op = build(Tensor(TensorType((1, size, size, channels), dtype, quantization_for(dtype)), "input"))
    if precision == "hybrid":
        if not (isinstance(op, ops.Linear) and isinstance(op.weights, Const)):
            return None
        values = op.weights.values
        narrow = Const.quantized(values, weight_quantization(values, INT8, op.out_axis), INT8)
        return op.with_inputs([narrow if value is op.weights else value for value in op.inputs])
    if isinstance(op, ops.Quantize | ops.Dequantize):
        return op
    return op.typed(*(type.with_quant(quantization_for(dtype, op)) for type in op.types))


def results_of(op: Op) -> list[Value]:
    return [op.result(index) for index in range(len(op.types))]


def quantization_for(dtype: DType, op: Op | None = None) -> Quantization | None:
    if dtype not in QUANTIZED_TYPES:
        return None
    if not isinstance(op, ops.Logistic | ops.Softmax | ops.Tanh):
        return Quantization.of(2.0**-12) if dtype is INT16 else Quantization.of(0.05, dtype.limits[0] + 100)
    if dtype is INT16:  # kernels prescribe these parameters
        return Quantization.of(2.0**-15)
    least = dtype.limits[0]
    return Quantization.of(1 / 128, least + 128) if isinstance(op, ops.Tanh) else Quantization.of(1 / 256, least)


def _depth(x: Value) -> int:
    return x.type.shape[-1]


def _other(x: Value, *shape: int) -> Tensor:
    return Tensor(x.type.with_shape(shape or x.type.shape), "other")


def _weights(*shape: int) -> Const:
    return Const(positive(*shape).values * np.sign(randn(*shape).values) / 16)


def _conv(x: Value, kernel: int, widening: float = 1, stride: int = 1, groups: int = 1) -> Op:
    outputs = max(round(_depth(x) * widening), 1)
    groups = groups if _depth(x) % groups == 0 else _depth(x)
    return ops.Conv2D(x, _weights(outputs, kernel, kernel, _depth(x) // groups), randn(outputs), (stride, stride))


def _conv_to(x: Value, kernel: tuple[int, int], outputs: int) -> Op:
    return ops.Conv2D(x, _weights(outputs, *kernel, _depth(x)), randn(outputs))


def _one_scale(conv: Op) -> Op:
    """On floats this is hybrid."""
    x, weights, bias = conv.inputs
    return conv.with_inputs([x, Const.quantized(weights.values, Quantization.of(0.001), INT8), bias])


def _depthwise(x: Value, kernel: int, stride: int = 1, multiplier: int = 1) -> Op:
    outputs = _depth(x) * min(multiplier, MOST_FLOAT_CHANNELS // _depth(x))
    return ops.DepthwiseConv2D(x, _weights(1, kernel, kernel, outputs), randn(outputs), (stride, stride))


def _transposed(x: Value, kernel: int, stride: int = 2, activation: ops.Activation = ops.Activation.NONE) -> Op:
    _, size, _, depth = x.type.shape
    shape, weights = vector((1, stride * size, stride * size, depth)), _weights(depth, kernel, kernel, depth)
    return ops.TransposeConv(shape, weights, x, randn(depth), (stride, stride), activation=activation)


def _transposed_to(x: Value, kernel: int, outputs: int) -> Op:
    _, size, _, depth = x.type.shape
    shape, weights = vector((1, 2 * size, 2 * size, outputs)), _weights(outputs, kernel, kernel, depth)
    return ops.TransposeConv(shape, weights, x, randn(outputs), (2, 2))


def _in_groups_of(x: Value, kernel: int, depth: int) -> Op:
    return _conv(x, kernel, groups=max(_depth(x) // depth, 1))


def _depthwise_row(x: Value, taps: int) -> Op:
    return ops.DepthwiseConv2D(x, _weights(1, 1, taps, _depth(x)), randn(_depth(x)))


def _pixel_shuffle(x: Value) -> Op:
    return ops.DepthToSpace(_other(x, *x.type.shape[:3], 4 * _depth(x)), 2)


def _dense(x: Value, units: int) -> Op:
    return ops.FullyConnected(x, _weights(units, _depth(x)), randn(units))


def _pool(kind: type[ops.Pool], x: Value, kernel: int, stride: int) -> Op:
    return kind(x, (kernel, kernel), (stride, stride), Padding.SAME)


def _resize(kind: type[ops.Resize], x: Value, factor: int) -> Op:
    return kind(x, vector((factor * x.type.shape[1],) * 2))


def _strided(x: Value, stride: int) -> Op:
    end = (*x.type.shape[:3], _depth(x) - 1)
    return ops.StridedSlice(x, vector((0, 0, 0, 0)), vector(end), vector((1, stride, stride, 1)))


def _margins(dtype: type = np.int32) -> Const:
    return Const(np.array([[0, 0], [1, 1], [1, 1], [0, 0]], dtype))


def _fill(x: Value) -> Const:
    quant = x.type.quant
    return Const(-1.0) if quant is None else Const.quantized(np.array(-1.0), quant, x.type.dtype)


def _limit(x: Value, *shape: int) -> Const:
    """MAXIMUM and MINIMUM want every operand on one grid."""
    values, quant = positive(*shape), x.type.quant
    return values if quant is None else Const.quantized(values.values, quant, x.type.dtype)


def _requantized(type: TensorType) -> TensorType:
    if type.quant is None:
        return TensorType(type.shape, UINT8, Quantization.of(0.07, 128))
    return type.with_quant(Quantization.of(type.quant.scale * 1.5, type.quant.zero_point))


def _binary(kind: type[ops.Binary]) -> dict[str, Builder]:
    return {
        kind.kind: lambda x: kind(x, _other(x)),
        f"{kind.kind} of a scalar": lambda x: kind(x, _limit(x)),
        f"{kind.kind} of a vector": lambda x: kind(x, _limit(x, _depth(x))),
        f"{kind.kind} of a computed vector": lambda x: kind(x, _other(x, 1, 1, 1, _depth(x))),
    }


TIMED: dict[str, Builder] = {
    **{kind.kind: kind for kind in _UNARY},
    **{name: build for kind in _BINARY for name, build in _binary(kind).items()},
    "LEAKY_RELU": partial(ops.LeakyRelu, alpha=0.2),
    "QUANTIZE": lambda x: ops.Quantize(x).typed(TensorType(x.type.shape, INT8, Quantization.of(0.07))),
    "QUANTIZE to the same type": lambda x: ops.Quantize(x).typed(_requantized(x.type)),
    "DEQUANTIZE": ops.Dequantize,
    **{f"CONV_2D 1x1, {w} times as wide": partial(_conv, kernel=1, widening=w) for w in (0.1, 0.5, 1, 4)},
    **{f"CONV_2D 3x3, {w} times as wide": partial(_conv, kernel=3, widening=w) for w in (0.25, 1)},
    **{f"CONV_2D {k}x{k} with a stride": partial(_conv, kernel=k, stride=2) for k in (1, 3)},
    **{f"CONV_2D in {g} groups": partial(_conv, kernel=3, groups=g) for g in (4, 1 << 16)},
    **{f"DEPTHWISE_CONV_2D {k}x{k}": partial(_depthwise, kernel=k) for k in (1, 3, 5)},
    **{f"DEPTHWISE_CONV_2D {k}x{k} with a stride": partial(_depthwise, kernel=k, stride=2) for k in (1, 2, 3)},
    "DEPTHWISE_CONV_2D with a multiplier": partial(_depthwise, kernel=3, multiplier=2),
    **{f"TRANSPOSE_CONV {k}x{k}": partial(_transposed, kernel=k) for k in (2, 3)},
    **{f"FULLY_CONNECTED to {units}": partial(_dense, units=units) for units in (10, 64, 256)},
    "BATCH_MATMUL": lambda x: ops.BatchMatMul(x, _other(x), adj_y=True),
    **{
        f"{kind.kind} {k}x{k} by {s}": partial(_pool, kind, kernel=k, stride=s)
        for kind in (ops.MaxPool2D, ops.AveragePool2D)
        for k, s in ((1, 2), (2, 2), (3, 1), (3, 2))
    },
    "AVERAGE_POOL_2D of all": lambda x: ops.AveragePool2D(x, (x.type.shape[1], x.type.shape[2])),
    **{
        f"{kind.kind} over {axes}": partial(kind, axis=vector(axes), keep_dims=True)
        for kind in (ops.Mean, ops.Sum, ops.ReduceMax, ops.ReduceMin)
        for axes in ((1, 2), (3,))
    },
    **{f"MEAN over {axes}": partial(ops.Mean, axis=vector(axes), keep_dims=True) for axes in ((1,), (2,))},
    **{kind.kind: partial(_resize, kind, factor=2) for kind in (ops.ResizeBilinear, ops.ResizeNearestNeighbor)},
    "RESHAPE": lambda x: ops.Reshape(x, vector((1, x.type.size)), (1, x.type.size)),
    **{f"TRANSPOSE {p}": partial(ops.Transpose, perm=vector(p)) for p in ((0, 3, 1, 2), (0, 2, 3, 1))},
    "PAD": lambda x: ops.Pad(x, _margins()),
    "PADV2": lambda x: ops.PadV2(x, _margins(), _fill(x)),
    "MIRROR_PAD": lambda x: ops.MirrorPad(x, _margins(), ops.MirrorPadMode.SYMMETRIC),
    "SLICE": lambda x: ops.Slice(x, vector((0, 0, 0, 1)), vector((*x.type.shape[:3], _depth(x) // 2))),
    **{f"STRIDED_SLICE by {s}": partial(_strided, stride=s) for s in (1, 2)},
    "SPLIT": lambda x: ops.Split(Const(3), x, 2),
    "SPLIT_V": lambda x: ops.SplitV(x, vector((1, _depth(x) - 1)), Const(3), 2),
    **{f"CONCATENATION on {a}": lambda x, a=a: ops.Concatenation((x, _other(x)), a) for a in (1, 3)},
    "PACK": lambda x: ops.Pack((x, _other(x)), 1),
    "UNPACK": lambda x: ops.Unpack(x, 1, 0),
    "TILE": lambda x: ops.Tile(x, vector((1, 2, 1, 1))),
    "BROADCAST_TO": lambda x: ops.BroadcastTo(x, vector((2, *x.type.shape[1:]))),
    "GATHER": lambda x: ops.Gather(x, vector(tuple(range(x.type.shape[1]))[::-1]), 1),
    "GATHER_ND": lambda x: ops.GatherNd(x, Const([[0, 1], [0, 0]])),
    "SQUEEZE": lambda x: ops.Squeeze(x, (0,)),
    "EXPAND_DIMS": lambda x: ops.ExpandDims(x, Const(0)),
    "SPACE_TO_BATCH_ND": lambda x: ops.SpaceToBatch(x, vector((2, 2)), Const([[1, 1], [1, 1]])),
}

_BY_PIXEL = (
    "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D", "SOFTMAX", "CONCATENATION", "TRANSPOSE (", "SUM",
    "REDUCE_MAX", *(f"{kind.kind} of a" for kind in _BINARY),
)  # fmt: skip

# Vector kernels work in tiles of channels and taps, whose sizes show only on many shapes.
TILED: dict[str, Builder] = {
    **{
        f"CONV_2D {kernel} to {outputs}": partial(_conv_to, kernel=kernel, outputs=outputs)
        for kernel in ((1, 1), (1, 2), (3, 2), (3, 3))
        for outputs in (3, 8, 12, 16, 18, 24, 42, 64)
    },
    **{f"CONV_2D {k}x{k} by {n}": partial(_in_groups_of, kernel=k, depth=n) for k in (3, 7) for n in (4, 8)},
    **{
        f"DEPTHWISE_CONV_2D {k}x{k} with a multiplier of {n}": partial(_depthwise, kernel=k, stride=2, multiplier=n)
        for k, n in ((5, 4), (3, 8), (5, 16), (3, 32))
    },
    **{f"DEPTHWISE_CONV_2D 1x{taps}": partial(_depthwise_row, taps=taps) for taps in (6, 14, 21, 31)},
    "DEPTHWISE_CONV_2D 7x7": partial(_depthwise, kernel=7),
    **{f"TRANSPOSE_CONV {k}x{k} to {n}": partial(_transposed_to, kernel=k, outputs=n) for k in (2, 4) for n in (2, 24)},
    "DEPTH_TO_SPACE": _pixel_shuffle,
    # Ops from above, on few channels and with other runs for their inner loops.
    **{name: build for name, build in TIMED.items() if name.startswith(_BY_PIXEL)},
    **{f"{k.kind} of a column": lambda x, k=k: k(x, _other(x, *x.type.shape[:3], 1)) for k in _BINARY},
    "GATHER of channels": lambda x: ops.Gather(x, vector(tuple(range(_depth(x))) * 2), 3),
    "SLICE of rows": lambda x: ops.Slice(x, vector((0, 1, 0, 0)), vector((1, -1, -1, -1))),
    "PAD of channels": lambda x: ops.Pad(x, Const(np.array([[0, 0], [0, 0], [0, 0], [0, 8]], np.int32))),
    "PACK on the last axis": lambda x: ops.Pack((x, _other(x)), 4),
    "CONCATENATION of columns": lambda x: ops.Concatenation(tuple(_other(x, x.type.size, 1) for _ in range(3)), 1),
    "BATCH_MATMUL as it stands": lambda x: ops.BatchMatMul(x, _other(x, 1, x.type.shape[1], _depth(x), 24)),
}

# Their cost is that of an op above, but a back end may draw its line between the two.
UNTIMED: dict[str, Builder] = {
    "PAD by int64 amounts": lambda x: ops.Pad(x, _margins(np.int64)),
    "SLICE at int64 bounds": lambda x: ops.Slice(x, Const(np.zeros(4, np.int64)), Const(np.ones(4, np.int64))),
    "STRIDED_SLICE that drops an axis": lambda x: ops.StridedSlice(
        x, vector((0, 1, 0, 0)), vector(x.type.shape), vector((1, 1, 1, 1)), shrink_axis_mask=2
    ),
    "ADD of next to nothing": lambda x: ops.Add(x, Const(1e-5)),
    "CONV_2D with one scale": lambda x: _one_scale(_conv(x, 3)),
    "SPLIT in eight": lambda x: ops.Split(Const(3), x, 8),
    "CONCATENATION of eight": lambda x: ops.Concatenation((x,) * 8, 3),
    "CONCATENATION with a constant": lambda x: ops.Concatenation((x, _limit(x, *x.type.shape)), 1),
    "MAX_POOL_2D 1x1": partial(_pool, ops.MaxPool2D, kernel=1, stride=1),
    "MAX_POOL_2D 2x2 by 3": partial(_pool, ops.MaxPool2D, kernel=2, stride=3),
    "AVERAGE_POOL_2D 2x2 by 3": partial(_pool, ops.AveragePool2D, kernel=2, stride=3),
    "MAX_POOL_2D 5x5 by 4": partial(_pool, ops.MaxPool2D, kernel=5, stride=4),
    "AVERAGE_POOL_2D 9x9": partial(_pool, ops.AveragePool2D, kernel=9, stride=1),
    "CONV_2D by 4": partial(_conv, kernel=5, stride=4),
    "DEPTHWISE_CONV_2D by 4": partial(_depthwise, kernel=5, stride=4),
    "TRANSPOSE_CONV by 3": partial(_transposed, kernel=3, stride=3),
    "TRANSPOSE_CONV with a RELU": partial(_transposed, kernel=2, activation=ops.Activation.RELU),
    "FULLY_CONNECTED by computed weights": lambda x: ops.FullyConnected(x, _other(x, 4, _depth(x))),
    **{f"{k.kind} by 3": partial(_resize, k, factor=3) for k in (ops.ResizeBilinear, ops.ResizeNearestNeighbor)},
}
