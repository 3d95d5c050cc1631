"""The default target: a generic cost, and a result that runs wherever its source ran."""

from dataclasses import replace
from functools import partial

from circlefuse import ops
from circlefuse.ir import FLOAT32, Const, Op
from circlefuse.rewrite import Tag
from circlefuse.runtimes import litert
from circlefuse.targets import limits
from circlefuse.targets.gates.drift_pairs import DRIFT_GATES
from circlefuse.targets.gates.portability import DelegateGate, ReleaseGate, RuntimeGate, WrongNumbersGate
from circlefuse.targets.gpu_backends import DRIFT, GPU_BACKENDS
from circlefuse.targets.litert import BUILTIN, XNNPACK
from circlefuse.targets.profile import Profile
from circlefuse.targets.tflm import TFLM
from circlefuse.targets.work import precision_of, result_types

# Costs count elements moved through memory.
_DISPATCH = 64
_MULTIPLY_ACCUMULATES_PER_ELEMENT = 8
_FULL_VECTOR = 4  # with fewer channels, as in a colour image, a depthwise kernel wastes its lanes
_SLOWNESS = {"DIV": 1.125, "POW": 4}
_SLOWNESS_WITH_A_VECTOR = 1.25
_SLOWNESS_OFF_XNNPACK = 8  # LiteRT's default delegate lacks these quantized functions, and the builtin ones are slow


def _generic_cost(op: Op) -> float:
    if isinstance(op, ops.Reshape):
        return _DISPATCH + op.type.size // 4  # a block copy at worst
    moved = 0
    for type in result_types(op):
        moved += type.size
    for value in set(op.inputs):
        if value is not None and not isinstance(value, Const):
            moved += value.type.size
    if not isinstance(op, (ops.Linear, ops.BatchMatMul)):
        return (_DISPATCH + moved) * _slowness(op)
    if isinstance(op, ops.DepthwiseConv2D) and op.kernel == (1, 1) and op.out_channels >= _FULL_VECTOR:
        return _DISPATCH + 2 * moved  # as long as two ops with a scalar, which run straight through memory
    return _DISPATCH + moved * _passes(op) + op.multiply_accumulates // _MULTIPLY_ACCUMULATES_PER_ELEMENT


def _passes(op: Op) -> int:
    if isinstance(op, ops.Conv2D) and op.groups > 1:
        return 3  # builtin kernels gather each group's channels, and scatter its results
    return 2 if isinstance(op, ops.DepthwiseConv2D) and op.kernel == (1, 1) else 1


def _slowness(op: Op) -> float:
    """Of an op's arithmetic, compared with an addition."""
    if not isinstance(op, (ops.Unary, ops.Binary)) or isinstance(op, (ops.Conversion, ops.Clamp)):
        return 1
    if op.type.dtype is not FLOAT32 and precision_of(op) in ("int8", "uint8") and XNNPACK.why_fallback(op):
        return _SLOWNESS_OFF_XNNPACK
    has_vector = isinstance(op, ops.Arithmetic) and [c for c in op.inputs if isinstance(c, Const) and c.type.size > 1]
    return _SLOWNESS.get(op.kind, 1) * (_SLOWNESS_WITH_A_VECTOR if has_vector else 1)


GENERIC = Profile(
    "generic",
    (*BUILTIN.limits, limits.plain_transpose_conv),
    _generic_cost,
    avoids=Tag.FITS_KERNELS,
    meter=litert.XNNPACK,
)
"""LiteRT's builtin ops in any form, whichever back end the source ran on."""

PORTABLE = replace(
    GENERIC,
    name="portable",
    gates=(
        *GENERIC.gates,
        partial(WrongNumbersGate, backends=GPU_BACKENDS),
        partial(DelegateGate, backends=GPU_BACKENDS, on_request=GENERIC.avoids),
        partial(RuntimeGate, target=TFLM, name="TFLite Micro"),
        ReleaseGate,
        *DRIFT_GATES,
    ),
    gpu_faults=(*DRIFT.miscomputes, *DRIFT.fails_on),
)
