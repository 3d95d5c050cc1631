"""What Vela leaves to the CPU, beyond the kinds of op that it lacks. `vela --supported-ops-report` lists it."""

import math
from fractions import Fraction

from circlefuse import ops
from circlefuse.ir import DYNAMIC, INT16, INT32, INT64, Const, Decline, Op, integers
from circlefuse.ops import Padding
from circlefuse.targets import limits
from circlefuse.targets.profile import Limit
from circlefuse.targets.tflm import has_floats
from circlefuse.targets.work import computed_types, result_types

_INT32_BEFORE_U85 = frozenset(
    ["ADD", "ARG_MAX", "EXPAND_DIMS", "MIRROR_PAD", "MUL", "NEG", "RESHAPE", "SQUEEZE", "SUB", "SUM", "TRANSPOSE"]
)

_LONGEST_STRIDE = 3
_WIDEST_PADDED_AVERAGE = 8
_TALLEST_WINDOW = 256
_LONGEST_MEAN = 4096
_DEEPEST_ARG_MAX = 127
_LONGEST_AXIS = 1 << 16
_LARGEST_RESIZE = 1024


def tensors(op: Op) -> str | None:
    if has_floats(op):
        return "the NPU does not compute in float"
    is_dynamic = any(not type.ranked or DYNAMIC in type.shape[1:] for type in result_types(op))
    return "a dimension other than the batch is dynamic" if is_dynamic and op.kind != "VAR_HANDLE" else None


def _options(op: Op) -> str | None:
    match op:
        case ops.AveragePool2D() if op.padding is Padding.SAME and max(op.kernel) > _WIDEST_PADDED_AVERAGE:
            return f"it pads, and its window is wider than {_WIDEST_PADDED_AVERAGE}"
        case ops.Pool() if op.kernel[0] > _TALLEST_WINDOW or math.prod(op.kernel) > _TALLEST_WINDOW**2:
            return "its window is too large"
        case ops.Maximum() | ops.Minimum() if not op.a.type.quant == op.b.type.quant == op.type.quant:
            return "its operands and its result are quantized differently"
        case ops.Mean():
            return _mean(op)
        case ops.Softmax() if math.prod(op.type.shape[-3:-1]) > _LONGEST_AXIS:
            return f"it has more than {_LONGEST_AXIS} rows"
        case ops.StridedSlice() if not _steps_through_pixels(op):
            return "it has a negative stride, or one along another axis than height or width"
        case ops.TransposeConv() if not _is_uncropped(op):
            return "its result is smaller or larger than its stride and padding imply"
        case ops.FullyConnected() if isinstance(op.bias, Const | None):
            return None
    return limits.constant_weights(op)


def _mean(op: ops.Mean) -> str | None:
    shape = op.x.type.shape
    if any(shape[axis] >= _LONGEST_MEAN for axis in op.axes):
        return f"it averages over {_LONGEST_MEAN} or more along one axis"
    if len(shape) >= 3 and len(shape) - 1 in op.axes and 1 not in shape[-3:]:
        return "it averages over the channels of an image"
    return "its batch is not 1" if len(shape) == 4 and abs(shape[0]) != 1 else None


def _steps_through_pixels(op: ops.StridedSlice) -> bool:
    strides = integers(op.strides)
    pixel_axes = (op.x.type.rank - 3, op.x.type.rank - 2)
    return all(stride == 1 or (stride > 1 and axis in pixel_axes) for axis, stride in enumerate(strides))


def _is_uncropped(op: ops.TransposeConv) -> bool:
    sizes = zip(op.x.type.shape[1:3], op.type.shape[1:3], op.weights.type.shape[1:3], op.stride, strict=True)
    is_same = op.padding is Padding.SAME
    return all(new == old * stride + (0 if is_same else max(kernel - stride, 0)) for old, new, kernel, stride in sizes)


def _factors(op: ops.Resize) -> set[Fraction]:
    """By how much each axis grows. One that is a single pixel before and after does not count."""
    overlap = int(op.align_corners)
    sizes = zip(op.x.type.shape[1:3], op.type.shape[1:3], strict=True)
    return {Fraction(max(new - overlap, 1), max(old - overlap, 1)) for old, new in sizes if (old, new) != (1, 1)}


def _only_copies(op: ops.Resize) -> bool:
    return op.x.type.shape[1:3] in ((1, 1), op.type.shape[1:3])


def _before_u85(op: Op) -> str | None:
    for type in computed_types(op):
        if type.dtype is INT32 and op.kind not in _INT32_BEFORE_U85:
            return "it has an int32 tensor"
        if not (type.quant or type.dtype is INT32 or op.has_effect or op.kind in ("ARG_MAX", "PAD", "TRANSPOSE")):
            return "its tensors are not quantized"
    match op:
        case ops.Windowed() if max(op.stride) > _LONGEST_STRIDE and not _takes_long_strides(op):
            return f"its stride is longer than {_LONGEST_STRIDE}"
        case ops.TransposeConv() if not _doubles_or_keeps(op):
            return "its stride is neither 1×1 nor 2×2"
        case ops.Resize() if not _only_copies(op):
            factors = _factors(op)
            if len(factors) > 1 or factors.isdisjoint((2, 4, 8)):
                return "it does not enlarge both axes alike, by 2, 4 or 8"
            if isinstance(op, ops.ResizeBilinear) and op.half_pixel_centers and 2 not in factors:
                return "it has half-pixel centers, and enlarges by more than 2"
    return _arg_max(op) if op.kind == "ARG_MAX" else None


def _takes_long_strides(op: ops.Windowed) -> bool:
    is_plain = isinstance(op, ops.Pool) or (isinstance(op, ops.Conv2D) and op.dilation == (1, 1))
    return is_plain and op.padding is Padding.VALID


def _doubles_or_keeps(op: ops.TransposeConv) -> bool:
    """An axis of one pixel, with a kernel of one, may keep its size while the other doubles."""
    axes = zip(op.stride, op.weights.type.shape[1:3], op.x.type.shape[1:3], strict=True)
    return op.stride == (1, 1) or all(axis[0] == 2 or axis == (1, 1, 1) for axis in axes)


def _arg_max(op: Op) -> str | None:
    try:
        x, axis = op.input_tensors
        is_last = integers(axis) in ((-1,), (x.type.rank - 1,))
    except (Decline, ValueError):
        return "its axis is not a constant"
    if not is_last:
        return "it is not along the last axis"
    return f"it chooses among more than {_DEEPEST_ARG_MAX}" if x.type.shape[-1:] > (_DEEPEST_ARG_MAX,) else None


def _on_u85(op: Op) -> str | None:
    for type in computed_types(op):
        if type.quant and type.dtype in (INT16, INT32, INT64) and not -128 <= type.quant.zero_point < 128:
            return f"an {type.dtype} tensor has a zero point that does not fit 8 bits"
    match op:
        case ops.Gather() if op.axis % op.x.type.rank != op.batch_dims:
            return "its axis is not the first after the batch dimensions"
        case ops.Resize() if not _only_copies(op):
            factors = _factors(op)
            if max(factors) > _LARGEST_RESIZE << op.align_corners:
                return "it enlarges too much"
            if isinstance(op, ops.ResizeBilinear) and not all(math.log2(factor) in range(12) for factor in factors):
                return "it does not enlarge by a power of two"
    return None


BEFORE_U85: tuple[Limit, ...] = (limits.constant_parameters, _options, _before_u85)
ON_U85: tuple[Limit, ...] = (limits.constant_parameters, _options, _on_u85)
