"""Ops that ML Drift takes and then gets wrong or fails on, as run in ai-edge-litert 2.4.1.

Most come from two ways to read a tensor of rank 1 to 3. A computed one has its first axis as the batch. A constant, and
a pad's amounts, are filled up to rank 4 from the left. The two agree only if that first axis is 1.
"""

from dataclasses import replace

import numpy as np

from circlefuse import ops
from circlefuse.ir import FLOAT16, INT32, UINT8, Const, Decode, Op, Shape, Value, integers
from circlefuse.ops.axes import at_rank

_FULL_RANK = 4
_LANES = 4


def _wrong_broadcasts(op: Op) -> str | None:
    if not isinstance(op, ops.Binary) or isinstance(op, ops.Prelu):
        return None
    x, other = (op.b, op.a) if isinstance(op.a, Const) else (op.a, op.b)
    result = op.type
    if not isinstance(other, Const):
        return (
            "it is quantized, and its operands differ in rank"
            if x.type.quant and x.type.rank != other.type.rank
            else None
        )
    if isinstance(x, Const) or not x.type.rank:
        return None  # those are refused
    if not _has_batch_of(x, result.shape):
        return "its constant operand gives the result another first axis"
    if not x.type.is_real:
        if other is op.a and other.type.size > 1 and not op.commutative:
            return "its first operand is a constant tensor of integers"
        is_vector = other.type.rank == 1 < min(other.type.size, result.rank)
        return "it broadcasts a constant vector of integers" if is_vector else None
    is_batched = result.rank == other.type.rank < _FULL_RANK and other.type.shape[0] != 1
    return "its constant operand varies along the first axis" if is_batched else None


def _wrong_ranks(op: Op) -> str | None:
    match op:
        case ops.FullyConnected() | ops.Softmax() if op.x.type.rank == 1:
            return "its input is a vector"
        case ops.Padded() if op.type.rank == 3 and abs(op.type.shape[0]) != 1:
            return "its result has 3 dimensions, of which the first is not 1"
        case ops.OneHot() if op.type.rank == _FULL_RANK:
            return "its indices have 3 dimensions"
        case ops.Cumsum() if isinstance(op.axis, Const) and min(integers(op.axis)) < int(op.type.rank < _FULL_RANK):
            return "its axis counts from the end, or is the first of fewer than 4"
    match op.kind, [value.type.shape for value in op.input_tensors]:
        case "DYNAMIC_UPDATE_SLICE", [whole, block, _] if len(whole) < _FULL_RANK and whole[:1] != block[:1]:
            return "it writes a part of the first of fewer than 4 axes"
        case "TOPK_V2", [(*_, width), _] if width % _LANES:
            return f"its rows are not a multiple of {_LANES} long"
    return None


def _wrong_options(op: Op) -> str | None:
    match op:
        case ops.DepthwiseConv2D() if op.kernel == (1, 1) and 1 < op.groups < op.out_channels:
            return "it is 1×1, with a depth multiplier"
        case ops.LeakyRelu() if not 0 <= op.alpha <= 1:
            return "its slope is not between 0 and 1"
        case ops.ArgMax() if not op.x.type.is_real:  # between real numbers, a tie is an accident of rounding
            return "its input holds ids or a mask, and of equal ones it may not pick the first"
        case ops.Cumsum() if op.exclusive or op.reverse:
            return "`exclusive` and `reverse` are ignored"
        case ops.TransposeConv() if _pads_by_its_input(op):
            return "its SAME padding is worked out from the size of its input, and not of its result"
    return None


def _wrong_operands(op: Op) -> str | None:
    match op:
        case ops.Pow() if isinstance(op.a, Const):
            return "its base is constant"
        case ops.Pow() if isinstance(op.b, Const) and _needs_sign(op.b):
            return "a negative base gives NaN, though the exponent is whole"
        case ops.Pad() if op.type.dtype is INT32:
            return "it pads integers"
        case ops.FullyConnected() if op.bias is not None and not isinstance(op.weights, Const):
            return "its weights are computed, and it has a bias"
        case ops.Conv2D() if not isinstance(op.weights, Const) and op.groups > 1:
            return "its weights are computed, and it has groups"
    return None


def _wrong_encodings(op: Op) -> str | None:
    match op:
        case ops.FullyConnected() if _merges_rows_into_batch(op) and _has_integer_weights(op):
            return "it has integer weights, and merges several axes of its input into rows"
        case ops.Conv2D() if _runs_as_dense(op) and (op.stride != (1, 1) or op.groups > 1):
            return "it is 1×1 with integer weights, and so its stride and its groups are ignored"
        case ops.Linear() if op.has_stale_bias_scale and isinstance(op.bias, Const) and op.bias.raw.any():
            return "it reads the scale of its bias, which the CPU ignores and which is not that of the products"
        case ops.Linear() if op.is_hybrid and op.weights.type.dtype is UINT8:
            return "it is hybrid, with uint8 weights"
        case ops.Select() | ops.SelectV2() | ops.Pack() if any(map(is_half_constant, op.inputs)):
            return "an operand is stored in float16"
    if op.kind == "EMBEDDING_LOOKUP" and len(op.inputs) == 2 and (table := op.inputs[1]) and op.outputs:
        is_narrow = table.type.dtype is not op.type.dtype
        if is_narrow and not (table.type.quant and table.type.quant.per_channel):
            return "its table is quantized, and not by row"
    return None


def fatal_operands(op: Op) -> str | None:
    match op:
        case ops.BatchMatMul() if op.a is op.b:
            return "it has the same tensor on both sides"
        case ops.FullyConnected() if op.x is op.weights:
            return "it has the same tensor on both sides"
        case ops.Pack() if len(set(computed := [x for x in op.parts if not isinstance(x, Const)])) < len(computed):
            return "it has one tensor twice"
        case ops.Linear() if not isinstance(op.bias, Const | None):
            return "its bias is computed"
        case ops.DepthwiseConv2D() if op.depth_multiplier > 1 and _are_computed(op.weights):
            return "it has a depth multiplier, and its weights are computed or dequantized"
        case ops.PadV2() if op.type.dtype is INT32:
            return "it pads integers"
        case ops.SelectV2() if 0 < op.condition.type.rank < op.type.rank and op.condition.type.shape[0] != 1:
            return "its condition has a lower rank"
    if not isinstance(op, Decode) and any(
        is_dequantized(value) and value.type.rank < _FULL_RANK for value in op.input_tensors
    ):
        return "it reads a DEQUANTIZE of an integer constant with fewer than 4 dimensions"
    return None


def is_half_constant(value: Value | None) -> bool:
    return isinstance(value, Const) and value.source is not None and value.storage.type.dtype is FLOAT16


def is_dequantized(value: Value) -> bool:
    return isinstance(value, Const) and value.type.quant is None and value.storage.type.quant is not None


def _are_computed(weights: Value) -> bool:
    return not isinstance(weights, Const) or is_dequantized(weights)


def _has_batch_of(x: Value, shape: Shape) -> bool:
    """The batch is the stored one, so a dynamic size counts as 1."""
    own = x.type.shape
    return abs(own[0]) == abs(at_rank(own, len(shape))[0]) == abs(shape[0])


def _pads_by_its_input(op: ops.TransposeConv) -> bool:
    """The two sizes give one padding if the stride divides both."""
    if not (op.x.type.is_static and op.type.is_static):
        return False
    pairs = zip(op.windows, op.x.type.shape[1:3], strict=True)
    return any(replace(window, size=size).pads[0] != window.pads[0] for window, size in pairs)


def _needs_sign(exponent: Const) -> bool:
    """It multiplies out a square or a cube, and takes the logarithm for any other power."""
    values = np.unique(exponent.values)
    return values.size == 1 and float(values[0]).is_integer() and values[0] not in (0, 1, 2, 3)


def _runs_as_dense(op: ops.Conv2D) -> bool:
    return op.kernel == (1, 1) and op.weights.type.dtype.name in ("INT8", "INT4")


def _merges_rows_into_batch(op: ops.FullyConnected) -> bool:
    return not op.keep_num_dims and any(size != 1 for size in op.x.type.shape[1:-1])


def _has_integer_weights(op: ops.Linear) -> bool:
    return isinstance(op.weights, Const) and op.weights.storage.type.dtype.name not in ("FLOAT32", "FLOAT16")


MISTAKES = (_wrong_broadcasts, _wrong_ranks, _wrong_options, _wrong_operands, _wrong_encodings)
