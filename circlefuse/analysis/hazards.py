"""The kinds of op that make a large difference out of a small one, and how far upstream each is felt."""

from collections.abc import Sequence

from circlefuse import ops
from circlefuse.analysis.ranges import constant_range, value_range
from circlefuse.analysis.reach import Hazard
from circlefuse.ir import BOOL, Const, Graph, Op, Tensor, Value
from circlefuse.ops.effects import routes_by_maximum

LARGEST_NARROW_SHIFT = 32.0
"""A shift up to this size may cancel a product of float16 weights: their rounding then leaves about 0.005."""

_ROUNDING = (ops.Floor, ops.Ceil, ops.Round, ops.FloorDiv, ops.FloorMod)
_ROOTS_AND_LOG = (ops.Sqrt, ops.Rsqrt, ops.Log)
_FAR_FROM_ZERO = (ops.Exp, ops.Logistic, ops.Softmax)
_MIXING = (ops.Linear, ops.BatchMatMul)


def _at_steps(op: Op, _: Graph) -> Sequence[Value]:
    for result in op.outputs:
        if result.type.quant:
            return op.input_tensors
    is_truncated = isinstance(op, ops.Cast) and op.type.dtype.name.startswith(("INT", "UINT"))
    return op.input_tensors if is_truncated or op.kind == "FAKE_QUANT" or isinstance(op, _ROUNDING) else ()


STEP = Hazard(_at_steps)
"""Quantization and other rounding, where a change in the last bit can become a whole step."""

TIE = Hazard(lambda op, _: op.input_tensors if op.has_effect and routes_by_maximum(op.kind) else ())
"""A pool that tells a later unpooling where its maximum was."""


def _at_poles(op: Op, _: Graph) -> Sequence[Value]:
    if isinstance(op, _ROOTS_AND_LOG):
        return (op.x,)
    if isinstance(op, ops.Pow):
        exponent = constant_range(op.b)
        is_polynomial = exponent.low == exponent.high > 0 and exponent.low % 1 == 0
        return () if is_polynomial else (op.a,)
    return (op.b,) if isinstance(op, ops.Div) else ()


def _at_poles_and_thresholds(op: Op, graph: Graph) -> Sequence[Value]:
    is_test = (
        isinstance(op, ops.Comparison)
        or op.kind in ("SIGN", "ATAN2")
        or (isinstance(op, ops.Cast) and op.type.dtype is BOOL)
    )
    return op.input_tensors if is_test else _at_poles(op, graph)


def _blurs_a_point(op: Op, graph: Graph) -> bool:
    """Whether one exact value of an operand no longer gives one exact value of the result. So it is in a norm."""
    if isinstance(op, ops.Mean | ops.Sum):
        terms = _producer(op.x, graph)
        is_product = isinstance(terms, ops.Mul) and terms.a is terms.b
        return is_product or isinstance(terms, ops.Square | ops.SquaredDifference | ops.Pow)
    if isinstance(op, ops.ReduceMax):
        return isinstance(_producer(op.x, graph), ops.Abs)
    return isinstance(op, (*_MIXING, *_FAR_FROM_ZERO))


EXACT_POINT = Hazard(_at_poles_and_thresholds, _blurs_a_point)
"""A pole or a comparison, which a formula may be designed to meet exactly, as 1 − p meets zero."""


def _guards_a_pole(op: Op, graph: Graph) -> bool:
    if isinstance(op, ops.Add | ops.Maximum) and value_range(op.outputs[0], graph).excludes_zero:
        return True
    return isinstance(op, (*_MIXING, *_FAR_FROM_ZERO, ops.Mean, ops.Sum))


BARE_POLE = Hazard(_at_poles, _guards_a_pole)
"""LOG, a divisor, a root or a power, with no epsilon or sum on the way that keeps the operand from zero."""


def _at_magnifiers(op: Op, graph: Graph) -> Sequence[Value]:
    if isinstance(op, ops.Add | ops.Sub):
        # A mask is large too, but cancels nothing, and varies along more axes than one.
        shifts = [x for x in op.input_tensors if isinstance(x, Const) and x.type.size <= max(x.type.longest_axis, 1)]
        return op.input_tensors if any(constant_range(x).peak > LARGEST_NARROW_SHIFT for x in shifts) else ()
    if isinstance(op, ops.Exp):
        return () if _is_tamed(op, graph) else (op.x,)
    if isinstance(op, ops.Pow):
        return (op.b,)
    return (op.x,) if isinstance(op, ops.Sin | ops.Cos) else ()


def _is_tamed(exp: ops.Exp, graph: Graph) -> bool:
    """Whether it is part of an activation: at most 1 as in ELU, or summed and undone as in softplus and softmax."""
    sums = [op for op in graph.succs(exp) if isinstance(op, ops.Add | ops.Sum)]
    is_undone = any(total.outputs[0] in _at_poles(op, graph) for total in sums for op in graph.succs(total))
    return is_undone or value_range(exp.x, graph).high <= 0


def _begins_a_layer(op: Op, graph: Graph) -> bool:
    """What comes out of an activation is taken to be of modest size. Linear ops in a row count as one layer."""
    if not isinstance(op, ops.Linear):
        return isinstance(op, ops.Softmax)
    before = _producer(op.x, graph)
    if isinstance(before, ops.Arithmetic) and not any(isinstance(x, Const) for x in before.input_tensors):
        return True
    is_linear = isinstance(before, ops.Linear | ops.Arithmetic | ops.Movement)
    return before is not None and not (is_linear and ops.activation_of(before) is ops.Activation.NONE)


MAGNIFIER = Hazard(_at_magnifiers, _begins_a_layer)
"""SIN, COS, EXP or a large shift: they feel the absolute error of an operand, which grows with its size."""


def _producer(value: Value, graph: Graph) -> Op | None:
    return graph.producer(value) if isinstance(value, Tensor) else None
