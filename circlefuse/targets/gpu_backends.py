"""LiteRT's two GPU back ends: the classic delegate (OpenCL, OpenGL, Metal), and ML Drift behind `CompiledModel`.

Both run one partition, the one with the most ops. So an op that is refused takes the smaller side of the graph to the
CPU with it. Both read the first axis of every tensor as the batch.

The limits are those of LiteRT's source of August 2026. ML Drift's were also run, in ai-edge-litert 2.4.1, and the
tests hold them against that accelerator.
"""

import math
from collections.abc import Mapping
from functools import partial

from circlefuse import ops
from circlefuse.ir import INT64, UINT8, Const, Decline, Decode, Op, Tensor, TensorType, Value, integers
from circlefuse.ir.types import may_be_equal
from circlefuse.ops.axes import at_rank
from circlefuse.ops.versions import stored_version
from circlefuse.targets import drift_faults, limits
from circlefuse.targets.backend import Backend
from circlefuse.targets.profile import objection

_HIGHEST_RANK = 4
_ANY = math.inf


def _each(versions: Mapping[str, float]) -> dict[str, float]:
    return {kind: version for kinds, version in versions.items() for kind in kinds.split()}


# The kinds of op, each with the highest version that is taken. ML Drift overrides some.
_SHARED_KINDS = _each(
    {
        "CUMSUM GATHER ONE_HOT PRELU RESHAPE SELECT SELECT_V2": 1,
        "ABS COS ELU EXP FLOOR GELU LEAKY_RELU LOG LOGISTIC NEG RELU RELU6 RSQRT SIGN SIN SQRT SQUARE TANH": 2,
        "ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE SUB": 2,
        "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND NOT_EQUAL": 2,
        "AVERAGE_POOL_2D CONCATENATION MAX_POOL_2D MIRROR_PAD PAD PADV2 QUANTIZE SLICE SOFTMAX SPACE_TO_DEPTH": 2,
        "DEQUANTIZE MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR TRANSPOSE_CONV": 3,
        "LSTM STRIDED_SLICE TRANSPOSE": 4,
        "CONV_2D DEPTHWISE_CONV_2D": 6,
        "FULLY_CONNECTED": 9,
        "ADD_N BATCH_MATMUL CAST DEPTH_TO_SPACE HARD_SWISH PACK RELU_N1_TO_1": _ANY,
        "MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SPLIT SPLIT_V SUM TILE UNPACK": _ANY,
        "CUSTOM:Convolution2DTransposeBias CUSTOM:MaxPoolingWithArgmax2D CUSTOM:MaxUnpooling2D": _ANY,
    }
)
_CLASSIC_KINDS = _SHARED_KINDS | _each({"DENSIFY RELU_0_TO_1": _ANY})
_DRIFT_KINDS = _SHARED_KINDS | _each(
    {
        "STRIDED_SLICE": 2,
        "FLOOR_DIV GELU": 3,
        "MAXIMUM MINIMUM SOFTMAX": 4,
        "ABS MIRROR_PAD PAD PADV2": 5,
        "ADD CONCATENATION": 6,
        "MUL SLICE": 8,
        "TRANSPOSE": 9,
        "FULLY_CONNECTED": 14,
        "ARG_MAX ATAN2 CEIL DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER REVERSE_V2 ROUND TOPK_V2": _ANY,
        "BITCAST BITWISE_XOR LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY RIGHT_SHIFT STABLEHLO_COMPOSITE": _ANY,
    }
)
_DRIFT_FLOAT_KINDS = frozenset(["CUMSUM", "MEAN", "MIRROR_PAD", "POW", "SPLIT", "SPLIT_V", "UNPACK"])
_DRIFT_COMPOSITES = frozenset(["odml.group_norm", "odml.rms_norm", "odml.scaled_dot_product_attention"])

_WITHOUT_OPENGL_SHADER = frozenset(
    ["BATCH_MATMUL", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SPLIT", "SPLIT_V", "SUM", "TRANSPOSE", "UNPACK"]
)


def _is_computed(value: Value | None) -> bool:
    return value is not None and not isinstance(value, Const)


def _computed(op: Op) -> list[Value]:
    """The operands and results that would live on the GPU."""
    return [value for value in (*op.inputs, *op.outputs) if value is not None and not isinstance(value, Const)]


def _is_float(type: TensorType) -> bool:
    """Eight-bit activations are computed in float too."""
    return type.dtype.name in (("INT8", "UINT8") if type.quant else ("FLOAT32", "FLOAT16"))


def _kinds(newest: Mapping[str, float], op: Op) -> str | None:
    if op.kind not in newest:
        return "there is no kernel for it"
    version = stored_version(op)
    return f"it has version {version}, and the newest known is {newest[op.kind]}" if version > newest[op.kind] else None


def _ranks(op: Op) -> str | None:
    is_too_high = any(value.type.rank > _HIGHEST_RANK for value in _computed(op))
    return f"it has a tensor of more than {_HIGHEST_RANK} dimensions" if is_too_high else None


def constant_operands(op: Op) -> str | None:
    is_foldable = not isinstance(op, Decode) and op.inputs and not any(map(_is_computed, op.inputs))
    return "all its operands are constant" if is_foldable else None


def _shared_options(op: Op) -> str | None:
    match op:
        case ops.Prelu() if not _has_plain_slopes(op):
            return "its slopes are neither one constant for each channel nor one for each element"
        case ops.Binary() if op.a is op.b and not isinstance(op, ops.Add | ops.Mul):
            return "it has the same tensor on both sides"
        case ops.Softmax() if op.beta != 1:
            return "its β is not 1"
        case ops.Reduction() if op.axis.type.dtype.name != "INT32":
            return "its axes are not int32"
        case ops.StridedSlice() if op.shrink_axis_mask or op.new_axis_mask or op.ellipsis_mask:
            return "it adds, drops or skips an axis"
        case ops.StridedSlice() if _runs_backward(op):
            return "it has a negative stride"
        case ops.Pad() | ops.PadV2() | ops.MirrorPad() if op.x.type.rank < 3:
            return "its input has fewer than 3 dimensions"
        case ops.MirrorPad() if op.mode is not ops.MirrorPadMode.REFLECT:
            return "it repeats the edge"
        case ops.Gather() if op.indices.type.rank != 1 or op.indices.type.dtype.name != "INT32":
            return "its indices are not an int32 vector"
        case ops.OneHot() if op.axis not in (-1, op.type.rank - 1):
            return "its new axis is not the last"
        case ops.BatchMatMul() | ops.Convolution() | ops.FullyConnected() if isinstance(op.inputs[0], Const):
            return "its first operand is constant"
    return "it adds more than two tensors" if op.kind == "ADD_N" and len(op.inputs) > 2 else None


def _has_plain_slopes(op: ops.Prelu) -> bool:
    x, slopes = op.a.type, op.b.type
    is_per_channel = slopes.shape[-1:] == x.shape[-1:] == (slopes.size,)
    return isinstance(op.b, Const) and (is_per_channel or (x.rank == 4 and slopes.shape == x.shape[1:]))


def _runs_backward(op: ops.StridedSlice) -> bool:
    try:
        return any(stride < 0 for stride in integers(op.strides))
    except Decline:
        return False  # `constant_parameters` objects to it


def _flattening(op: Op) -> str | None:
    flattens = isinstance(op, ops.FullyConnected) and op.x.type.shape[-1:] != op.weights.type.shape[-1:]
    return "it flattens its own input" if flattens else None


def _classic_types(op: Op) -> str | None:
    for value in _computed(op):
        if _is_float(type := value.type):
            continue
        is_index = isinstance(op, ops.Gather | ops.OneHot) and value is op.indices
        if type.dtype.name == "INT32" and (is_index or op.kind == "CAST"):
            continue
        takes_booleans = isinstance(op, ops.Comparison | ops.Cast | ops.Select | ops.SelectV2)
        if type.dtype.name != "BOOL" or not (takes_booleans or op.kind == "LOGICAL_AND"):
            return f"it has a tensor of {type.dtype}"
    return None


def _classic_options(op: Op) -> str | None:
    match op:
        case ops.Add() | ops.Mul() if not _classic_aligns(op.a.type, op.b.type):
            return "it broadcasts between these ranks"
        case ops.Mul() if op.a.type.rank == op.b.type.rank and op.type.shape not in (op.a.type.shape, op.b.type.shape):
            return "it broadcasts both operands"
        case ops.Slice() | ops.StridedSlice() if op.x.type.rank < 3:
            return "its input has fewer than 3 dimensions"
        case ops.BatchMatMul() if isinstance(op.b, Const) and op.b.type.rank != 2:
            return "its constant operand is not a matrix"
    return None


def _classic_aligns(a: TensorType, b: TensorType) -> bool:
    short, long = sorted((a.shape, b.shape), key=len)
    if len(short) <= 1 or len(short) == len(long):
        return True
    batch, channels = abs(long[0]), long[-1]
    is_one_image = batch == 1 and (len(short) == 3 or short == (1, 1))
    return len(long) == 4 and (is_one_image or (abs(short[0]), *short[1:]) == (batch, channels))


def _transposing_flags(op: Op) -> str | None:
    return "adj_x and adj_y are ignored" if isinstance(op, ops.BatchMatMul) and (op.adj_x or op.adj_y) else None


def _approximate_gelu(op: Op) -> str | None:
    return "its `approximate` flag is ignored" if isinstance(op, ops.Gelu) and op.approximate else None


def _opengl_shaders(op: Op) -> str | None:
    """The delegate has taken the op by the time that its shader is looked for, so there is no fallback."""
    reason = None
    if isinstance(op, ops.Mean) and isinstance(op.axis, Const) and (op.x.type.rank, op.axes) != (4, (1, 2)):
        reason = "it does not average over height and width"
    elif op.kind in _WITHOUT_OPENGL_SHADER and not (isinstance(op, ops.BatchMatMul) and isinstance(op.b, Const)):
        reason = "there is no shader for it"  # a product with a constant runs as a convolution
    elif len({abs(value.type.shape[0]) for value in _computed(op) if value.type.shape}) > 1:
        reason = "its tensors differ in their first axis, the batch"
    return reason if reason and not objection(CLASSIC.refuses, op) else None


def _drift_types(op: Op) -> str | None:
    for value in _computed(op):
        if _is_float(type := value.type):
            continue
        is_narrow = type.dtype.name in ("BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32")
        is_short_arithmetic = type.dtype.name == "INT16" and (type.quant or isinstance(op, ops.Binary))
        if not is_narrow or is_short_arithmetic or op.kind in _DRIFT_FLOAT_KINDS:
            return f"it has a tensor of {type.dtype}"
    return None


def _drift_options(op: Op) -> str | None:
    match op:
        case ops.Binary() if any(_is_computed(value) and not value.type.shape for value in (op.a, op.b)):
            return "an operand is a scalar that is computed at run time"
        case ops.BatchMatMul() if isinstance(op.b, Const) and op.b.type.rank > _HIGHEST_RANK:
            return f"its constant operand has more than {_HIGHEST_RANK} dimensions"
        case ops.BatchMatMul() if _broadcasts_batch(op):
            return "it broadcasts an operand along the batch"
        case ops.SelectV2() if not all(_is_whole_or_scalar(branch, op) for branch in (op.a, op.b)):
            return "it broadcasts a branch that is not a constant scalar"
        case ops.FullyConnected() if op.weights.type.dtype is UINT8:
            return "its weights are uint8"
        case ops.Pad() | ops.PadV2() | ops.Slice() if any(c.type.dtype is INT64 for c in op.input_tensors[1:]):
            return "its amounts are int64"
        case ops.Composite() if op.composite_name not in _DRIFT_COMPOSITES:
            return "there is no kernel for this composite"
    if op.kind == "DYNAMIC_UPDATE_SLICE" and isinstance(op.inputs[-1], Const):
        return "its start is constant"
    is_lookup = op.kind in ("GATHER", "EMBEDDING_LOOKUP")
    return (
        "its table is stored in float16" if is_lookup and any(map(drift_faults.is_half_constant, op.inputs)) else None
    )


def _broadcasts_batch(op: ops.BatchMatMul) -> bool:
    """A constant matrix makes it a dense layer."""
    a, b = (at_rank(operand.type.shape, op.type.rank)[:-2] for operand in (op.a, op.b))
    return not may_be_equal(a, b) and not (isinstance(op.b, Const) and op.b.type.rank == 2)


def _is_whole_or_scalar(branch: Value, op: Op) -> bool:
    return branch.type.shape == op.type.shape or (isinstance(branch, Const) and branch.type.shape in ((), (1,)))


def _sized_at_run_time(op: Op) -> str | None:
    if isinstance(op, ops.Slice) and not (op.x.type.is_static or op.type.is_static):
        return "its kernel sizes a dynamic result only at run time"
    return limits.constant_parameters(op)


def _variable_tensors(op: Op) -> str | None:
    has_state = any(isinstance(value, Tensor) and value.is_variable for value in op.inputs)
    return "it keeps its state in a variable tensor" if has_state else None


_SHARED = (_ranks, constant_operands, limits.constant_parameters, _shared_options)

CLASSIC = Backend(
    "the classic GPU delegate",
    refuses=(partial(_kinds, _CLASSIC_KINDS), _classic_types, *_SHARED, _classic_options),
    fails_on=(_sized_at_run_time, _flattening),
    miscomputes=(_transposing_flags,),
    approximates=(_approximate_gelu,),
)
CLASSIC_OPENGL = Backend("the classic GPU delegate with OpenGL", fails_on=(_sized_at_run_time, _opengl_shaders))
"""What fails besides, on a device that has no OpenCL."""
DRIFT = Backend(
    "the ML Drift GPU accelerator",
    refuses=(partial(_kinds, _DRIFT_KINDS), _drift_types, *_SHARED, _drift_options),
    fails_on=(_sized_at_run_time, _variable_tensors, drift_faults.fatal_operands),
    miscomputes=(_flattening, *drift_faults.MISTAKES),
)
GPU_BACKENDS = (DRIFT, CLASSIC, CLASSIC_OPENGL)
