"""Convolutions in a cheaper form, and results that are computed only to be cut off."""

from dataclasses import replace

from circlefuse.ir import INT16, Const, Decline, Value, constant, require
from circlefuse.ops import (
    Conv2D,
    DepthwiseConv2D,
    FullyConnected,
    Linear,
    Padding,
    Slice,
    StridedSlice,
    TransposeConv,
    Window,
    vector,
)
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.weights import is_per_channel, parameters, sums_exactly, with_outputs


@rule(when=lambda conv, _: conv.groups > 1)
def grouped_conv_to_depthwise(conv: Conv2D, m: Match) -> Value:
    """W∗x, with one input channel per group  ⇒  depthwise(x, W)"""
    require(conv.weights.type.shape[3] == 1)
    require(not conv.is_hybrid, "XNNPACK has no depthwise kernel that quantizes at run time")
    weights = constant(conv.weights).transposed((3, 1, 2, 0))
    # The depthwise int16 kernel takes only an int64 bias, which is how a literal is stored.
    bias = Const(parameters(conv)[1]) if conv.x.type.dtype is INT16 else conv.bias
    # The two kernels round a quantized sum in different ways, so this is never exact.
    return DepthwiseConv2D(conv.x, weights, bias, conv.stride, conv.padding, conv.dilation)


@rule
def drop_unused_outputs(op: Slice | StridedSlice, m: Match) -> Value:
    """(W∗x + b)[…, i:j]  ⇒  W[i:j]∗x + b[i:j]"""
    f = m.absorb(op.x, Linear, activation=True)
    require(isinstance(f, FullyConnected | TransposeConv) or (isinstance(f, Conv2D) and f.groups == 1))
    channels = _spans(op)[-1]
    require(op.cuts.keys() <= {op.type.rank - 1} and op.type.shape[-1] > 0)
    narrow = with_outputs(f, lambda array: array[channels])
    if isinstance(f, Conv2D) and f.is_hybrid:  # one channel has one scale, and that selects another kernel
        require(is_per_channel(narrow.weights) == is_per_channel(f.weights), "its input would be rounded another way")
    m.exact = sums_exactly(f)
    if isinstance(narrow, TransposeConv):
        require(op.type.is_static)
        narrow = replace(narrow, output_shape=vector(op.type.shape))
    return narrow.typed(op.type)


@rule
def crop_transposed_conv(op: Slice | StridedSlice, m: Match) -> Value:
    """transposed_conv(x)[:, a:b, c:d]  ⇒  transposed_conv(x), with a smaller output

    Where SAME or VALID padding for the smaller output cuts off just those pixels.
    """
    conv = m.absorb(op.x, TransposeConv, activation=True)
    _, rows, columns, _ = _spans(op)
    require(conv.type.is_static and conv.x.type.is_static and 0 not in op.type.shape)
    require(op.cuts.keys() <= {1, 2})
    for padding in (Padding.VALID, Padding.SAME):
        if _crops(conv, 1, rows, padding) and _crops(conv, 2, columns, padding):
            m.exact = sums_exactly(conv)
            return replace(conv, output_shape=vector(op.type.shape), padding=padding).typed(op.type)
    raise Decline("no padding of a transposed convolution cuts off these pixels")


def _spans(op: Slice | StridedSlice) -> list[slice]:
    index = op.index
    spans = [span for span in index if isinstance(span, slice)]
    require(len(spans) == len(index) > 0)
    return spans


def _crops(conv: TransposeConv, axis: int, span: slice, padding: Padding) -> bool:
    """The kernel finds its padding as that of the convolution which would undo it."""
    old = Window(conv.type.shape[axis], conv.weights.type.shape[axis], conv.stride[axis - 1], 1, conv.padding)
    kept = range(old.size)[span]
    new = replace(old, size=len(kept), padding=padding)
    fits_input = old.output_size == new.output_size == conv.x.type.shape[axis]
    # XNNPACK takes a stride longer than the kernel only with VALID padding.
    is_as_fast = padding in (Padding.VALID, conv.padding) or new.kernel >= new.stride
    return kept.step == 1 and fits_input and is_as_fast and new.pads[0] == old.pads[0] + kept.start
