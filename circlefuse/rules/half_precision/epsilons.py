"""Epsilons that float16 rounds to zero, outside norms."""

from functools import reduce

from circlefuse.analysis.ranges import LEAST_HALF
from circlefuse.ir import Op, Value, require
from circlefuse.ops import Abs, Add, Div, Log, Mul, Rsqrt
from circlefuse.rewrite import Match
from circlefuse.rules.half_precision.scaling import Scaling, guard_of, mending


@mending
def rescale_epsilon(op: Log | Div | Mul, m: Match) -> Value:
    """y / (x + ε)  ⇒  (y/s) / (x/s + ε/s)

    Where ε is below 6e-8, the least float16. s is |x|, or ε if that is larger. Also for log(x + ε) and
    y·rsqrt(x + ε), and with a maximum in place of the sum.
    """
    if isinstance(op, Log):
        scaling, guarded = _rescaled(op.x, m)
        logarithms: list[Value] = [Log(factor) for factor in (*scaling.divisors, guarded)]
        return reduce(Add, logarithms)
    if isinstance(op, Div):
        scaling, guarded = _rescaled(op.b, m)
        return Div(scaling.of(op.a), guarded)
    y, root = (op.b, op.a) if m.peek(op.a, Rsqrt) else (op.a, op.b)
    scaling, guarded = _rescaled(m.through(root, Rsqrt).x, m)
    return reduce(Mul, map(Rsqrt, [*scaling.divisors, guarded]), y)


def _rescaled(guarded: Value, m: Match) -> tuple[Scaling, Value]:
    kind, x, epsilon = guard_of(m.peek(guarded, Op))
    require(epsilon < LEAST_HALF)
    m.through(guarded, Op)
    scaling = Scaling.by(Abs(x), epsilon)
    return scaling, kind(scaling.of(x), scaling.epsilon)
