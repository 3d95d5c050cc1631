"""Depthwise and grouped convolutions that an exporter wrote as one convolution for each group."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circlefuse.ir import Array, Const, Decline, Op, Value, require
from circlefuse.ops import Concatenation, Conv2D, Convolution, DepthwiseConv2D, Slice, Split, SplitV, StridedSlice
from circlefuse.ops.axes import with_dim
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rewrite.rule import follows
from circlefuse.rules.common.selections import Selection, selection
from circlefuse.rules.common.shortening import rounding_lanes
from circlefuse.rules.common.weights import parameters, sums_exactly
from circlefuse.rules.lowering.siblings import has_usual_bias, stacked

_CUTS = (Slice, StridedSlice, Split, SplitV)
_SWAPPED = 3, 1, 2, 0  # between the weights of a depthwise convolution and those of a grouped one


@rule(needs=_CUTS, when=follows(Convolution))
def join_depthwise_conv(op: Concatenation, m: Match) -> Value:
    """concat(W₁∗x[…, 0], W₂∗x[…, 1], …)  ⇒  depthwise(x, [W₁; W₂; …])

    Also for depthwise convolutions of neighbouring slices.
    """
    return _joined(op, m, is_depthwise=True)


@rule(needs=_CUTS, when=follows(Convolution), tags=Tag.TRADE_OFF | Tag.FITS_KERNELS)
def join_grouped_conv(op: Concatenation, m: Match) -> Value:
    """concat(W₁∗x[…, :n], W₂∗x[…, n:2n], …)  ⇒  [W₁; W₂; …]∗x in groups

    LiteRT's builtin kernels run a grouped convolution in their slow reference code.
    """
    return _joined(op, m, is_depthwise=False)


class _Branch(NamedTuple):
    """A convolution of some channels."""

    conv: Convolution
    cut: Op
    channels: Selection
    weights: Const
    bias: Array

    @property
    def family(self) -> tuple[object, ...]:
        """Equal for branches that can be groups of one convolution."""
        conv = self.conv
        geometry = conv.kernel, conv.stride, conv.dilation, conv.padding, conv.activation
        widths = conv.x.type.shape[3] // conv.groups, conv.out_channels // conv.groups
        return self.channels.x, geometry, widths, self.weights.storage.type.dtype

    def follows(self, other: "_Branch") -> bool:
        return self.family == other.family and self.channels.spans[3].start == other.channels.spans[3].stop


def _joined(op: Concatenation, m: Match, is_depthwise: bool) -> Value:
    require(op.type.rank == 4 and op.joined_axis == 3 and all(part.type.quant == op.type.quant for part in op.parts))
    runs: list[tuple[Value, list[_Branch]]] = []
    for part in op.parts:
        branch = m.attempt(_branch, part)
        if branch is None or (branch.conv.groups == branch.conv.x.type.shape[3]) != is_depthwise:
            runs.append((part, []))
        elif runs and runs[-1][1] and branch.follows(runs[-1][1][-1]):
            runs[-1][1].append(branch)
        else:
            runs.append((part, [branch]))
    require(len(runs) < len(op.parts))
    parts = [_one_conv(run, m, is_depthwise) if len(run) > 1 else part for part, run in runs]
    return op.with_inputs(parts) if len(parts) > 1 else parts[0]


def _branch(part: Value, m: Match) -> _Branch:
    conv = m.peek(part, Convolution)
    if conv is None or not m.is_private(part) or not isinstance(cut := m.peek(conv.x, Op), _CUTS):
        raise Decline
    channels = selection(cut, cut.outputs.index(conv.input_tensors[0]))
    require(len(channels.spans) == 4 and channels.lengths == channels.shape)
    require(channels.cut_axes == [3] and channels.is_contiguous and has_usual_bias(conv))
    return _Branch(conv, cut, channels, *parameters(conv))


def _one_conv(run: Sequence[_Branch], m: Match, is_depthwise: bool) -> Value:
    first, channels = run[0].conv, run[0].channels
    require(not first.is_hybrid, f"{first.name} quantizes its own part of the input at run time")
    for branch in run:
        m.take(branch.conv)
        m.take(branch.cut, may_stay=True)
    weights = stacked([b.weights.transposed(_SWAPPED) if b.conv.out_axis else b.weights for b in run])
    bias = Const(np.concatenate([branch.bias for branch in run]))
    span = range(channels.spans[3].start, run[-1].channels.spans[3].stop)
    x = channels.with_span(3, span)._replace(shape=with_dim(channels.shape, 3, len(span))).built()
    kind, weights = (DepthwiseConv2D, weights.transposed(_SWAPPED)) if is_depthwise else (Conv2D, weights)
    joined = kind(x, weights, bias, first.stride, first.padding, first.dilation, first.activation)
    # Each kind of convolution has a quantized kernel of its own, and they round in different ways.
    m.exact = sums_exactly(first) and all(
        isinstance(conv, DepthwiseConv2D) and conv.out_channels % rounding_lanes(conv) == 0 for conv, *_ in run
    )
    return joined.typed(joined.type.with_quant(first.type.quant))
