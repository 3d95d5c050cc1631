"""SOFTMAX and LOGISTIC, from EXP."""

from circlefuse.ir import Const, Value, require
from circlefuse.ops import Add, Div, Exp, Logistic, Mul, ReduceMax, Softmax, Sub, Sum
from circlefuse.rewrite.patterns import either, lit, pattern
from circlefuse.rules.functions.spellings import Float, negated


@pattern
def _softmax(x: Float, peak: ReduceMax | None, peak_axis: Const | None, total: Sum, axis: Const) -> Value:
    assert peak is not None  # only a match can leave it out
    powers = Exp(either(Sub(x, peak.with_inputs([x, peak_axis])), x))
    divisor = total.with_inputs([powers, axis])
    return either(Div(powers, divisor), Mul(powers, Div(lit(1), divisor)))


@_softmax.replace
def fuse_softmax(x: Value, peak: ReduceMax | None, peak_axis: Const | None, total: Sum, axis: Const) -> Value:
    """exp(x − max(x)) / Σ exp(x − max(x))  ⇒  softmax(x)

    Along the last axis, with or without the maximum.
    """
    last = x.type.rank - 1
    require(total.axes == (last,), "SOFTMAX works only along the last axis")
    require(peak is None or last in peak.axes, "the maximum is taken along another axis")
    # Otherwise the reduced tensor would broadcast along the wrong axis.
    require(all(op is None or op.keep_dims or set(op.type.shape) <= {1} for op in (peak, total)))
    require(x.type.shape[last] != 0)  # the kernel divides by it
    return Softmax(x)


@pattern
def _logistic(x: Float) -> Value:
    return Div(lit(1), Add(Exp(negated(x)), lit(1)))


@_logistic.replace
def fuse_logistic(x: Value) -> Value:
    """1 / (1 + exp(−x))  ⇒  logistic(x)"""
    return Logistic(x)
