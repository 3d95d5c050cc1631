"""A stride moved up, so that pixels which are about to be dropped are never computed."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from circlefuse.ir import INT8, UINT8, Const, Op, Quantization, Tensor, Value, require
from circlefuse.ops import Convolution, DepthwiseConv2D, Elementwise, Padding, Pair, Pool, Window
from circlefuse.rewrite import Match, rule
from circlefuse.rules.layout.padding import padded
from circlefuse.rules.lowering.moving import take_as_is

_DEEPEST = 16


@rule(activation=True)
def hoist_stride(op: Convolution | Pool, m: Match) -> Mapping[Tensor, Value]:
    """f(x)[::s], read only by 1×1 ops  ⇒  f(x[::s]), or f with a stride

    Through elementwise ops and 1×1 convolutions, as far as the first wider one. At the end of each
    stage of a ResNet this saves three quarters of two convolutions.
    """
    require(_only_drops_pixels(op) and op.x not in m.graph.exposed and op.x.type.is_real)
    readers = [reader for reader in m.readers(op.x) if isinstance(reader, Convolution | Pool)]
    require(len(readers) == len(m.readers(op.x)))
    require(all(r.x is op.x and r.stride == op.stride and _only_drops_pixels(r) for r in readers))
    require(all(r.inputs.count(op.x) == 1 for r in readers) and _can_skip(m.peek(op.x, Op)))
    require(min(op.x.type.shape[1:]) > 0, "the size of the image is dynamic")
    m.exact = op.x.type.quant is not None  # a float kernel's order of summing follows the image's size
    x = _Hoister(op.stride, m).computed_sparsely(op.x, _DEEPEST)
    require(any(isinstance(taken, Convolution) for taken in m.absorbed))
    return {reader.outputs[0]: _without_stride(reader, x) for reader in readers}


def subsampled(x: Value, stride: Pair) -> Value:
    """x[:, ::s, ::s], as the one op that every back end takes and computes exactly."""
    channels = x.type.shape[3]
    require(channels > 0 and x.type.is_real, "the number of channels is dynamic")
    ones = np.ones((1, 1, 1, channels))
    # On a grid of 1, so that a quantized kernel rescales by exactly 1.
    stored = Const.quantized(ones, Quantization.of(1.0), UINT8 if x.type.dtype is UINT8 else INT8)
    conv = DepthwiseConv2D(x, stored if x.type.quant else Const(ones), None, stride, Padding.VALID)
    return conv.typed(conv.type.with_quant(x.type.quant))


class _Hoister:
    def __init__(self, stride: Pair, m: Match) -> None:
        self._stride = stride
        self._match = m
        self._done: dict[Value, Value] = {}

    def computed_sparsely(self, value: Value, depth: int) -> Value:
        """The pixels of `value` that are kept, by a producer that computes no others."""
        op = take_as_is(value, self._match)
        moved: Op
        if isinstance(op, Convolution) and op.is_pointwise and self._goes_on(op.x, depth):
            moved = op.with_inputs([self._kept(op.x, depth - 1), *op.inputs[1:]])
        elif isinstance(op, Convolution):
            moved = self._with_stride(op)
        else:
            operands = op.input_tensors
            moved = op.with_inputs([self._kept(x, depth - 1) if _is_image(x) else x for x in operands])
        return moved.typed(op.type.with_shape(self._kept_shape(op)))

    def _kept(self, value: Value, depth: int) -> Value:
        if value not in self._done:
            goes_on = self._goes_on(value, depth)
            self._done[value] = self.computed_sparsely(value, depth) if goes_on else subsampled(value, self._stride)
        return self._done[value]

    def _goes_on(self, value: Value, depth: int) -> bool:
        return depth > 0 and self._match.is_private(value) and _can_skip(self._match.peek(value, Op))

    def _kept_shape(self, op: Op) -> tuple[int, ...]:
        batch, height, width, channels = op.type.shape
        return batch, -(-height // self._stride[0]), -(-width // self._stride[1]), channels

    def _with_stride(self, conv: Convolution) -> Op:
        """SAME pads less under a stride, so on an even size it would centre on the wrong pixels."""
        old = conv.windows
        rows, columns = (replace(w, stride=w.stride * s) for w, s in zip(old, self._stride, strict=True))
        strided = replace(conv, stride=(rows.stride, columns.stride))
        if (rows.pads[0], columns.pads[0]) == (old[0].pads[0], old[1].pads[0]):
            return strided
        amounts = [(0, 0), _explicit_pads(old[0], rows), _explicit_pads(old[1], columns), (0, 0)]
        return replace(strided, x=padded(conv.x, amounts), padding=Padding.VALID)


def _explicit_pads(old: Window, new: Window) -> Pair:
    before = old.pads[0]
    return before, max((new.output_size - 1) * new.stride + new.span - before - new.size, 0)


def _only_drops_pixels(op: Convolution | Pool) -> bool:
    return op.kernel == (1, 1) and op.stride != (1, 1) and not _is_hybrid(op)


def _is_hybrid(op: Op) -> bool:
    """Such a kernel quantizes its input by the range of all pixels, the dropped ones too."""
    return isinstance(op, Convolution) and op.is_hybrid


def _can_skip(op: Op | None) -> bool:
    """Whether the op can compute some of its pixels alone."""
    if isinstance(op, Convolution):
        return not op.is_hybrid and min(op.x.type.shape[1:]) > 0
    if not isinstance(op, Elementwise) or op.type.rank != 4:
        return False
    images = [x for x in op.input_tensors if _is_image(x)]
    return all(x.type.is_real and not isinstance(x, Const) and x.type.shape[:-1] == op.type.shape[:-1] for x in images)


def _is_image(x: Value) -> bool:
    """As opposed to an operand that is the same for every pixel."""
    return any(size != 1 for size in x.type.shape[-3:-1])


def _without_stride(reader: Convolution | Pool, x: Value) -> Value:
    return replace(reader, x=x, stride=(1, 1)).typed(reader.type)
