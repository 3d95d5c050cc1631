"""Pairs of ops that GPU back ends fold into one, without asking whether that keeps the results."""

from collections.abc import Collection
from typing import Protocol

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import GREATEST_HALF, constant_range
from circlefuse.ir import Const, Op, Tensor, Value

_LONGEST_PATH = 8


class Edges(Protocol):
    """A graph, or the one that a patch would leave."""

    def producer(self, tensor: Tensor) -> Op | None: ...
    def users(self, tensor: Tensor) -> Collection[Op]: ...


def is_folded_away(tensor: Tensor, graph: Edges) -> bool:
    """Whether the ops before and after a tensor become one, so that it is never written, even if it is an output."""
    producer, reader = graph.producer(tensor), _only_reader(tensor, graph)
    if isinstance(producer, ops.StridedSlice) and _is_dropped(producer):  # a RESHAPE that writes an output stays
        source = producer.input_tensors[0]
        producer = graph.producer(source) if len(graph.users(source)) == 1 else None
    if isinstance(producer, ops.Pad | ops.PadV2):
        return isinstance(reader, ops.Windowed | ops.Add)
    if _is_layer(producer):
        return is_affine(reader)
    if not is_affine(producer):
        return False
    for _ in range(_LONGEST_PATH):  # a chain of affine ops goes into the layer after it one by one
        if reader is None or not is_affine(reader):
            break
        reader = _only_reader(reader.outputs[0], graph)
    return _is_layer(reader)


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


def _only_reader(tensor: Tensor, graph: Edges) -> Op | None:
    for _ in range(_LONGEST_PATH):
        if len(readers := graph.users(tensor)) != 1:
            break
        (reader,) = readers
        if not _is_dropped(reader):
            return reader
        tensor = reader.outputs[0]
    return None


def _is_dropped(op: Op) -> bool:
    """A GPU first drops the reshapes and strided slices that change nothing."""
    return isinstance(op, ops.Reshape | ops.StridedSlice) and op.x.type == op.type


def _is_layer(op: Op | None) -> bool:
    return isinstance(op, ops.Linear) or (isinstance(op, ops.BatchMatMul) and isinstance(op.b, Const))


def is_affine(op: Op | None) -> bool:
    """x + x counts as 2·x."""
    is_doubling = isinstance(op, ops.Add) and op.a is op.b
    return is_doubling or (isinstance(op, ops.Add | ops.Mul) and any(isinstance(x, Const) for x in op.inputs))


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
