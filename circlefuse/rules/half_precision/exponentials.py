"""Exponentials whose operands stay at or below zero. Float16 holds exp(x) up to x = 11 only."""

from dataclasses import replace

from circlefuse.analysis.ranges import GREATEST_HALF
from circlefuse.ir import FLOAT32, Const, Op, Value, require
from circlefuse.ops import Add, Div, Exp, Log, Maximum, ReduceMax, Sub, Sum
from circlefuse.rewrite import Match
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.half_precision.scaling import mending


@mending
def subtract_maximum(op: Div | Log, m: Match) -> Value:
    """exp(x) / Σ exp(x)  ⇒  exp(x − max(x)) / Σ exp(x − max(x))

    Along any axes, and likewise for log Σ exp(x). Along the last axis, `fuse_softmax` has done better.
    """
    total = m.through(op.b if isinstance(op, Div) else op.x, Sum)
    x = m.through(total.x, Exp).x
    shift = m.peek(x, Sub)
    require(x.type.dtype is FLOAT32)
    require(not (shift and any(isinstance(step, ReduceMax) for step in m.path(shift.b, Op, longest=2))))
    peak = ReduceMax(x, total.axis, keep_dims=True)
    if isinstance(op, Div):
        require(op.a is total.x and total.keep_dims)
        powers = Exp(Sub(x, peak))
        return Div(powers, replace(total, x=powers))
    finite = Maximum(peak, Const(-GREATEST_HALF))  # a row that is −∞ throughout would give NaN
    return Add(Log(replace(total, x=Exp(Sub(x, finite)))), in_shape(finite, total.type.shape))
