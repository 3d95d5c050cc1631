"""Convolutions or dense layers of one input as a single wider one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from circlefuse.ir import INT16, INT64, Array, Const, Decline, Op, Quantization, Tensor, Value, require
from circlefuse.ops import Concatenation, Conv2D, FullyConnected, Linear, Split, SplitV, vector
from circlefuse.ops.axes import normalized
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.common.weights import parameters, sums_exactly

_Layer = Conv2D | FullyConnected

_MOST_READERS = 16  # bounds the work of one attempt


@rule(tags=Tag.TRADE_OFF)
def merge_concatenated_convs(op: Concatenation, m: Match) -> Value:
    """concat(W₁∗x, W₂∗x), along the channels  ⇒  [W₁; W₂]∗x"""
    require(normalized(op.axis, op.type.rank) == op.type.rank - 1)
    parts: list[Value] = []
    for _, run in groupby(op.parts, lambda part: (m.is_private(part) and _family(m.peek(part, Op))) or object()):
        if len(values := list(run)) == 1:
            parts += values
        else:
            parts.append(_merged([m.take(layer) for value in values if (layer := m.peek(value, Op))], m))
    require(m.absorbed and all(part.type.quant == op.type.quant for part in parts))
    return op.with_inputs(parts) if len(parts) > 1 else parts[0]


@rule(activation=True, tags=Tag.TRADE_OFF | Tag.FITS_KERNELS)
def merge_sibling_convs(op: _Layer, m: Match) -> Mapping[Tensor, Value]:
    """W₁∗x, W₂∗x  ⇒  split([W₁; W₂]∗x)

    Trades reading x again for a copy of the results, which pays when they are narrow.
    """
    family, readers = _family(op), m.readers(op.x)
    require(family and 1 < len(readers) <= _MOST_READERS)
    siblings = sorted((reader for reader in readers if _family(reader) == family), key=m.graph.position)
    require(len(siblings) > 1)
    merged, axis = _merged(siblings, m), Const(op.type.rank - 1)
    widths = tuple(sibling.type.shape[-1] for sibling in siblings)
    is_even = len(set(widths)) == 1
    split = Split(axis, merged, len(widths)) if is_even else SplitV(merged, vector(widths), axis, len(widths))
    return {sibling.outputs[0]: split.result(index) for index, sibling in enumerate(siblings)}


def _family(op: Op | None) -> tuple[object, ...] | None:
    """Equal for layers that differ in nothing but the numbers in their weights and biases."""
    if not isinstance(op, _Layer) or not is_rewritable(op) or (isinstance(op, Conv2D) and op.groups != 1):
        return None
    if not (isinstance(op.weights, Const) and isinstance(op.bias, Const | None) and op.type.is_real):
        return None
    if not has_usual_bias(op):
        return None
    stored = op.weights.storage.type
    quant = stored.quant and ("per channel" if stored.quant.per_channel and not stored.quant.axis else stored.quant)
    return op.kind, op.x, op.options, op.type.quant, op.weights.type.dtype, stored.dtype, stored.shape[1:], quant


def _merged(siblings: Sequence[Op], m: Match) -> Value:
    layers = [op for op in siblings if isinstance(op, _Layer)]
    weights, biases = zip(*map(parameters, layers), strict=True)
    first = layers[0]
    m.exact = sums_exactly(first)
    merged = replace(first, weights=stacked(weights), bias=Const(np.concatenate(biases)))
    return merged.typed(merged.type.with_quant(first.type.quant))


def has_usual_bias(op: Linear) -> bool:
    """A new bias for int16 is stored as int64, and one of another type selects another kernel."""
    return op.bias is None or op.x.type.dtype is not INT16 or op.bias.type.dtype is INT64


def stacked(weights: Sequence[Const]) -> Const:
    """Along the first axis, which is that of the output channels. No number changes."""
    stored = [const.storage for const in weights]
    raw, quant = np.concatenate([const.raw for const in stored]), stored[0].type.quant
    if quant is not None and (quant.per_channel or any(const.type.quant != quant for const in stored)):
        scales, zero_points = zip(*map(_by_channel, stored), strict=True)
        require(raw.dtype.kind == "i", "uint8 weights have one scale for all channels, and these differ in theirs")
        quant = Quantization.of(np.concatenate(scales), np.concatenate(zero_points))
    const = Const.from_raw(raw, quant)
    return const if weights[0].source is None else const.decoded()


def _by_channel(weights: Const) -> tuple[Array, Array]:
    """The scale and the zero point of each output channel."""
    quant, count = weights.type.quant, weights.type.shape[0]
    if quant is None or quant.axis or len(quant.scales) not in (1, count):
        raise Decline
    return np.broadcast_to(quant.scales, count), np.broadcast_to(quant.zero_points, count)
