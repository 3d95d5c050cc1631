"""Tensors whose channels can only be removed together. Channels lie along the last axis."""

from typing import NamedTuple, TypeGuard

import numpy as np

from circlefuse import ops
from circlefuse.ir import Array, Const, Decline, Graph, Op, Tensor, Use, Value, require
from circlefuse.rewrite.match import is_rewritable

_LARGEST_LAYER = 1 << 22  # in weights; larger ones stay unread

# Each gives numbers for numbers, so a channel that is removed held no NaN of its own.
_CHANNELWISE = (
    *(ops.Movement, ops.Concatenation, ops.Pool, ops.Resize, ops.Mean, ops.Sum, ops.ReduceMax, ops.ReduceMin),
    *(ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum, ops.Neg, ops.Abs, ops.Quantize, ops.Dequantize),
    *(ops.Clamp, ops.Relu0To1, ops.LeakyRelu, ops.Prelu, ops.Elu, ops.Gelu, ops.HardSwish, ops.Logistic, ops.Tanh),
)


class Link(NamedTuple):
    """Some channels of an op's result, each of which comes from one channel of an operand."""

    operand: Tensor
    sources: Array
    targets: slice = slice(None)


class Group:
    """The result of a layer, and all tensors that ops which mix no channels tie to it.

    A *layer* is a convolution or dense layer that computes each channel from all of its input's.
    """

    def __init__(self, layer: ops.Linear, graph: Graph) -> None:
        self.tensors: set[Tensor] = set()
        self.fixed: set[Tensor] = set()
        """The tensors that must keep all their channels."""
        self.writers: set[ops.Linear] = set()
        self.readers: set[ops.Linear] = set()
        self.links: dict[Op, list[Link]] = {}
        self._ties: set[tuple[Op, Tensor]] = set()
        pending = [layer.outputs[0]]
        while pending:
            if (tensor := pending.pop()) not in self.tensors:
                self.tensors.add(tensor)
                pending += self._visit(tensor, graph)
        self.ops = sorted({*self.writers, *self.readers, *self.links}, key=graph.position)

    def _visit(self, tensor: Tensor, graph: Graph) -> list[Tensor]:
        """Gives the tensors that are tied to this one."""
        tied, producer = [], graph.producer(tensor)
        if tensor in graph.exposed:
            self.fixed.add(tensor)
        for op in (producer, *graph.users(tensor)):
            if (op, tensor) in self._ties:
                continue
            links = [] if op is None else _links(op)
            if op is not None and links and (op is producer or any(link.operand is tensor for link in links)):
                self.links[op] = links
                ends = [*op.outputs, *(link.operand for link in links)]
                self._ties.update((op, end) for end in ends)
                tied += ends
            elif is_layer(op) and op is producer and _has_constant_shape(op):
                self.writers.add(op)
            elif is_layer(op) and op.x is tensor and op.weights.type.shape[-1] % channels_of(tensor) == 0:
                self.readers.add(op)
            else:
                self.fixed.add(tensor)
        return tied


def channels_of(value: Value) -> int:
    return value.type.shape[-1] if value.type.rank else 1


def is_layer(op: Op | None) -> TypeGuard[ops.Linear]:
    if not isinstance(op, ops.Linear) or isinstance(op, ops.DepthwiseConv2D) or not _has_plain_parameters(op):
        return False
    return not isinstance(op, ops.Conv2D) or op.groups == 1


def _has_plain_parameters(op: ops.Linear) -> bool:
    parameters = op.data_operands[1:]
    is_plain = all(isinstance(c, Const) and not c.storage.is_packed and c.storage.type.dtype.numpy for c in parameters)
    is_usual = is_rewritable(op) and _has_channels(op) and _has_channels(op.x) and op.type.dtype is op.x.type.dtype
    return is_plain and is_usual and 0 < op.weights.type.size <= _LARGEST_LAYER


def _has_constant_shape(op: ops.Linear) -> bool:
    return not isinstance(op, ops.TransposeConv) or isinstance(op.output_shape, Const)


def _has_channels(value: Value) -> bool:
    type = value.type
    return type.is_real and type.rank > 0 and type.shape[-1] > 0 and not (type.quant and type.quant.per_channel)


def _links(op: Op) -> list[Link]:
    """Empty unless the op is known to mix no channels."""
    try:
        is_depthwise = isinstance(op, ops.DepthwiseConv2D) and _has_plain_parameters(op)
        require((is_depthwise or isinstance(op, _CHANNELWISE)) and len(op.outputs) == 1 and is_rewritable(op))
        require(_has_channels(op))
        links = _links_by_kind(op, channels_of(op))
        require(all(_has_channels(link.operand) for link in links))
    except Decline:
        return []
    return links


def _links_by_kind(op: Op, count: int) -> list[Link]:
    x, last = op.input_tensors[0], op.type.rank - 1
    match op:
        case ops.DepthwiseConv2D():
            require(op.weights.type.shape[0] == 1)
            return [Link(x, np.arange(count) // op.depth_multiplier)]
        case ops.Reshaping():  # also one that flattens pixels, and so repeats the channels
            require(_has_channels(x) and count % channels_of(x) == 0)
            return [Link(x, np.arange(count) % channels_of(x))]
        case ops.Concatenation() if op.joined_axis == last:
            ends = np.cumsum([channels_of(part) for part in op.parts])
            return [_placed(part, end - channels_of(part)) for part, end in zip(op.input_tensors, ends, strict=True)]
        case ops.Pad():
            return [_placed(x, op.amounts[last][0])]
    axes = op.axis_map()
    require(any((a.operands, a.results, a.use) == ((axes.rank - 1,), (last,), Use.KEPT) for a in axes.axes))
    operands = [tensor for tensor in op.input_tensors if tensor in axes.operands and channels_of(tensor) != 1]
    if isinstance(op, ops.Elementwise):  # its constants are cut to fit
        operands = [tensor for tensor in operands if not isinstance(tensor, Const)]
    return [_placed(tensor, 0) for tensor in operands]


def _placed(operand: Tensor, start: int) -> Link:
    count = channels_of(operand)
    return Link(operand, np.arange(count), slice(start, start + count))
