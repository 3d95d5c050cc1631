"""Which channels of a group are needed, and the group rebuilt without the others."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import value_range
from circlefuse.ir import INT16, Array, Const, Graph, Op, Quantization, Tensor, Value, constant, integers, require
from circlefuse.ops.movement import like
from circlefuse.passes.channels.group import Group, channels_of, is_layer
from circlefuse.passes.channels.ranges import ChannelRanges, accumulator_scales, reads_padding, weights_of
from circlefuse.rewrite import Match, Pass, Rewriter, rule
from circlefuse.rewrite.gain import require_gain
from circlefuse.rules.common.readers import substituted
from circlefuse.rules.common.shortening import Shortened, rounding_lanes, rounds_by_position
from circlefuse.rules.common.weights import parameters

_VECTOR = 8  # kernels take about this many channels at once, and are no faster on fewer
_NEAREST_ACTIVATION = 3  # how many ops before a layer are asked for the range of its input

_Masks = Mapping[Value, Array]
"""For each tensor of a group, which channels stay."""


@rule(activation=True)
def remove_dead_channels(layer: ops.Linear, m: Match, *, group: Group | None = None) -> Mapping[Tensor, Value]:
    """W₂∗f(W₁∗x)  ⇒  the same without the channels that are constant, or that W₂ does not read

    f is any graph of ops that mix no channels, such as depthwise convolutions, pools, sums and concatenations.
    A constant channel goes into the bias of its readers. Layers keep a multiple of 8 channels.
    """
    group = group or Group(layer, m.graph)
    kept: dict[Value, Array] = {tensor: np.full(channels_of(tensor), tensor in group.fixed) for tensor in group.tensors}
    _spread(kept, group)
    require(_drops_any(kept))
    before = {op for writer in group.writers for op in _bounding(writer.x, m)}
    ranges = ChannelRanges(group, lambda value: value_range(value, m.graph, through=before))
    for op in group.ops:
        if isinstance(op, ops.Linear) and (op in group.readers or op in group.links):
            kept[op.x] |= _needed_by(op, ranges)
    _spread(kept, group)
    require(_drops_any(kept))
    _fill_vectors(kept, group)
    require(_drops_any(kept), f"too few channels are dead to leave a smaller multiple of {_VECTOR}")

    members, values = set(group.ops), dict[Value, Value]()
    for op in sorted(members | before, key=m.graph.position):
        if op in members or not values.keys().isdisjoint(op.inputs):
            source = _reading(op, kept[op.x], ranges) if isinstance(op, ops.Linear) and op in group.readers else op
            values[op.outputs[0]] = substituted(_giving(source, kept.get(op.outputs[0]), values), values)
        else:
            m.take(op, may_stay=True)  # the proof rests on it, so it is run when the rewrite is checked by itself
    narrowed = [op for op in group.links if not kept[op.outputs[0]].all()]
    moves_leftovers = any(rounds_by_position(op, values[op.outputs[0]].type.size) for op in narrowed)
    m.exact = all(tensor.type.quant for tensor in group.tensors) and not moves_leftovers
    return {tensor: value for tensor, value in values.items() if isinstance(tensor, Tensor)}


class DeadChannels(Pass):
    """Looks at each group once, the last first: a channel that goes may have been another's only reader."""

    repeats = True

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        seen: set[Tensor] = set()
        layers = list(filter(is_layer, reversed(graph.nodes())))
        dense = set(filter(_is_dense_and_unbounded, layers))
        for op in layers:
            if op in graph and op.outputs[0] not in seen and not dense.issuperset([op, *graph.succs(op)]):
                group = Group(op, graph)
                seen |= group.tensors
                rewriter.apply(self.rules, op, graph, judge=require_gain, group=group)


DEAD_CHANNELS = DeadChannels("dead channels", (remove_dead_channels,))


def _is_dense_and_unbounded(op: ops.Linear) -> bool:
    """Between such layers every channel varies and is read, which spares the analysis."""
    is_unbounded = op.type.quant is None and ops.activation_of(op) is ops.Activation.NONE
    return is_unbounded and np.count_nonzero(constant(op.weights).storage.raw) == op.weights.type.size


def _bounding(x: Value, m: Match) -> list[Op]:
    """The ops that may tell the range of a float, as far as the nearest activation."""
    path = []
    for op in m.path(x, (ops.Fusable, ops.Clamp, ops.Movement), longest=_NEAREST_ACTIVATION):
        if op.type.quant is not None or len(op.outputs) > 1:
            break
        path.append(op)
        if isinstance(op, ops.Clamp) or ops.activation_of(op) is not ops.Activation.NONE:
            return path
    return []


def _needed_by(op: ops.Linear, ranges: ChannelRanges) -> Array:
    """The channels of its input that `op` cannot do without, whichever of its own stay."""
    x = ranges.of(op.x)
    if op.is_hybrid:  # it quantizes its input by the range of all channels, which includes zero
        return ~x.is_zero
    if isinstance(op, ops.DepthwiseConv2D):
        return np.zeros_like(x.is_zero)
    is_read = weights_of(op).reshape(-1, channels_of(op.x)).any(0)
    takes_bias = op.bias is not None or op.type.dtype is not INT16  # there a bias selects another kernel
    return np.asarray(is_read & ~(x.is_constant if takes_bias and not reads_padding(op) else x.is_zero))


def _spread(kept: _Masks, group: Group) -> None:
    """Keep every channel that is tied to one that stays."""
    links = [(kept[op.outputs[0]], link) for op in group.ops for link in group.links.get(op, ())]
    count = None
    while count != (count := sum(map(np.count_nonzero, kept.values()))):
        for result, (operand, sources, targets) in (*reversed(links), *links):
            kept[operand][sources[result[targets]]] = True
            result[targets] |= kept[operand][sources]


def _fill_vectors(kept: _Masks, group: Group) -> None:
    """Keep dead channels too, until no op is left with a part of a vector that it did not have."""
    runs = []
    for op in group.ops:
        if op in group.writers or isinstance(op, ops.Pad):
            runs.append((kept[op.outputs[0]], _VECTOR))
        elif op in group.links and (lanes := rounding_lanes(op)) > 1:
            runs.append((kept[op.outputs[0]][: channels_of(op) // lanes * lanes], lanes))
    while partial := [(run, lanes) for run, lanes in runs if not run.all() and (run.sum() % lanes or not run.any())]:
        run, lanes = partial[0]
        run[np.flatnonzero(~run)[: lanes - run.sum() % lanes]] = True
        _spread(kept, group)


def _drops_any(kept: _Masks) -> bool:
    return not all(mask.all() for mask in kept.values())


def _reading(op: ops.Linear, mask: Array, ranges: ChannelRanges) -> Op:
    """With the weights and the bias for only these channels of its input."""
    columns = np.resize(mask, op.weights.type.shape[-1])
    bias = _bias_with(op, np.where(columns, 0, ranges.of_columns(op).low))
    return op.with_parameters(_selected(op.weights, columns, -1), bias).typed(op.type)


def _giving(op: Op, mask: Array | None, narrowed: Mapping[Value, Value]) -> Op:
    """With the constants and the type for only these channels of its result."""
    if mask is None or mask.all():
        return op
    type, move = op.type, Shortened(op.type.rank - 1, int(mask.sum()))
    match op:
        case ops.Linear():
            op = op.with_parameters(_selected(op.weights, mask, op.out_axis), op.bias and _selected(op.bias, mask, -1))
            if isinstance(op, ops.TransposeConv):
                op = replace(op, output_shape=like(op.output_shape, move.shape(integers(op.output_shape))))
        case ops.Elementwise():
            op = op.with_inputs([_selected(x, mask, -1) if _is_per_channel(x) else x for x in op.data_operands])
        case ops.Pad():
            *others, (before, after) = op.amounts
            amounts = int(mask[:before].sum()), int(mask[len(mask) - after :].sum())
            op = replace(op, paddings=like(op.paddings, [*others, amounts]))
        case ops.Movement():
            op = op.with_axes([narrowed[op.x]], move, move)
    return op.typed(move.type(type))


def _is_per_channel(operand: Value) -> bool:
    return isinstance(operand, Const) and channels_of(operand) > 1


def _selected(operand: Value, mask: Array, axis: int) -> Value:
    return operand if mask.all() else constant(operand).rearranged(lambda array: array.compress(mask, axis))


def _bias_with(op: ops.Linear, constants: Array) -> Value | None:
    """With what the weights make of these constant inputs. Those that they do not read may be anything."""
    shift = weights_of(op).sum(1) @ constants
    if not shift.any():
        return op.bias
    if op.type.quant is None:
        return Const(parameters(op)[1] + shift)
    scales = accumulator_scales(op)
    bias = constant(op.bias or Const.from_raw(np.zeros(op.out_channels, np.int32), Quantization.of(scales)))
    total = bias.raw + np.rint(shift / scales)
    require(np.abs(total).max() < bias.type.dtype.limits[1], f"the bias of {op.name} would overflow")
    return Const.from_raw(total.astype(bias.raw.dtype), bias.type.quant)
