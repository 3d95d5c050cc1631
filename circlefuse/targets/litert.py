"""LiteRT's builtin kernels, and XNNPACK in front of them. Costs are nanoseconds."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

from circlefuse import ops
from circlefuse.ir import FLOAT32, INT16, UINT8, Const, Decline, Decode, Op, integers
from circlefuse.ops.composite import OWN_PREFIX
from circlefuse.ops.recurrent import LSTM_KINDS, Lstm
from circlefuse.ops.releases import RELEASES
from circlefuse.runtimes import litert
from circlefuse.targets import limits
from circlefuse.targets.gates import COMMON_GATES
from circlefuse.targets.gates.drift_pairs import DRIFT_GATES
from circlefuse.targets.gates.portability import WrongNumbersGate
from circlefuse.targets.gpu_backends import DRIFT, GPU_BACKENDS
from circlefuse.targets.profile import Profile
from circlefuse.targets.table import Table
from circlefuse.targets.work import precision_of, result_types

_BUILTIN_KERNELS = Table("builtin")
_XNNPACK_KERNELS = Table("xnnpack")

_REGISTERED = frozenset(f"CUSTOM:{code}" for code in ("TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc"))
_MEDIAPIPE = frozenset(
    f"CUSTOM:{code}" for code in ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D")
)
_UNTYPED = frozenset(["ASSIGN_VARIABLE", "READ_VARIABLE", "VAR_HANDLE", "STABLEHLO_COMPOSITE"])
# Our own are only made on request, for a back end that has them.
_KEPT_COMPOSITES = ("odml.scaled_dot_product_attention", OWN_PREFIX)
_UNMEASURED = frozenset(["DEPTH_TO_SPACE", "SPACE_TO_DEPTH", *_MEDIAPIPE, *_UNTYPED])

# A fallback counts for more than its own time, since it also ends XNNPACK's fusions and its reuse of
# memory. So no small saving buys a new partition, and nothing much slower is taken to avoid one.
_SPLIT = 2_000
_FALLBACK_HANDICAP = 1.4
_MOST_PARTS = {"CONCATENATION": 5, "SPLIT": 4}
_HIGHEST_RANK = 6
_LEAST_CALL = 25  # the table is fitted on larger ops, and makes some calls free
_SHORT_ROW, _SOFTMAX_ROW = 32, 30  # a softmax makes three calls for each row, which only long rows hide

_PARTITION_CALL = 250  # the time of one more partition, with a Zen 1's kernels

# The table's CPU has no dot-product instructions. With them, a wide hybrid convolution is up to three times faster.
_WIDE_CHANNELS, _HYBRID_SHARE = 16, 0.6

# Builtin kernels that the table lacks, a little below what was measured: for each product, and each unit of a step.
_CONV_3D_PRODUCT, _CONV_3D_LANES = 0.04, 16
_LSTM_STEP = 250
_LSTM_RATES = {"float32": (0.07, 20), "hybrid": (0.04, 20), "int8": (0.07, 300)}


def builtin_kinds(op: Op) -> str | None:
    if op.kind.startswith("CUSTOM:"):
        return None if op.kind in _REGISTERED else "it needs a custom kernel"
    return None if op.kind in RELEASES else "LiteRT has no kernel for it"


def conv_bias(op: Op) -> str | None:
    """A new convolution is given one when it is placed."""
    is_bare = isinstance(op, ops.Convolution) and op.bias is None
    return "it has no bias" if is_bare and op.outputs else None


def _bias_axis(op: Op) -> str | None:
    if isinstance(op, ops.Linear) and op.bias and (quant := op.bias.type.quant) and quant.axis >= op.bias.type.rank > 0:
        return "its bias is quantized along an axis that it does not have"
    return None


def _kinds(op: Op) -> str | None:
    if isinstance(op, ops.Composite) and not op.composite_name.startswith(_KEPT_COMPOSITES):
        return "there is no kernel for it"
    return None if isinstance(op, Decode) else _XNNPACK_KERNELS.lacks_kind(op, _UNMEASURED)


def _types(op: Op) -> str | None:
    if isinstance(op, Decode) or op.kind in _UNTYPED:
        return None
    if precision_of(op) is None:
        return "it takes only float and quantized tensors"
    if isinstance(op, ops.Quantize) and (op.x.type.dtype not in (FLOAT32, op.type.dtype) or op.type.dtype is INT16):
        return f"it does not convert {op.x.type.dtype} to {op.type.dtype}"
    if any(type.rank > _HIGHEST_RANK for type in result_types(op)):
        return f"its result has more than {_HIGHEST_RANK} dimensions"
    return _XNNPACK_KERNELS.lacks_precision(op)


def _options(op: Op) -> str | None:
    match op:
        case ops.Pool() if op.kernel == (1, 1) and op.stride != (1, 1):
            return "it is 1×1 with a stride"
        case ops.Pool() if op.stride[0] > op.kernel[0] or op.stride[1] > op.kernel[1]:
            return "its stride is longer than its window"
        case ops.StridedSlice() if op.shrink_axis_mask or op.new_axis_mask or op.ellipsis_mask:
            return "it adds, drops or skips an axis"
        case ops.StridedSlice() if not _has_unit_strides(op):
            return "it has a stride"
        case ops.Concatenation() | ops.Split() if max(len(op.inputs), len(result_types(op))) > _MOST_PARTS[op.kind]:
            return f"it has more than {_MOST_PARTS[op.kind]} parts"
        case ops.Concatenation() if any(part.type.quant != op.type.quant for part in op.parts):
            return "its parts are quantized differently"
        case ops.TransposeConv() if not isinstance(op.output_shape, Const):
            return "the shape of its result is computed at run time"
        case ops.TransposeConv() if op.bias and op.bias.type.rank != 1:
            return "its bias is not a vector"
        case ops.Prelu() if not isinstance(op.b, Const):
            return "its slopes are computed at run time"
    return None


def _scales(op: Op) -> str | None:
    if isinstance(op, ops.Linear) and (quant := op.weights.type.quant):
        if op.is_hybrid and op.weights.type.dtype is UINT8:
            return "it is hybrid, with uint8 weights"
        return "a scale of its weights is not positive" if min(quant.scales) <= 0 else None
    if isinstance(op, ops.Arithmetic) and (a := op.a.type.quant) and (b := op.b.type.quant) and (y := op.type.quant):
        scales, least = ([a.scale * b.scale], 2**-16) if isinstance(op, ops.Mul) else ([a.scale, b.scale], 2**-10)
        if not all(least * y.scale <= scale < 2**8 * y.scale for scale in scales):
            return "the scales of its operands are too far from that of its result"
    return None


def _has_unit_strides(op: ops.StridedSlice) -> bool:
    try:
        return set(integers(op.strides)) <= {1}
    except Decline:
        return False


def _builtin_price(op: Op) -> float:
    if op.kind == "CONV_3D" and op.inputs[1]:
        *window, outputs = op.inputs[1].type.shape
        return _CONV_3D_PRODUCT * math.prod(window) * op.type.size * max(_CONV_3D_LANES / max(outputs, 1), 1)
    if op.kind in LSTM_KINDS:
        with suppress(Decline):
            return _lstm_price(Lstm.of(op))
    return _BUILTIN_KERNELS.price(op)


def _lstm_price(lstm: Lstm) -> float:
    x, weights = lstm.x.type, lstm.input_weights[0].type
    per_product, per_unit = _LSTM_RATES["int8" if x.quant else "hybrid" if weights.quant else "float32"]
    products = 4 * (x.shape[-1] + lstm.units)
    return lstm.steps * (_LSTM_STEP + lstm.batch * lstm.units * (per_unit + products * per_product))


def _xnnpack_price(op: Op) -> float:
    if isinstance(op, ops.Reduction):  # each reduced row takes as long as a vector, whether or not its axis stays
        op = replace(op, keep_dims=True)
    price = max(_XNNPACK_KERNELS.price(op), 0 if isinstance(op, ops.Reshaping) else _LEAST_CALL)
    if isinstance(op, ops.Softmax) and op.x.type.shape[-1:] < (_SHORT_ROW,):
        return price + _SOFTMAX_ROW * abs(math.prod(op.x.type.shape[:-1]))
    return price * _HYBRID_SHARE if isinstance(op, ops.Conv2D) and _is_wide_hybrid(op) else price


def _is_wide_hybrid(conv: ops.Conv2D) -> bool:
    """With a single scale, since only those compete with a float convolution."""
    (outputs, *_, depth), quant = conv.weights.type.shape, conv.weights.type.quant
    return conv.is_hybrid and min(outputs, depth) >= _WIDE_CHANNELS and not (quant and quant.per_channel)


def _as_fallback(op: Op, cost: float) -> float:
    """An LSTM has no handicap, since its state is written by a fallback whatever computes it."""
    return cost * (1 if op.kind in LSTM_KINDS else _FALLBACK_HANDICAP) + _SPLIT


BUILTIN = Profile(
    "builtin",
    (builtin_kinds, conv_bias, _bias_axis, _BUILTIN_KERNELS.lacks_precision, _BUILTIN_KERNELS.lacks_version),
    _builtin_price,
    meter=litert.BUILTIN,
)
_XNNPACK_LIMITS = (
    _kinds,
    _types,
    conv_bias,
    _bias_axis,
    _BUILTIN_KERNELS.lacks_version,
    limits.constant_weights,
    limits.constant_parameters,
    limits.narrow_paddings,
    _options,
    _scales,
)


def _as_measured_on(cpu: str, name: str) -> Profile:
    """The times by this CPU's own tables, without a fallback's handicap."""
    builtin, xnnpack = Table("builtin", cpu), Table("xnnpack", cpu)
    host = Profile(name, (partial(builtin.lacks_kind, unmeasured=()),), lambda op: builtin.price(op) + _PARTITION_CALL)
    return Profile(name, _XNNPACK_LIMITS, xnnpack.price, host)


XNNPACK = Profile(
    "xnnpack",
    _XNNPACK_LIMITS,
    _xnnpack_price,
    host=BUILTIN.derive("builtin", cost=_as_fallback),
    runtime=litert.XNNPACK,
    gates=(
        *COMMON_GATES,
        # Such a model is often tried on a GPU too. It may be slow there, or not load, but must not be silently wrong.
        partial(WrongNumbersGate, backends=GPU_BACKENDS),
        *DRIFT_GATES,
    ),
    gpu_faults=DRIFT.miscomputes,
    other_machines=(_as_measured_on("zen1", "a CPU with a Zen 1's kernels"),),
)
