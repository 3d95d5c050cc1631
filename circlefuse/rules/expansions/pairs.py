"""Ops that a GPU would fold into one, and so lose an output, channels or the value of a pad."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from circlefuse import ops
from circlefuse.analysis.folded_pairs import differs_from_own_padding, is_folded_away, widens_a_layer, writes_infinity
from circlefuse.ir import FLOAT32, Const, Graph, Op, Value, constant, require
from circlefuse.rewrite import Match, Replacement, Tag, rule
from circlefuse.rules.common.affine import split_constant
from circlefuse.rules.common.padding import padded
from circlefuse.rules.common.readers import substituted
from circlefuse.rules.lowering.padding import as_concatenation
from circlefuse.rules.lowering.pools import as_depthwise

_PADS: tuple[type[ops.Padded], ...] = (ops.Pad, ops.PadV2)
_Foldable: TypeAlias = ops.Linear | ops.BatchMatMul | ops.Arithmetic | ops.Padded


def _reads_foldable_pad(op: Op, graph: Graph) -> bool:
    return any(_is_foldable(graph.producer(tensor), op, graph) for tensor in op.input_tensors)


def _is_foldable(pad: Op | None, reader: Op, graph: Graph) -> bool:
    return pad is not None and differs_from_own_padding(pad, reader, graph) and len(graph.succs(pad)) == 1


_parting = rule(opt_in=True, needs=ops.Padded, when=_reads_foldable_pad, tags=Tag.AVOIDS_GPU_FAULTS)


@_parting
def average_padding_in(pool: ops.AveragePool2D, m: Match) -> Value:
    """average_pool(pad(x))  ⇒  depthwise(pad(x), 1/n)

    Where the pool has padding of its own, which does not count, a MUL corrects the border.
    """
    m.through(pool.x, ops.Pad)
    if not pool.is_padded:
        return as_depthwise(pool)
    require(pool.x.type.is_static)
    amounts = [(0, 0), *(window.pads for window in pool.windows), (0, 0)]
    valid = replace(pool, x=padded(pool.x, amounts), padding=ops.Padding.VALID)
    shares = valid.evaluate(np.pad(np.ones((1, *pool.x.type.shape[1:3], 1)), amounts))
    return ops.Mul(as_depthwise(valid), Const(1 / shares))


@_parting
def pool_padding_apart(pool: ops.MaxPool2D, m: Match) -> Value:
    """max_pool(pad(x, c))  ⇒  max(max_pool(pad(x, the lowest float)), c where the window holds padding)"""
    pad = m.absorb(pool.x, _PADS)
    require(pad.x.type.is_static and pad.type.dtype is FLOAT32)
    m.exact = True
    fill = constant(pad.fill).values.item() if isinstance(pad, ops.PadV2) else 0.0
    border = np.pad(np.full((1, *pad.x.type.shape[1:3], 1), -np.inf), pad.amounts, constant_values=fill)
    inner = replace(pool, x=ops.PadV2(pad.x, pad.paddings, Const(np.finfo(np.float32).min)))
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


@rule(exact=True, opt_in=True, tags=Tag.AVOIDS_GPU_FAULTS)
def join_infinite_padding(pad: ops.PadV2, m: Match) -> Value:
    """pad(x, −∞), unless only a max pool reads it  ⇒  concat(−∞, x, −∞)"""
    require(writes_infinity(pad, m.readers(pad.outputs[0])))
    return as_concatenation(pad)


@rule(exact=True, opt_in=True, when=widens_a_layer, tags=Tag.AVOIDS_GPU_FAULTS)
def tile_widened_operand(op: ops.Add | ops.Mul, m: Match) -> Value:
    """x·c beside a layer, where x has one channel and c has several  ⇒  tile(x)·c

    Also x + c, as where a grey image is normalized for a network that takes three channels.
    """
    x, const = split_constant(op)
    copies = ops.Tile(x, ops.vector((*[1] * (x.type.rank - 1), const.type.shape[-1])))
    return substituted(op, {x: copies})


def _loses_its_output(op: Op, graph: Graph) -> bool:
    return len(op.outputs) == 1 and op.outputs[0] in graph.exposed and is_folded_away(op.outputs[0], graph)


@rule(exact=True, activation=True, opt_in=True, when=_loses_its_output, tags=Tag.AVOIDS_GPU_FAULTS)
def copy_folded_output(op: _Foldable, m: Match) -> Replacement:
    """y = f(x), an output that g reads  ⇒  y = a copy of f(x), and g reads f(x)

    A GPU folds two ops only if nothing else reads the tensor between them, and does not count the app.
    """
    (reader,) = m.readers(op.outputs[0])
    return _copied(op, m.take(reader))


@rule(exact=True, activation=True)
def copy_for_the_cpu(op: _Foldable, m: Match, *, reader: Op) -> Replacement:
    """y = f(x), which g reads on a GPU and the app or an op on the CPU  ⇒  y = a copy of f(x), and g reads f(x)

    A GPU that folds f and g into one does not count the readers outside its partition. Unless the target is `gpu`,
    this parts only a pair that other rewrites have changed, or have brought to the GPU.
    """
    return _copied(op, m.take(reader))


def _copied(op: Op, reader: Op) -> Replacement:
    (output,) = op.outputs
    inner = op.with_inputs(op.inputs).typed(op.type)
    rewired = reader.with_inputs([inner if value is output else value for value in reader.inputs]).typed(reader.type)
    return {output: ops.reshape(inner, op.type.shape), reader.outputs[0]: rewired}
