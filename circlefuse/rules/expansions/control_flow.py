"""Loops and branches as straight code."""

from collections.abc import Sequence

from circlefuse import ops
from circlefuse.ir import FLOAT32, Const, Decline, Graph, Op, Opaque, Tensor, Value, constant, require
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rules.common.inlining import cloned
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.expansions.specialization import specialized

_MOST_OPS = 2048


@rule(exact=True, effects=True, when=lambda op, _: op.kind == "WHILE")
def unroll_loop(op: Opaque, m: Match) -> Replacement:
    """while(i < n: body)  ⇒  body, n times

    For a loop whose count follows from constants, up to 2,048 ops in all.
    """
    condition, body = _callee(op, "cond", m), _callee(op, "body", m)
    state: Sequence[Value] = op.input_tensors
    for _ in range(_MOST_OPS // max(len(body), 1) + 1):
        if not _is_true(_called(condition, state)):
            require(len(state) == len(op.outputs))
            return dict(zip(op.outputs, state, strict=True))
        state = _called(body, state)
    raise Decline(f"unrolled, it would be more than {_MOST_OPS:,} ops")


@rule(exact=True, effects=True, when=lambda op, _: op.kind == "IF")
def inline_branch(op: Opaque, m: Match) -> Replacement:
    """if(constant: a, else: b)  ⇒  a, or b"""
    results = _called(_callee(op, "then" if _is_true(op.input_tensors[:1]) else "else", m), op.input_tensors[1:])
    require(len(results) == len(op.outputs))
    return dict(zip(op.outputs, results, strict=True))


@rule(exact=True, effects=True, when=lambda op, _: op.kind == "IF")
def select_branch(op: Opaque, m: Match) -> Replacement:
    """if(c: a, else: b)  ⇒  select(c, a, b)

    Both branches then always run. So they must give the same fixed shapes, and hold no op that fails on some data.
    """
    branches = _callee(op, "then", m), _callee(op, "else", m)
    for inner in (inner for branch in branches for inner in branch.nodes()):
        require(not _may_fail(inner), f"its {inner.kind} may fail on data that the condition keeps from it")
    then, otherwise = (_called(branch, op.input_tensors[1:]) for branch in branches)
    require(len(then) == len(otherwise) == len(op.outputs) and op.input_tensors[0].type.size == 1)
    results: dict[Tensor, Value] = {}
    for output, a, b in zip(op.outputs, then, otherwise, strict=True):
        require(a.type == b.type and a.type.is_static, "its branches do not give one fixed shape")
        results[output] = ops.SelectV2(in_shape(op.input_tensors[0], (1,) * a.type.rank), a, b)
    return results


def _may_fail(op: Op) -> bool:
    """Kernels check indices and sizes, and some check divisors and roots. Of an opaque op nothing is known."""
    if isinstance(op, ops.Div | ops.Pow | ops.Rsqrt):
        return op.type.dtype is not FLOAT32
    parameters = set(op.input_tensors).difference(op.data_operands)
    is_steered = not all(isinstance(value, Const) for value in parameters)
    return is_steered or isinstance(op, Opaque | ops.Composite | ops.FloorDiv | ops.FloorMod)


def _callee(op: Opaque, role: str, m: Match) -> Graph:
    """Only ops that a result needs are kept, so none may have an effect but to call more such ops."""
    graphs = m.model.graphs
    found = [index for index, field in op.callees if field == f"{role}_subgraph_index"]
    require(found)
    reached = found.copy()
    for index in reached:
        require(0 < index < len(graphs) and graphs[index] is not m.graph)
        graph = graphs[index]
        for inner in graph.nodes():
            is_pure = not inner.has_effect or (inner.kind in ("WHILE", "IF") and not graph._control_edges)
            require(is_pure, f"its {inner.kind} may have an effect")
            reached += dict(inner.callees).keys() - reached if isinstance(inner, Opaque) else ()
        require(graph.tensors().isdisjoint(graph._undefined))
    return graphs[found[0]]


def _is_true(condition: Sequence[Value]) -> bool:
    require(len(condition) == 1 and condition[0].type.size == 1)
    return bool(constant(condition[0], "its condition is computed at run time").raw.item())


def _called(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    given, wanted = ([(value.type.dtype, value.type.quant) for value in side] for side in (arguments, graph.inputs))
    require(given == wanted)
    values = cloned(graph.nodes(), dict(zip(graph.inputs, arguments, strict=True)), specialized)
    return [values.get(tensor, tensor) for tensor in graph.outputs]
