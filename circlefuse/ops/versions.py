"""Operator versions. A runtime checks only their range, so a version left too low goes unseen in tests."""

from collections.abc import Callable

from circlefuse import ops
from circlefuse.ir import FLOAT32, INT8, INT16, Const, Op, TensorType, Value

# The version that an element type needs. A trailing "q" marks one that applies only when quantized.
_BY_TYPE: dict[str, dict[str, int]] = {
    kind: versions
    for kinds, versions in {
        "AVERAGE_POOL_2D MAX_POOL_2D MEAN REDUCE_MAX REDUCE_MIN": {"int8": 2, "int16": 3},
        "RELU6 SOFTMAX TANH LOGISTIC MIRROR_PAD": {"int8": 2, "int16": 3},
        "MAXIMUM MINIMUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": {"int8": 2, "int16": 4},
        "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": {"int8": 2, "int16": 4},
        "SUM SQUARED_DIFFERENCE": {"int8": 2},
        "EXP LOG SQRT REDUCE_PROD": {"int8": 2, "int16": 2},
        "GELU": {"int8": 2, "uint8": 2},
        "RELU": {"int8": 2, "uint8": 2, "int16": 3},
        "LEAKY_RELU": {"int16": 2},
        "RSQRT BATCH_MATMUL": {"int8": 2, "int16": 3},
        "ABS": {"int8": 2, "uint8": 2, "int16q": 3, "int16": 4, "int32": 5},
        "CONCATENATION PACK": {"int8": 2, "int16": 3, "uint32": 4},
        "PAD PADV2": {"int8": 2, "int16": 3, "bool": 5},
        "TRANSPOSE": {"int8": 2, "bool": 3, "int16": 5},
        "SLICE": {"int8": 2, "string": 3, "int16": 4, "uint32": 6},
        "STRIDED_SLICE": {"int8": 2, "bool": 3, "string": 5, "uint32": 7},
        "SPLIT": {"int8": 2, "int32": 3, "int16": 4},
        "SPLIT_V": {"int8": 2},
        "UNPACK": {"int8": 2, "uint8": 2, "bool": 3, "int16": 4},
        "GATHER": {"int8": 2, "bool": 3, "int16": 4},
        "GATHER_ND": {"string": 2, "int16": 3, "bool": 5},
        "TILE": {"string": 2, "int8": 3},
        "SQUEEZE": {"string": 2},
        "BROADCAST_TO": {"int8": 3, "int16": 3},
        "ADD": {"int8": 2, "int16q": 3, "int64": 4, "int16": 5, "float16": 6},
        "SUB": {"int8": 2, "int64": 4, "int16": 5},
        "MUL": {"int8": 2, "int16q": 4, "int64": 5, "complex64": 6, "int16": 7, "uint32": 7, "float16": 8},
        "DEQUANTIZE": {"int8": 2, "int16": 3, "float16": 3, "int4": 6},
    }.items()
    for kind in kinds.split()
}  # fmt: skip

# The version that operands of more than four dimensions need.
_ABOVE_RANK_4 = {
    "PAD": 4, "PADV2": 4, "TRANSPOSE": 4, "SLICE": 5, "STRIDED_SLICE": 4, "SUB": 3, "DIV": 2,
    "MAXIMUM": 3, "MINIMUM": 3,
}  # fmt: skip

# The first TFLite release with each version of an op, from version 1 up. Ops not listed are in 1.14.
_RELEASES = {
    kind: releases.split()
    for kinds, releases in {
        "AVERAGE_POOL_2D MAX_POOL_2D SOFTMAX TANH LOGISTIC PACK CONCATENATION": "1.14 1.14 2.3 2.14",
        "RELU6 REDUCE_MAX REDUCE_MIN": "1.14 1.14 2.5",
        "MAXIMUM MINIMUM": "1.14 1.14 2.3 2.3",
        "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": "1.14 1.14 2.3 2.12",
        "PAD PADV2": "1.14 1.14 2.4 2.6 2.20",
        "DIV LEAKY_RELU SPLIT_V": "1.14 2.3",
        "SQUARED_DIFFERENCE SQUEEZE": "1.14 2.5",
        "ABS": "1.14 2.4 2.5 2.6 2.12",
        "ADD": "1.14 1.14 2.4 2.6 2.13 2.23",
        "BATCH_MATMUL": "2.3 2.3 2.4 2.5",
        "BROADCAST_TO": "2.5 2.5 2.5",
        "CONV_2D": "1.14 1.14 1.14 2.3 2.4 2.9 2.11 2.15",
        "DEPTHWISE_CONV_2D": "1.14 1.14 1.14 2.2 2.3 2.3 2.11",
        "DEQUANTIZE": "1.14 1.14 1.15 2.2 2.7 2.18",
        "EXP": "1.14 2.12",
        "FULLY_CONNECTED": "1.14 1.14 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21",
        "GATHER": "1.14 1.14 1.15 2.4 2.5",
        "GATHER_ND": "1.14 2.3 2.5 2.13 2.16",
        "GELU": "2.9 2.9",
        "HARD_SWISH": "1.15",
        "LOG": "1.14 2.15",
        "MEAN": "1.14 1.14 2.4",
        "MIRROR_PAD": "1.14 2.3 2.12",
        "MUL": "1.14 1.14 1.15 2.3 2.6 2.11 2.13 2.23",
        "QUANTIZE": "1.14 1.15 2.7",
        "REDUCE_PROD": "1.14 2.6",
        "RELU": "1.14 2.1 2.5",
        "RELU_0_TO_1": "2.10",
        "RESIZE_BILINEAR": "1.14 1.14 2.2 2.5",
        "RESIZE_NEAREST_NEIGHBOR": "1.14 1.14 2.3 2.4",
        "RSQRT": "1.14 2.5 2.15",
        "SELECT_V2": "2.2",
        "SLICE": "1.14 1.14 1.14 2.4 2.5 2.14",
        "SPLIT": "1.14 1.14 1.14 2.3",
        "SQRT": "1.14 2.21",
        "STABLEHLO_COMPOSITE": "2.17",
        "STRIDED_SLICE": "1.14 1.14 2.1 2.2 2.5 2.6 2.14",
        "SUB": "1.14 1.14 2.3 2.4 2.4",
        "SUM": "1.14 1.15",
        "TILE": "1.14 2.2 2.8",
        "TRANSPOSE": "1.14 1.14 1.15 2.3 2.4 2.12",
        "TRANSPOSE_CONV": "1.14 2.2 2.3 2.13 2.15",
        "UNPACK": "1.14 1.14 2.2 2.3",
    }.items()
    for kind in kinds.split()
}


def required_version(op: Op) -> int:
    """The lowest version whose kernel has all that this op uses."""
    if isinstance(op, ops.Linear):
        return next((version for version, applies in _LINEAR[op.kind](op) if applies), 1)
    data = op.x if isinstance(op, ops.Movement) else next(iter(op.inputs), None)
    if data is None:
        return 1
    type, by_type = data.type, _BY_TYPE.get(op.kind, {})
    return max(
        (type.quant and by_type.get(f"{type.dtype}q")) or by_type.get(f"{type.dtype}", 1),
        _ABOVE_RANK_4.get(op.kind, 1) if op.outputs and max(type.rank, op.type.rank) > 4 else 1,
        _by_options(op, type),
    )


def first_runtime(kind: str, version: int) -> tuple[int, ...]:
    """The first release that runs this version of an op."""
    releases = _RELEASES.get(kind, ["1.14"])
    return (*map(int, releases[min(version, len(releases)) - 1].split(".")), 0)


def _by_options(op: Op, type: TensorType) -> int:
    match op:
        case ops.Mul() if type.quant and op.b.type.quant and op.type.quant:
            return 3 if type.quant.scale * op.b.type.quant.scale >= op.type.quant.scale else 1
        case ops.Resize() if op.half_pixel_centers or (op.align_corners and isinstance(op, ops.ResizeNearestNeighbor)):
            return 3
        case ops.Transpose() if type.rank > 5:
            return 6
        case ops.StridedSlice() if op.ellipsis_mask or op.new_axis_mask:
            return 6
        case ops.Gather() if op.batch_dims:
            return 5
        case ops.BatchMatMul() if op.asymmetric_quantize_inputs and op.b.type.dtype is not type.dtype:
            return 4
        case ops.SpaceToBatch() | ops.BatchToSpace() if type.rank != 4:
            return 3
        case ops.Quantize() if op.type.dtype is INT16:
            return 2
        case ops.BroadcastTo():
            return 2  # version 1 was withdrawn
    return 5 if op.kind == "DEQUANTIZE" and type.quant and type.quant.per_channel else 1


def _is(value: Value, name: str) -> bool:
    return value.type.dtype.name == name


def _per_channel(op: ops.Linear) -> bool:
    return op.weights.type.quant is not None and op.weights.type.quant.per_channel


def _has_bias_type(op: ops.Conv2D | ops.FullyConnected | ops.TransposeConv) -> bool:
    return op.x.type.dtype is INT16 and op.quantized_bias_type is not FLOAT32


_Cases = list[tuple[int, bool]]  # the first that applies wins


def _conv(op: ops.Conv2D) -> _Cases:
    return [
        (8, _has_bias_type(op)),
        (6, op.groups > 1),
        (4, op.x.type.dtype is INT16),
        (7, _is(op.weights, "INT4")),
        (3, op.x.type.dtype is INT8),
        (5, op.is_hybrid and _per_channel(op)),
        (2, op.is_hybrid),
    ]


def _depthwise(op: ops.DepthwiseConv2D) -> _Cases:
    return [
        (5, op.x.type.dtype is INT16),
        (6, op.is_hybrid and _per_channel(op)),
        (4, op.is_hybrid),
        (7, _is(op.weights, "INT4")),
        (3, op.x.type.dtype is INT8),
        (2, op.dilation != (1, 1)),
    ]


def _dense(op: ops.FullyConnected) -> _Cases:
    return [
        (14, _is(op.weights, "INT2")),
        (13, op.x.type.dtype is INT16 and _is(op.weights, "INT4")),
        (12, op.is_hybrid and _per_channel(op)),
        (11, _has_bias_type(op)),
        (10, _is(op.weights, "INT4")),
        (9, op.is_hybrid and op.asymmetric_quantize_inputs),
        (8, isinstance(op.weights, Const) and "sparsity" in (op.weights.wire or {})),
        (7, op.x.type.dtype is INT16),
        (5, op.keep_num_dims),
        (4, op.x.type.dtype is INT8),
        (3, op.is_hybrid),
    ]


def _transpose_conv(op: ops.TransposeConv) -> _Cases:
    return [
        (5, _has_bias_type(op)),
        (4, op.activation is not ops.Activation.NONE),
        (3, op.bias is not None),
        (2, op.weights.type.dtype is INT8),
    ]


_LINEAR: dict[str, Callable[..., _Cases]] = {
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _depthwise,
    "FULLY_CONNECTED": _dense,
    "TRANSPOSE_CONV": _transpose_conv,
}
