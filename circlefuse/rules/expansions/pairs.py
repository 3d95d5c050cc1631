"""Pads that a GPU would fold into the op that reads them, though that op pads with something else."""

from dataclasses import replace

import numpy as np

from circlefuse import ops
from circlefuse.analysis.padding import differs_from_own_padding
from circlefuse.ir import FLOAT32, Const, Graph, Op, Value, constant, require
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.lowering.padding import as_concatenation
from circlefuse.rules.lowering.pools import as_depthwise

_PADS: tuple[type[ops.Padded], ...] = (ops.Pad, ops.PadV2)


def _reads_foldable_pad(op: Op, graph: Graph) -> bool:
    return any(_is_foldable(graph.producer(tensor), op, graph) for tensor in op.input_tensors)


def _is_foldable(pad: Op | None, reader: Op, graph: Graph) -> bool:
    return pad is not None and differs_from_own_padding(pad, reader, graph.producer) and len(graph.succs(pad)) == 1


_parting = rule(opt_in=True, needs=ops.Padded, when=_reads_foldable_pad, tags=Tag.AVOIDS_GPU_FAULTS)


@_parting
def average_padding_in(pool: ops.AveragePool2D, m: Match) -> Value:
    """average_pool(pad(x))  ⇒  depthwise(pad(x), 1/n)"""
    m.through(pool.x, ops.Pad)
    return as_depthwise(pool)


@_parting
def pool_padding_apart(pool: ops.MaxPool2D, m: Match) -> Value:
    """max_pool(pad(x, c))  ⇒  max(max_pool(pad(x, −∞)), c where the window holds padding)"""
    pad = m.absorb(pool.x, _PADS)
    require(pad.x.type.is_static and pad.type.dtype is FLOAT32)
    m.exact = True
    fill = constant(pad.fill).values.item() if isinstance(pad, ops.PadV2) else 0.0
    border = np.pad(np.full((1, *pad.x.type.shape[1:3], 1), -np.inf), pad.amounts, constant_values=fill)
    inner = replace(pool, x=ops.PadV2(pad.x, pad.paddings, Const(-np.inf)))
    return ops.Maximum(inner, Const(pool.evaluate(border)))


@_parting
def join_padding(op: ops.Convolution | ops.Pool | ops.Add, m: Match) -> Value:
    """f(pad(x, c))  ⇒  f(concat(c, x, c))"""
    m.exact = True
    joined: dict[Value | None, Value] = {}
    for tensor in op.input_tensors:
        if _is_foldable(m.graph.producer(tensor), m.root, m.graph):
            joined[tensor] = as_concatenation(m.absorb(tensor, _PADS))
    return op.with_inputs([joined.get(value, value) for value in op.inputs])
