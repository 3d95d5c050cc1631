"""QUANTIZE and DEQUANTIZE ops that a model can do without."""

from collections.abc import Sequence

import numpy as np

from circlefuse import ops
from circlefuse.ir import FLOAT32, INT8, INT16, UINT8, Const, Decline, Op, Quantization, TensorType, Value, require
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.readers import substituted
from circlefuse.rules.common.reshaping import PORTABLE_RANK
from circlefuse.rules.common.weights import peak

_DEEPEST = 8

_REQUANTIZABLE = {INT8: (INT8, UINT8, INT16), UINT8: (INT8, UINT8), INT16: (INT8, INT16)}
# Kernels and delegates bound the ratio between an op's scales, so a result's scale may not move far.
_RESCALING = (0.5, 16.0)
# Vectorized int8 arithmetic adds the zero point in 16 bits, where a result far out of range wraps around.
_MOST_STEPS = 2**15 - 2**8

# These pick stored numbers and never compute one, in every quantized type.
_COPYING = (
    ops.Reshaping, ops.Transpose, ops.Slice, ops.StridedSlice, ops.Gather, ops.GatherNd, ops.Pad, ops.MirrorPad,
    ops.Concatenation, ops.Pack, ops.MaxPool2D, ops.ResizeNearestNeighbor, ops.ReduceMax, ops.ReduceMin,
    ops.Maximum, ops.Minimum,
)  # fmt: skip
# The ops with an int8 kernel that is within a step or so, by the scales at which it can write.
_AT_ANY_SCALE = (
    ops.Add, ops.Sub, ops.Mul, ops.SquaredDifference, ops.Mean, ops.Sum, ops.Abs, ops.Rsqrt, ops.Exp, ops.Gelu,
    ops.Elu, ops.LeakyRelu, ops.HardSwish,
)  # fmt: skip
_AT_OPERAND_SCALE = (ops.ResizeBilinear,)  # XNNPACK has no int8 average pool, and the builtin one is slower


@rule
def merge_conversions(op: ops.Quantize | ops.Dequantize, m: Match) -> Value:
    """quantize(dequantize(x))  ⇒  x, or quantize(x)

    Also two QUANTIZE ops in a row, and a DEQUANTIZE after one. Exact if no rounding goes with it.
    """
    inner = m.peek(op.x, (ops.Quantize, ops.Dequantize))
    if inner is None:
        raise Decline
    source, middle, result = inner.x.type, inner.type, op.type
    require(all(_is_per_tensor(type) for type in (source, middle, result)) and not isinstance(inner.x, Const))
    is_lossless = middle.quant is None or _relabels(source, middle)
    if is_lossless:
        m.take(inner, may_stay=True)
    else:
        m.absorb(op.x, ops.Quantize)
        require(source.quant is result.quant or _saturates_no_more(middle, source, result), "it saturates")
    if (source.dtype, source.quant) == (result.dtype, result.quant):
        m.exact = is_lossless
        return inner.x
    # Between two scales, kernels rescale in fixed point; from or to float32 a relabelling changes nothing.
    m.exact = (source.quant is None and _relabels(middle, result)) or (result.quant is None and is_lossless)
    require(source.quant is None or result.quant is None or result.dtype in _REQUANTIZABLE[source.dtype])
    return op.with_inputs([inner.x]).typed(result)


@rule(exact=True)
def copy_quantized(op: ops.Quantize, m: Match) -> Value:
    """quantize(g(dequantize(x)))  ⇒  g(x)

    Where g only moves or picks elements, and x has the result's quantization parameters.
    """
    require(op.x.type.dtype is FLOAT32 and op.type.dtype in (INT8, UINT8) and _is_per_tensor(op.type))
    require(m.peek(op.x, _COPYING))
    return _copied(op.x, op.type, m, _DEEPEST)


@rule
def compute_quantized(op: ops.Quantize, m: Match) -> Value:
    """quantize(f(dequantize(x)))  ⇒  f(x) in int8

    For a float op that a converter left between int8 ones, where the target's int8 kernel is the faster.
    """
    f = m.peek(op.x, Op)
    if f is None or not (f.fixed_range or isinstance(f, (*_AT_ANY_SCALE, *_AT_OPERAND_SCALE))):
        raise Decline
    if f.type.dtype is not FLOAT32 or op.type.dtype is not INT8 or (quant := op.type.quant) is None:
        raise Decline
    data = f.data_operands
    stored = {value: m.through(value, ops.Dequantize).x for value in data if not isinstance(value, Const)}
    types = [value.type for value in stored.values()]
    require(types and all(type.dtype is INT8 and _is_per_tensor(type) for type in (*types, op.type)))
    require(f.type.rank <= PORTABLE_RANK and (isinstance(f, ops.Arithmetic) or len(stored) == len(set(data))))
    if isinstance(f, _AT_OPERAND_SCALE):
        require(types[0].quant == quant, f"{f.name} cannot change scale in int8")
    elif f.fixed_range:
        require(
            quant._replace(axis=0) == Quantization.fixed(*f.fixed_range, INT8), f"{f.name} has a fixed scale in int8"
        )
    require(not isinstance(f, ops.Rsqrt) or types[0].real_range[0] >= 0, f"{f.name} would fail on a negative number")
    if isinstance(f, ops.Arithmetic):
        bound = _bound(f, [stored.get(value, value) for value in data])
        require(bound <= _MOST_STEPS * quant.scale, f"{f.name} could overflow in int8")
    m.absorb(op.x, Op, activation=True)
    literals: dict[Value, Value] = {value: Const(value.values) for value in data if isinstance(value, Const)}
    return substituted(f, {**stored, **literals}).typed(op.type)


@rule
def fold_requantization(op: ops.Quantize, m: Match) -> Value:
    """quantize(f(x))  ⇒  f(x), with the new quantization parameters

    For convolutions, dense layers, ADD, SUB and MUL, also behind reshapes and concatenations.
    """
    require(op.x.type.dtype is op.type.dtype and _is_per_tensor(op.x.type) and _is_per_tensor(op.type))
    require(op.x.type.quant != op.type.quant)
    return _requantized(op.x, op.type, m, _DEEPEST)


def _is_per_tensor(type: TensorType) -> bool:
    """Float32, or quantized with one usable scale."""
    return type.is_real and (type.quant is None or (not type.quant.per_channel and type.quant.scale > 0))


def _relabels(a: TensorType, b: TensorType) -> bool:
    """Whether both hold the same real numbers, as int8 and uint8 can."""
    return (
        a.quant is not None and b.quant is not None and a.quant.scale == b.quant.scale and a.real_range == b.real_range
    )


def _saturates_no_more(middle: TensorType, *ends: TensorType) -> bool:
    """Whether `middle` holds the range of one of the types around it, up to a step."""
    assert middle.quant is not None
    (low, high), step = middle.real_range, middle.quant.scale
    return any(low - step <= end.real_range[0] and end.real_range[1] <= high + step for end in ends)


def _bound(op: ops.Arithmetic, operands: Sequence[Value]) -> float:
    """A bound on the magnitude of the result."""
    a, b = (peak(v.values if isinstance(v, Const) else np.array(v.type.real_range)) for v in operands)
    return a * b if isinstance(op, ops.Mul) else a + b


def _copied(value: Value, result: TensorType, m: Match, depth: int) -> Value:
    if m.peek(value, ops.Dequantize):
        x = m.through(value, ops.Dequantize).x
        require((x.type.dtype, x.type.quant) == (result.dtype, result.quant))
        return x
    require(depth > 0)
    op = m.absorb(value, _COPYING)
    require(op.type.rank <= PORTABLE_RANK)
    data = op.data_operands
    stored = {operand: _copied(operand, result, m, depth - 1) for operand in dict.fromkeys(data)}
    return substituted(op, stored).typed(result.with_shape(op.type.shape))


def _requantized(value: Value, result: TensorType, m: Match, depth: int) -> Value:
    """`value` with the quantization parameters of `result`, with no op added."""
    op = m.peek(value, (ops.Linear, ops.Add, ops.Sub, ops.Mul, ops.Reshaping, ops.Concatenation, ops.Quantize))
    if op is None or depth == 0 or op.type.quant is None or result.quant is None:
        raise Decline
    type = result.with_shape(op.type.shape)
    if isinstance(op, ops.Reshaping | ops.Concatenation):
        moved = {part: _requantized(part, result, m, depth - 1) for part in dict.fromkeys(op.data_operands)}
        m.absorb(value, Op)
        return substituted(op, moved).typed(type)
    if isinstance(op, ops.Quantize) and op.x.type.quant is not None:
        require(_saturates_no_more(op.type, op.x.type, result), "it saturates")
    low, high = _RESCALING
    require(low <= result.quant.scale / op.type.quant.scale <= high, f"the scale of {op.name} would change too much")
    require(op.type.dtype is not INT16 or not isinstance(op, ops.Add | ops.Sub))  # the scales pick their kernel
    f = m.absorb(value, Op, activation=True)  # a clamp that the old range implied is now spelled out
    return f.typed(type)
