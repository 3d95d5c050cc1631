"""Int64, which exporters use for every index and most accelerators lack."""

from collections.abc import Sequence
from dataclasses import replace

from circlefuse import ops
from circlefuse.analysis.groups import connected
from circlefuse.analysis.integer_ranges import fits, integer_ranges
from circlefuse.ir import INT32, INT64, Const, Graph, Op, Tensor, TensorType, Value, require
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.expansions.operands import cast

# Their int32 kernels give the same numbers as their int64 ones, wherever those fit.
_NARROWABLE = (
    ops.Movement, ops.Concatenation, ops.Pack, ops.Fill, ops.OneHot, ops.Elementwise, ops.Select, ops.Reduction,
    ops.Cumsum, ops.ArgExtreme, ops.ShapeOf,
)  # fmt: skip


@rule(exact=True, activation=True)
def narrow_to_int32(_: Op, m: Match, *, region: Sequence[Op] = ()) -> Replacement:
    """f(g(x)) in int64  ⇒  f(g(x)) in int32

    Where every value provably fits, which includes those that index a table. A CAST joins the ops to what stays
    int64, such as the model's inputs and outputs.
    """
    require(not all(isinstance(op, ops.Cast) for op in region) or len(region) > 1)
    narrow: dict[Value | None, Value] = {}
    results: dict[Tensor, Value] = {}
    for op in region:
        for tensor in filter(_is_wide, m.take(op).input_tensors):
            if tensor not in narrow:
                narrow[tensor] = cast(tensor, INT32)
        values = _narrowed(op, [narrow.get(value, value) for value in op.inputs])
        for tensor, value in zip(op.outputs, values, strict=True):
            narrow[tensor], results[tensor] = value, cast(value, tensor.type.dtype)
    return results


def narrowable_regions(graph: Graph) -> list[list[Op]]:
    """The ops whose int64 tensors all fit int32, grouped by those that they share."""
    wide = {op: [*filter(_is_wide, (*op.input_tensors, *op.outputs))] for op in graph.nodes() if _is_narrowable(op)}
    if not any(wide.values()):
        return []
    range_of, narrow = integer_ranges(graph), TensorType((), INT32)
    members = [op for op, tensors in wide.items() if tensors and all(fits(range_of(t), narrow) for t in tensors)]
    return connected(members, lambda tensor: _is_wide(tensor) and not isinstance(tensor, Const))


def _is_wide(tensor: Tensor) -> bool:
    return tensor.type.dtype is INT64 and tensor.type.quant is None


def _is_narrowable(op: Op) -> bool:
    return (isinstance(op, _NARROWABLE) or op.kind == "RANGE") and is_rewritable(op)


def _narrowed(op: Op, operands: Sequence[Value | None]) -> list[Value]:
    types = [replace(tensor.type, dtype=INT32) if _is_wide(tensor) else tensor.type for tensor in op.outputs]
    new = op.with_inputs(operands)
    match new:
        case ops.Cast():
            return [cast(new.x, types[0].dtype)]
        case ops.ArgExtreme():
            new = replace(new, output_type=INT32)
        case ops.ShapeOf():
            new = replace(new, out_type=INT32)
    new = new.typed(*types)
    return [new.result(index) for index in range(len(types))]
