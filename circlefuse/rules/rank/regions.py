"""Whole regions of ops on tensors of high rank, rebuilt at rank 4."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from circlefuse import ops
from circlefuse.ir import Const, Decline, Graph, Op, Tensor, Value, require
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.rank.merging import at_low_rank, has_high_rank, is_lowerable


@rule(exact=True, activation=True, when=lambda op, _: has_high_rank(op))
def lower_rank(root: Op, m: Match) -> dict[Tensor, Value]:
    """g(x), at rank 5 or more  ⇒  g′(x), at rank 4

    Where g is any graph of reshapes, transposes, elementwise ops, broadcasts, slices, gathers, joins, pads,
    reductions, softmaxes and matrix products. Each op merges the neighbouring axes that it treats alike, and
    takes several steps if more than four are left.
    """
    return _at_low_rank(_region(root, m.graph, is_lowerable), m)


@rule(activation=True, needs=ops.Conv3D, when=lambda op, _: has_high_rank(op), tags=Tag.TRADE_OFF)
def lower_volumes(root: Op, m: Match) -> dict[Tensor, Value]:
    """conv3d(x, W)  ⇒  conv2d(concat(the frames of x under W)), with the ops around it at rank 4"""
    region = _region(root, m.graph, lambda op: is_lowerable(op) or isinstance(op, ops.Conv3D))
    require(any(isinstance(op, ops.Conv3D) for op in region))
    return _at_low_rank(region, m)


def _at_low_rank(region: list[Op], m: Match) -> dict[Tensor, Value]:
    results: dict[Tensor, Value] = {}
    for op in region:
        with suppress(Decline):  # the op stays, and reads its operands in their old shapes
            operands = [results.get(value, value) if isinstance(value, Tensor) else value for value in op.inputs]
            results.update(zip(op.outputs, at_low_rank(op.with_inputs(operands).typed(*op.types)), strict=True))
            m.exact &= not (isinstance(op, ops.Reduction) and op.type.is_real and not op.is_exact)
    require(results)
    return results


def _region(root: Op, graph: Graph, admits: Callable[[Op], bool]) -> list[Op]:
    """The ops that tensors of high rank connect with `root`, in order. Only the first of them walks them all."""
    require(admits(root))
    members, pending = {root}, [root]
    while pending:
        for op in _neighbours(pending.pop(), graph):
            if op not in members and is_rewritable(op) and admits(op):
                require(graph.position(op) > graph.position(root))
                members.add(op)
                pending.append(op)
    return sorted(members, key=graph.position)


def _neighbours(op: Op, graph: Graph) -> Iterator[Op]:
    for tensor in (*op.input_tensors, *op.outputs):
        if has_high_rank(tensor) and not isinstance(tensor, Const):
            yield from filter(None, [graph.producer(tensor), *graph.users(tensor)])
