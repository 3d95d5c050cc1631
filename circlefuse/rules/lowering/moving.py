"""Taking an op that is only moved."""

from circlefuse.ir import Decline, Op, Value
from circlefuse.rewrite import Match


def take_as_is(value: Value, m: Match) -> Op:
    """As `absorb`, for an op that keeps its activation and its grid, and so clamps just as it did."""
    op = m.peek(value, Op)
    if op is None:
        raise Decline
    m.absorbed.append(op)
    return op
