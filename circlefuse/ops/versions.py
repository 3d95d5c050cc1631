"""Operator versions. A runtime checks only their range, so a version left too low goes unseen in tests.

The numbers are those of TensorFlow's op_version.cc. Of an op without a typed record, only the type
of its data is looked at. One departure: an int16 convolution or dense layer gets the version that
brought its kernel, which TensorFlow gives only if the weights are int16 too.
"""

from collections.abc import Callable, Iterable

from circlefuse import ops
from circlefuse.ir import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT8, Const, Op, Opaque, TensorType, Value
from circlefuse.ir.sealed import initialize
from circlefuse.ops.releases import NEWEST, OLDEST, RELEASES, Release

# The version that an element type needs. A trailing "q" marks one that applies only when quantized.
_BY_TYPE: dict[str, dict[str, int]] = {
    kind: versions
    for kinds, versions in {
        "AVERAGE_POOL_2D MAX_POOL_2D MEAN REDUCE_MAX REDUCE_MIN": {"int8": 2, "int16": 3},
        "RELU6 TANH LOGISTIC MIRROR_PAD TOPK_V2": {"int8": 2, "int16": 3},
        "SOFTMAX": {"int8": 2, "int16": 3, "float16": 4},
        "MAXIMUM MINIMUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": {"int8": 2, "int16": 4},
        "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": {"int8": 2, "int16": 4},
        "SUM SQUARED_DIFFERENCE SPLIT_V LESS_EQUAL": {"int8": 2},
        "SPACE_TO_DEPTH DEPTH_TO_SPACE LOG_SOFTMAX L2_NORMALIZATION": {"int8": 2},
        "GREATER": {"int8": 2, "float16": 3},
        "SIN COS": {"float16": 2},
        "SIGN": {"int32": 2},
        "RANGE": {"int64": 2},
        "ARG_MAX ARG_MIN": {"int8": 2, "bool": 3},
        "REVERSE_V2": {"bool": 2, "int8": 3},
        "DYNAMIC_UPDATE_SLICE": {"float16": 3, "int16": 4, "int4": 5, "bfloat16": 6},
        "SELECT": {"int8": 2, "uint32": 4},
        "SELECT_V2": {"uint32": 2},
        "LESS GREATER_EQUAL": {"int8": 2, "int16": 3},
        "EQUAL": {"int8": 2, "string": 3, "int16": 5},
        "NOT_EQUAL": {"int8": 2, "string": 3, "int16": 4},
        "FLOOR_DIV": {"float32": 2, "int8": 3, "int16": 3},
        "FILL": {"bool": 2, "string": 2, "int8": 3, "int16": 3, "float16": 4},
        "EXP LOG SQRT REDUCE_PROD FLOOR_MOD": {"int8": 2, "int16": 2},
        "GELU": {"int8": 2, "uint8": 2, "float16": 3},
        "RELU": {"int8": 2, "uint8": 2, "int16": 3},
        "LEAKY_RELU": {"int16": 2},
        "RSQRT BATCH_MATMUL": {"int8": 2, "int16": 3},
        "ABS": {"int8": 2, "uint8": 2, "int16q": 3, "int16": 4, "int32": 5},
        "CONCATENATION": {"int8": 2, "int16": 3, "uint32": 4, "int4": 5, "float16": 6},
        "PACK": {"int8": 2, "int16": 3, "uint32": 4},
        "PAD PADV2": {"int8": 2, "int16": 3, "bool": 5},
        "TRANSPOSE": {"int8": 2, "bool": 3, "int16": 5, "int4": 7, "bfloat16": 8, "float16": 9},
        "SLICE": {"int8": 2, "string": 3, "int16": 4, "uint32": 6, "int4": 7, "float16": 8},
        "STRIDED_SLICE": {"int8": 2, "bool": 3, "string": 5, "uint32": 7},
        "SPLIT": {"int8": 2, "int32": 3, "int16": 4},
        "UNPACK": {"int8": 2, "uint8": 2, "bool": 3, "int16": 4, "float16": 5, "bfloat16": 5},
        "GATHER": {"int8": 2, "bool": 3, "int16": 4, "int4": 7},
        "GATHER_ND": {"string": 2, "int16": 3, "bool": 5},
        "TILE": {"string": 2, "int8": 3},
        "SQUEEZE": {"string": 2},
        "BROADCAST_TO": {"int8": 3, "int16": 3, "float16": 5},
        "ADD": {"int8": 2, "int16q": 3, "int64": 4, "int16": 5, "float16": 6},
        "SUB": {"int8": 2, "int64": 4, "int16": 5},
        "MUL": {"int8": 2, "int16q": 4, "int64": 5, "complex64": 6, "int16": 7, "uint32": 7, "float16": 8},
        "DEQUANTIZE": {"int8": 2, "int16": 3, "float16": 3, "int4": 6, "int2": 7, "uint4": 8},
        "QUANTIZE": {"int4": 4, "uint4": 5},
        "CAST": {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "int4": 6, "bfloat16": 7, "int2": 8,
                 "uint4": 8},
    }.items()
    for kind in kinds.split()
}  # fmt: skip

# The version that operands of more than four dimensions need; the binary ops, only if they broadcast.
_ABOVE_RANK_4 = {
    "PAD": 4, "PADV2": 4, "TRANSPOSE": 4, "SLICE": 5, "STRIDED_SLICE": 4, "SELECT": 3, "SUB": 3, "DIV": 2,
    "MAXIMUM": 3, "MINIMUM": 3,
}  # fmt: skip

_SELECTIONS = ops.Select, ops.SelectV2
_PLAIN_TYPES = (BOOL, FLOAT32, INT8, UINT8, INT16, INT32, INT64)


def required_version(op: Op) -> int:
    """The lowest version whose kernel has all that this op uses."""
    if (version := op._required_version) is None:
        initialize(op, "_required_version", version := _required_version(op))
    return version


def _required_version(op: Op) -> int:
    if isinstance(op, ops.Linear):
        for version, applies in _LINEAR[op.kind](op):
            if applies:
                return version
        return 1
    operands = (op.a,) if isinstance(op, _SELECTIONS) else op.data_operands
    if not operands:
        return 1
    type = operands[0].type
    of_result = _by_type(op.kind, op.type) if isinstance(op, ops.Conversion) else 1
    return max(_by_type(op.kind, type), of_result, _by_rank(op, type), _by_options(op, type))


def first_runtime(kind: str, version: int) -> Release:
    """The first release that runs this version of an op. A custom op, or one of Circle's, waits for none."""
    if kind not in RELEASES:
        return OLDEST
    return RELEASES[kind][max(version, 1) - 1] if version <= len(RELEASES[kind]) else NEWEST


def stored_version(op: Op) -> int:
    """The version that a file gives the op. One that no rewrite has touched keeps its own."""
    return op.version if op._wire is not None else max(op.version, required_version(op))


def newest_versions(all_ops: Iterable[Op]) -> dict[str, int]:
    """For each kind of op, its highest version."""
    return dict(sorted({(op.kind, stored_version(op)) for op in all_ops}))


def lowest_version(op: Op) -> int:
    """The lowest that the op could be given. Its file is believed where this module may not know all that it uses."""
    types = [value.type for value in (*op.inputs, *op.outputs) if value is not None]
    is_plain = all(type.ranked and type.dtype in _PLAIN_TYPES for type in types)
    is_known = is_plain and not isinstance(op, Opaque | ops.Composite)
    return required_version(op) if is_known else max(op.version, required_version(op))


def needed_release(op: Op, version: int | None = None) -> Release:
    """The first release that loads the op, in its own version or this one, and has all that it uses.

    A file may understate that.
    """
    return max(first_runtime(op.kind, version or max(op.version, required_version(op))), _unversioned(op))


def _unversioned(op: Op) -> Release:
    """Some forms came without a new version, so that earlier releases load them and compute wrong numbers."""
    for tensor in op.input_tensors:
        if tensor._companions:  # blockwise quantization
            return 2, 20, 0
    return (2, 10, 0) if isinstance(op, ops.FullyConnected) and _per_channel(op) else OLDEST


def _by_type(kind: str, type: TensorType) -> int:
    versions, name = _BY_TYPE.get(kind, {}), type.dtype.name.lower()
    return (type.quant and versions.get(f"{name}q")) or versions.get(name, 1)


def _by_rank(op: Op, type: TensorType) -> int:
    if op.kind not in _ABOVE_RANK_4 or (
        isinstance(op, ops.Binary) and type.is_static and type.shape == op.b.type.shape
    ):
        return 1
    results = op.outputs if isinstance(op, Opaque) else (op,)  # a damaged op may have none
    return _ABOVE_RANK_4[op.kind] if type.rank > 4 or any(result.type.rank > 4 for result in results) else 1


def _by_options(op: Op, type: TensorType) -> int:
    match op:
        case ops.Mul() if type.quant and op.b.type.quant and op.type.quant:
            return 3 if type.quant.scale * op.b.type.quant.scale >= op.type.quant.scale else 1
        case ops.Binary():
            return 1
        case ops.Resize() if op.half_pixel_centers or (op.align_corners and isinstance(op, ops.ResizeNearestNeighbor)):
            return 3
        case ops.Transpose() if type.rank > 5:
            return 6 if type.rank == 6 else 8
        case ops.StridedSlice() if op.ellipsis_mask or op.new_axis_mask:
            return 6
        case ops.Gather() | ops.GatherNd() if op.indices.type.dtype is INT16:
            return 6 if isinstance(op, ops.Gather) else 4
        case ops.Gather() if op.batch_dims:
            return 5
        case ops.BatchMatMul() if op.b.type.dtype.name in ("INT2", "INT4", "UINT4"):
            return 5
        case ops.BatchMatMul() if op.asymmetric_quantize_inputs and op.b.type.dtype is not type.dtype:
            return 4
        case ops.SpaceToBatch() | ops.BatchToSpace() if type.rank != 4:
            return 3
        case ops.Quantize() if op.type.quant and op.type.quant.per_channel:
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
        (8, isinstance(op.weights, Const) and op.weights.is_sparse),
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
