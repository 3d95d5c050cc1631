"""Pairs of ops that GPU back ends fold into one, without asking whether that keeps the results."""

from collections.abc import Collection, Iterable
from typing import Protocol

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import GREATEST_HALF, constant_range
from circlefuse.ir import Const, Op, Shape, Tensor, Value
from circlefuse.ops.axes import at_rank

_LONGEST_PATH = 8
_DROPPED_KINDS = (ops.Slice, ops.StridedSlice, ops.Split, ops.Concatenation, ops.Resize, ops.Pad)


class Edges(Protocol):
    """A graph, or the one that a patch would leave."""

    def producer(self, tensor: Tensor) -> Op | None: ...
    def users(self, tensor: Tensor) -> Collection[Op]: ...


def is_folded_away(tensor: Tensor, graph: Edges) -> bool:
    """Whether the ops before and after a tensor become one, so that it is never written, even if it is an output."""
    return len(graph.users(tensor)) == 1 and is_foldable(tensor, graph)


def is_foldable(tensor: Tensor, graph: Edges) -> bool:
    """Whether it would be folded away if a GPU saw only one of its readers."""
    writer = graph.producer(tensor)
    if writer and not isinstance(writer, ops.Reshape):  # a RESHAPE that writes an output stays
        writer = _writer(tensor, graph)
    is_pad = isinstance(writer, (ops.Pad, ops.PadV2))
    if not (is_pad or _is_layer(writer) or _is_affine(writer)):
        return False
    readers = [_reader(tensor, user, graph) for user in graph.users(tensor)]
    if is_pad:
        return any(isinstance(reader, ops.Windowed | ops.Add) for reader in readers)
    # A chain of affine ops goes, one by one, into the layer at either end.
    if any(map(_is_affine, readers)) and _is_layer(_before_chain(writer, graph)):
        return True
    return _is_affine(writer) and any(_is_layer(_after_chain(reader, graph)) for reader in readers)


def chained_to(tensors: Iterable[Tensor], graph: Edges) -> Collection[Tensor]:
    """The computed ones among these tensors, and those whose folding may depend on them."""
    found = {tensor: None for tensor in tensors if not isinstance(tensor, Const)}
    latest = list(found)
    for _ in range(_LONGEST_PATH):
        near: list[Tensor] = []
        for tensor in latest:
            if (writer := graph.producer(tensor)) and passes_folding_on(writer):
                near += writer.input_tensors
            if (reader := only_user(tensor, graph)) and passes_folding_on(reader):
                near += reader.outputs
        if not (latest := [tensor for tensor in near if not (tensor in found or isinstance(tensor, Const))]):
            break
        found.update(dict.fromkeys(latest))
    return found


def passes_folding_on(op: Op) -> bool:
    """Whether the ops on its two sides may still be folded into one."""
    return _is_affine(op) or _may_be_dropped(op) or _pads_an_image(op)


def widens(op: Op) -> bool:
    """Whether it is a float MUL or ADD that makes several channels of one, by a constant."""
    if not (_is_affine(op) and op.is_ranked and op.type.shape[-1:] > (1,)) or op.type.quant:
        return False
    return any(x.type.shape[-1:] == (1,) for x in op.computed_tensors)


def widens_a_layer(op: Op, graph: Edges) -> bool:
    """Whether such an op goes into the layer before or after it, which then has one channel where it needs more."""
    return widens(op) and (_is_layer(_before_chain(op, graph)) or _is_layer(_after_chain(op, graph)))


def differs_from_own_padding(pad: Op | None, reader: Op, graph: Edges) -> bool:
    """Whether `reader` has a way to pad what `pad` does, and would compute something else by it.

    A convolution pads with zeros, and so does a sum of tensors that differ in channels. A pool leaves padding out.
    """
    if not isinstance(pad, ops.Pad | ops.PadV2) or pad.type.rank != 4 or not isinstance(pad.paddings, Const):
        return False
    if pad.type.quant:  # a GPU rounds between the two, which keeps them apart
        return False
    low, high = constant_range(pad.fill)[:2] if isinstance(pad, ops.PadV2) else (0.0, 0.0)
    axes, is_zero = pad.padded_axes.keys(), low == high == 0
    if isinstance(reader, ops.Add):
        return axes == {3} and not is_zero and not any(isinstance(operand, Const) for operand in reader.inputs)
    if not isinstance(reader, ops.Windowed) or not axes or not axes <= {1, 2}:
        return False
    if isinstance(reader, ops.MaxPool2D):
        margins = zip(pad.amounts[1:3], reader.kernel, strict=True)
        sees_input = reader.padding is ops.Padding.VALID and all(max(amounts) < size for amounts, size in margins)
        return high > -GREATEST_HALF and not (sees_input and high <= 0 and _is_rectified(pad.x, graph))
    return isinstance(reader, ops.Pool) or not is_zero


def writes_infinity(pad: Op, readers: Collection[Op]) -> bool:
    """Whether an infinite fill is left for a kernel to write. ML Drift's shader for that does not compile."""
    if not (isinstance(pad, ops.PadV2) and isinstance(pad.fill, Const) and isinstance(pad.paddings, Const)):
        return False
    is_folded = [type(reader) for reader in readers] == [ops.MaxPool2D] and pad.padded_axes.keys() <= {1, 2}
    return not is_folded and bool(np.isinf(pad.fill.values).any())


def _writer(tensor: Tensor, graph: Edges) -> Op | None:
    """The op that writes it once a GPU has dropped those that change nothing, unless that clamps or rounds it."""
    op = graph.producer(tensor)
    for _ in range(_LONGEST_PATH):
        if op is None or not _may_be_dropped(op):
            break
        op = graph.producer(source) if (source := _own_operand(op, graph)) else None
    return op if op and _is_plain(op) and _held_shape(op.outputs[0]) == _held_shape(tensor) else None


def _reader(tensor: Tensor, user: Op | None, graph: Edges) -> Op | None:
    """The op that then reads it in place of `user`."""
    operand = tensor
    for _ in range(_LONGEST_PATH):
        if user is None or not _may_be_dropped(user):
            break
        user = only_user(operand := user.outputs[0], graph)
    return user if _held_shape(operand) == _held_shape(tensor) else None


def _before_chain(op: Op | None, graph: Edges) -> Op | None:
    for _ in range(_LONGEST_PATH):
        if op is None or not _is_affine(op):
            break
        op = _writer(source, graph) if (source := _own_operand(op, graph)) else None
    return op


def _after_chain(op: Op | None, graph: Edges) -> Op | None:
    for _ in range(_LONGEST_PATH):
        if op is None or not (_is_affine(op) and _is_plain(op)):
            break
        op = _next(op, graph)
    return _next(op, graph) if op and _pads_an_image(op) and _is_plain(op) else op


def _next(op: Op, graph: Edges) -> Op | None:
    return _reader(op.outputs[0], only_user(op.outputs[0], graph), graph)


def _own_operand(op: Op, graph: Edges) -> Tensor | None:
    """Its first computed operand, if no other op reads that."""
    operand = next(iter(op.computed_tensors), None)
    return operand if operand and only_user(operand, graph) else None


def only_user(tensor: Tensor, graph: Edges) -> Op | None:
    users = graph.users(tensor)
    return next(iter(users)) if len(users) == 1 else None


def _pads_an_image(op: Op) -> bool:
    """Such a pad goes into a convolution first, and what stands before it can follow."""
    if not (isinstance(op, ops.Pad) and op.type.rank == 4 and isinstance(op.paddings, Const)):
        return False
    return op.padded_axes.keys() <= {1, 2}


def _is_plain(op: Op) -> bool:
    """On a GPU an activation is an op of its own, and so is the rounding of a quantized result."""
    return ops.activation_of(op) is ops.Activation.NONE and not op.type.quant


def _may_be_dropped(op: Op) -> bool:
    """A GPU first makes one reshape of several, and drops the ops of these kinds that keep the shape."""
    if isinstance(op, _DROPPED_KINDS):
        x = op.parts[0] if isinstance(op, ops.Concatenation) else op.x
        return len(op.outputs) == 1 and x.type == op.type
    return isinstance(op, ops.Reshape)


def _held_shape(tensor: Tensor) -> Shape:
    """A GPU holds every tensor at rank 4, with ones after its first axis."""
    shape = tensor.type.shape
    return (*shape[:1], *at_rank(shape[1:], 3))


def _is_layer(op: Op | None) -> bool:
    return isinstance(op, ops.Linear) or (isinstance(op, ops.BatchMatMul) and isinstance(op.b, Const))


def _is_affine(op: Op | None) -> bool:
    """x + x counts as 2·x."""
    if not isinstance(op, (ops.Add, ops.Mul)):
        return False
    return isinstance(op.a, Const) or isinstance(op.b, Const) or (op.a is op.b and isinstance(op, ops.Add))


def _is_rectified(x: Value, graph: Edges) -> bool:
    for _ in range(_LONGEST_PATH):
        if not isinstance(x, Tensor) or (op := graph.producer(x)) is None:
            break
        if (op.bounds if isinstance(op, ops.Clamp) else ops.activation_of(op)).low >= 0:
            return True
        if not isinstance(op, ops.Movement | ops.MaxPool2D) or isinstance(op, ops.PadV2):
            break
        x = op.x
    return False
