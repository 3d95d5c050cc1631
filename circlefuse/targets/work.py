"""An op as a back end sees it: which kernel, in which precision, with how much to do."""

import math
from typing import NamedTuple

from circlefuse import ops
from circlefuse.ir import Const, Op, Opaque, TensorType

PRECISIONS = ("float32", "hybrid", "int8", "uint8", "int16")
"""Those that tables are measured in. Hybrid is float with integer weights."""

# Operands are given by position, and `y` is the result. For any other op, the first operand decides.
_SIGNATURES = {
    kind: pattern
    for kinds, pattern in {
        "ARG_MAX ARG_MIN CAST DEQUANTIZE QUANTIZE": "{0} to {y}",
        "BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED": "{0} times {1}",
        "TRANSPOSE_CONV": "{2} times {1}",
        "GATHER GATHER_ND": "{0} with {1} indices",
        "EMBEDDING_LOOKUP": "{1} to {y}",
        "FILL ONE_HOT SELECT SELECT_V2 SPLIT": "{y}",
    }.items()
    for kind in kinds.split()
}

# Where XNNPACK changes to another kernel.
_LEAST_WIDE_CHANNELS = 16
_READ_AT_ONCE = 4  # input channels; some kernels are very slow on a remainder
_SMALL_TAPS = 9
_MEDIUM_TAPS = 25


class Work(NamedTuple):
    """What a kernel's time is a weighted sum of."""

    calls: float
    read: float
    """Elements; a window reads each of them once for every tap."""
    written: float
    products: float
    weights: float
    channels: float
    """Each has a bias and a scale to load."""
    pixels: float = 0
    """Each starts the kernel's inner loop anew: over the channels, or over a run of elements that is copied whole."""
    taps: float = 0
    """For each element written, the places in the window. Each starts the loop over the input channels anew."""


def kernel_of(op: Op) -> str:
    """The op's kind, followed by ever finer variants where back ends have more than one kernel for it."""
    return "/".join(filter(None, (op.kind, _variant(op), _tile(op))))


def precision_of(op: Op) -> str | None:
    """None for ops on indices, flags and the like."""
    if isinstance(op, ops.Linear) and op.is_hybrid:
        return "hybrid"
    data = op.x if isinstance(op, (ops.Linear, ops.Movement)) else next(iter(op.inputs), None)
    return str(data.type.dtype) if data is not None and data.type.is_real else None


def signature_of(op: Op) -> str | None:
    """The element types by which a runtime picks the op's kernel, in words. None if they are not known."""
    if isinstance(op, ops.Linear) and not op.outputs and isinstance(op.weights, Const) and op.weights.is_literal:
        return None  # they are yet to be stored in the type that the kernel needs
    operands = [value and value.type.dtype for value in op.inputs]
    try:
        return _SIGNATURES.get(op.kind, "{0}").format(*operands, y=result_types(op)[0].dtype)
    except IndexError:  # an op without a record may lack an operand
        return None


def result_types(op: Op) -> tuple[TensorType, ...]:
    """Ops such as ASSIGN_VARIABLE have no result."""
    return op.types if op.outputs or not isinstance(op, Opaque) else ()


def computed_types(op: Op) -> list[TensorType]:
    """Those of its results, and of the operands that are not constants. The op may be an expression."""
    return [*_operand_types(op), *result_types(op)]


def _operand_types(op: Op) -> list[TensorType]:
    return [value.type for value in op.inputs if value is not None and not isinstance(value, Const)]


def rank_of(op: Op) -> int:
    """The highest among its operands and results."""
    operands = (value.type for value in op.inputs if value is not None)
    return max((type.rank for type in (*operands, *result_types(op))), default=0)


def work_of(op: Op, lanes: int, depth: int = 1) -> Work:
    """A kernel computes `lanes` channels at once from `depth` input channels, and takes as long if there are fewer."""
    if isinstance(op, ops.Linear):
        return _linear_work(op, lanes, depth)
    written = sum(_padded_size(type, lanes) for type in result_types(op))
    if isinstance(op, ops.Softmax):  # often an output, whose declared shape may say less than its input's
        written = _padded_size(op.x.type, lanes)
    if isinstance(op, ops.Pool):
        return Work(1, written * math.prod(op.kernel), written, 0, 0, 0, _runs(op))
    read = sum(_padded_size(type, lanes) for type in _operand_types(op))
    if isinstance(op, ops.BatchMatMul):
        return Work(1, read, written, op.multiply_accumulates, 0, 0, _runs(op))
    # The rest read about as much as they write, and a slice never touches what it leaves out.
    return Work(1, read if isinstance(op, ops.Reduction) else 0, written, 0, 0, 0, _runs(op))


def _runs(op: Op) -> int:
    match op:
        case ops.Concatenation() | ops.Pack():
            return len(op.parts) * abs(math.prod(op.type.shape[: op.axis]))
        case ops.Gather():
            return abs(math.prod(op.x.type.shape[: op.axis])) * op.indices.type.size
        case ops.Slice() | ops.StridedSlice() | ops.Padded() | ops.Split() | ops.SplitV():
            sizes = zip(op.x.type.shape, op.type.shape, strict=False)
            last_cut = max((axis for axis, (before, after) in enumerate(sizes) if before != after), default=0)
            return len(op.types) * abs(math.prod(op.type.shape[:last_cut]))
        case ops.Reduction() | ops.Softmax():
            return abs(math.prod(op.x.type.shape[:-1]))
        case ops.Pool() | ops.BatchMatMul() | ops.Binary() | ops.Resize():
            return abs(math.prod(op.type.shape[:-1]))
    return 0


def _linear_work(op: ops.Linear, lanes: int, depth: int) -> Work:
    channels = max(abs(op.out_channels), 1)
    # The lanes of a depthwise kernel span groups; those of any other lie within one.
    groups = max(op.groups, 1) if isinstance(op, ops.Conv2D) else 1
    padded = groups * _round_up(channels // groups, lanes)
    pixels = op.type.size // channels
    products = op.multiply_accumulates / channels
    if isinstance(op, ops.DepthwiseConv2D):
        read = products * op.groups if op.depth_multiplier > 1 else 0
        return Work(1, read, pixels * padded, products * padded, op.weights.type.size, channels, pixels)
    inputs = max(abs(op.weights.type.shape[-1]), 1)
    taps = products * padded / inputs
    products, read = taps * _round_up(inputs, depth), products * groups
    return Work(1, read, pixels * padded, products, op.weights.type.size, channels, pixels, taps)


def _variant(op: Op) -> str | None:
    match op:
        case ops.Conv2D() if op.groups > 1:
            return "grouped"
        case ops.DepthwiseConv2D() if op.depth_multiplier > 1:
            return "multiplied"
        case ops.Convolution() | ops.Pool() if op.kernel == (1, 1):
            return "pointwise"
        case ops.Binary():
            smaller = min(op.a, op.b, key=lambda value: value.type.size)
            if smaller.type.size == op.type.size:
                return None
            return "scalar" if smaller.type.size == 1 else "constant" if isinstance(smaller, Const) else "broadcast"
        case ops.PadV2() if not isinstance(op.fill, Const) or op.fill.raw.any():
            return "filled"
        case ops.Reduction() if op.type.shape[-1:] != op.x.type.shape[-1:]:
            return "channels"
        case ops.Mean() if op.type.size > abs(op.type.shape[-1]):  # an NPU computes several pixels at once
            return "lines"
    return None


def _tile(op: Op) -> str | None:
    match op:
        case ops.Conv2D() if op.groups == 1 and op.out_channels < _LEAST_WIDE_CHANNELS:
            return "narrow"
        case ops.Conv2D() if op.groups == 1 and op.weights.type.shape[-1] % _READ_AT_ONCE:
            return "ragged"
        case ops.DepthwiseConv2D() if op.depth_multiplier >= _LEAST_WIDE_CHANNELS:
            return "wide"
        case ops.Conv2D() if 1 < op.groups == op.out_channels == op.x.type.shape[3]:
            return "depthwise"
        case ops.DepthwiseConv2D() if op.depth_multiplier == 1 and (taps := math.prod(op.kernel)) > _SMALL_TAPS:
            return "medium" if taps <= _MEDIUM_TAPS else "large"
        case ops.Binary() if _variant(op) in ("broadcast", "constant") and op.type.rank:
            is_by_column = op.a.type.shape[-1:] != op.b.type.shape[-1:]
            return "column" if is_by_column else "ragged" if op.type.shape[-1] % _READ_AT_ONCE else None
    return None


def _padded_size(type: TensorType, lanes: int) -> int:
    depth = abs(type.shape[-1]) if type.rank else 1
    return type.size // depth * _round_up(depth, lanes) if depth else 0


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
