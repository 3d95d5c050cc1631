"""Bounds on the integers of a graph, in every run that does not fail.

This takes the interval arithmetic of `ranges` over a whole graph, and adds what holds only for integers.
"""

from collections.abc import Callable, Iterator

from circlefuse import ops
from circlefuse.analysis.ranges import Range, constant_range, is_integer, result_range
from circlefuse.ir import BOOL, DYNAMIC, INT32, Graph, Op, Tensor, TensorType, Value
from circlefuse.ops import Activation, activation_of

Ranges = Callable[[Value], Range]

_SIZES = Range(0, INT32.limits[1], True)


def integer_ranges(graph: Graph) -> Ranges:
    """Bounds follow forward from constants and types, and backward from the tables that a value indexes."""
    known: dict[Value, Range] = {}

    def of(value: Value) -> Range:
        return known.get(value) or known.setdefault(value, constant_range(value))

    def restrict(value: Value, bounds: Range) -> None:
        if is_integer(value.type) and fits(bounds, value.type):  # beyond its type it may have wrapped around
            known[value] = of(value).clamped(bounds.low, bounds.high)

    def forward() -> None:
        for op in visible:
            if is_integer(op.type):
                for result in op.outputs:
                    restrict(result, _of_result(op, of).clamped(activation_of(op).low, activation_of(op).high))

    visible = [op for op in graph.nodes() if op.outputs and op.input_tensors and op.is_ranked]
    forward()
    for op in reversed(visible):
        if op.type.size and activation_of(op) is Activation.NONE:
            for operand, bounds in _of_operands(op, of, graph):
                restrict(operand, bounds)
    forward()
    return of


def fits(bounds: Range, type: TensorType) -> bool:
    least, greatest = type.dtype.limits
    return least <= bounds.low and bounds.high <= greatest


def _below(type: TensorType) -> Range:
    """An index along any axis."""
    return _SIZES if DYNAMIC in type.shape else Range(0, type.longest_axis, True)


def _of_result(op: Op, of: Ranges) -> Range:
    first = op.input_tensors[0]
    match op:
        case ops.ArgExtreme() | ops.ShapeOf():
            return _below(first.type)
        case ops.Cast():
            return of(first) if is_integer(first.type) or first.type.dtype is BOOL else Range()
        case ops.FloorMod():
            return Range(-of(op.b).peak, of(op.b).peak, True)
        case ops.FloorDiv() | ops.Div():
            return Range(-of(op.a).peak, of(op.a).peak, True)
        case ops.Fill():
            return of(op.value)
        case ops.Cumsum() if first.type.is_static:
            return of(first).times(_below(first.type))
        case _ if op.kind == "RANGE":
            return Range.covering(map(of, op.input_tensors[:2]))
    return result_range(op, of)


def _of_operands(op: Op, of: Ranges, graph: Graph) -> Iterator[tuple[Value, Range]]:
    """What follows for every element of an operand, since the op did not fail and its result is within bounds."""
    result = of(op.outputs[0])
    match op:
        case ops.Gather() | ops.GatherNd():
            yield op.indices, _below(op.x.type)
        case ops.Reshaping() | ops.Transpose() | ops.BroadcastTo() | ops.Concatenation() | ops.Pack():
            yield from ((operand, result) for operand in op.data_operands)
        case ops.Add():
            yield op.a, result.plus(of(op.b).negated())
            yield op.b, result.plus(of(op.a).negated())
        case ops.Sub():
            yield op.a, result.plus(of(op.b))
        case ops.Select() | ops.SelectV2():  # where(i < 0, i + n, i), as exporters wrap a negative index
            for plain, other in ((op.a, op.b), (op.b, op.a)):
                shifted = graph.producer(other) if isinstance(other, Tensor) else None
                if isinstance(shifted, ops.Add) and shifted.a is plain and shifted.activation is Activation.NONE:
                    yield plain, Range.covering([result, result.plus(of(shifted.b).negated())])
