"""TFLite Micro. Costs are the nanoseconds that its reference kernels take on a host."""

from circlefuse import ops
from circlefuse.ir import DYNAMIC, FLOAT32, INT64, Const, Op
from circlefuse.rewrite import Tag
from circlefuse.runtimes.micro import MICRO
from circlefuse.targets import limits
from circlefuse.targets.profile import Profile
from circlefuse.targets.table import Coverage, Table
from circlefuse.targets.work import computed_types, rank_of

_KERNELS = Table("tflm")
_TYPES = Coverage("tflm")
_UNTRIED = frozenset(
    """
    ASSIGN_VARIABLE BROADCAST_ARGS CALL_ONCE IF READ_VARIABLE SVDF UNIDIRECTIONAL_SEQUENCE_LSTM VAR_HANDLE WHILE
    CUSTOM:BasicClassifier CUSTOM:CIRCULAR_BUFFER CUSTOM:TFLite_Detection_PostProcess CUSTOM:ethos-u
    """.split()  # noqa: SIM905
)
_HIGHEST_RANK = {
    "PRELU": 4, "STRIDED_SLICE": 4, "BATCH_MATMUL": 5, "BROADCAST_TO": 5, "PAD": 5, "PADV2": 5, "SLICE": 5,
    "TRANSPOSE": 5, "CONCATENATION": 6,
}  # fmt: skip
_MOST_PARTS = 10

# The host that the table comes from is as quick in float as in integers. A microcontroller may
# have no floating-point unit at all, and a float tensor takes four times the arena.
_FLOAT_HANDICAP = 32


def has_floats(op: Op) -> bool:
    return any(type.dtype is FLOAT32 for type in computed_types(op))


def has_kernel(kind: str) -> bool:
    """In some element type."""
    return kind in _TYPES or kind in _UNTRIED or kind.startswith("CUSTOM:Signal")


def _kernels(op: Op) -> str | None:
    if op.kind in ("SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM") and has_floats(op) and _has_quantized_constants(op):
        return "there is no kernel for float32 with quantized weights"
    if op.kind == "CUSTOM:TFLite_Detection_PostProcess" and any(value and value.type.quant for value in op.inputs):
        return "there is no kernel for quantized operands"
    return None if op.kind.startswith("CUSTOM:Signal") else _TYPES.lacks(op, _UNTRIED)


def _has_quantized_constants(op: Op) -> bool:
    return any(isinstance(value, Const) and value.type.quant for value in op.inputs)


def _options(op: Op) -> str | None:
    if op.kind in _HIGHEST_RANK and rank_of(op) > _HIGHEST_RANK[op.kind]:
        return f"it has more than {_HIGHEST_RANK[op.kind]} dimensions"
    match op:
        case ops.Concatenation() if len(op.parts) > _MOST_PARTS:
            return f"it has more than {_MOST_PARTS} parts"
        case ops.Reduction() if op.axis.type.dtype is INT64:
            return "its axes are int64"
        case ops.FullyConnected() if isinstance(op.weights, Const) and op.weights.is_sparse:
            return "its weights are sparse"
    return None


def _static_shapes(op: Op) -> str | None:
    """No kernel sizes its result. A RESHAPE trusts the shape that the file stores, with 1 for a dynamic dimension."""
    if isinstance(op, ops.Reshape) and op.x.type.size != op.type.size and op.type.shape.count(DYNAMIC) > 1:
        return "the shape of its result is computed at run time"
    is_resized = isinstance(op, ops.Padded | ops.Resize | ops.BroadcastTo | ops.StridedSlice | ops.Transpose)
    return limits.constant_parameters(op) if is_resized else None


TFLM = Profile(
    "tflm",
    (
        limits.no_composites,
        _kernels,
        _options,
        limits.plain_slices,
        limits.per_tensor_dequantize,
        _static_shapes,
        limits.narrow_paddings,
        limits.plain_transpose_conv,
    ),
    lambda op: _KERNELS.price(op) * (_FLOAT_HANDICAP if has_floats(op) else 1),
    avoids=Tag.FILLS_VECTORS,
    runtime=MICRO,
)
