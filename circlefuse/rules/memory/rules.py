"""Stages in parts, pads in kernels, and the plan of the arena."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

from circlefuse.analysis.arena import better_offsets
from circlefuse.ir import Decline, Op, Tensor, Value, constant, require
from circlefuse.ops import BatchMatMul, Convolution, Linear, Pad, Padding, Pair, Pool, Reduction, Window
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.padding import pads_as_same
from circlefuse.rules.common.weights import with_zeros
from circlefuse.rules.memory.parts import Split, in_parts


@rule(activation=True, tags=Tag.SAVES_MEMORY)
def group_channels(_: Op, m: Match, *, split: Split | None = None) -> Value:
    """f(W∗x)  ⇒  concat(f(W₁∗x), f(W₂∗x), …), along the channels

    Where f treats each channel by itself, as a depthwise convolution or a pool does. Nothing is computed twice.
    """
    return _split_stage(split, m)


@rule(activation=True, tags=Tag.SAVES_MEMORY)
def tile_stage(_: Op, m: Match, *, split: Split | None = None) -> Value:
    """f(x)  ⇒  concat(f(x[:a + halo]), f(x[a − halo : b + halo]), …), along the rows or columns

    Where f is a run of convolutions, pools and elementwise ops, with any branches that join within it.
    Only with `--minimize memory` or `--max-memory`.
    """
    return _split_stage(split, m)


@rule(exact=True, needs=Pad, tags=Tag.SAVES_MEMORY)
def pad_into_kernel(conv: Convolution, m: Match) -> Value:
    """conv_valid(pad(x), W)  ⇒  conv_same(x, pad(W))

    Under a stride, SAME pads less in front than PyTorch does. A row and a column of zeros make up for that.
    Only with `--minimize memory` or `--max-memory`.
    """
    return without_pad(conv, m.absorb(conv.x, Pad))


@rule(exact=True, activation=True, tags=Tag.SAVES_MEMORY)
def plan_memory(_: Op, m: Match) -> Mapping[Tensor, Value]:
    """tensors placed when the model loads  ⇒  tensors placed by the file

    Writes `OfflineMemoryAllocation` where that needs a smaller arena than TFLite Micro's own planner.
    """
    require(len(m.model.graphs) == 1, "releases of TFLite Micro differ on a plan for several subgraphs")
    require(all(op.kind != "CUSTOM:ethos-u" for op in m.graph.nodes()), "Vela has fixed the addresses of its tensors")
    m.offsets = better_offsets(m.graph)
    require(m.offsets)
    return {}


def without_pad(conv: Convolution, pad: Pad) -> Convolution:
    """The convolution on the pad's operand, with the least zeros around its kernel that keep its windows."""
    batch, rows, columns, channels = pad.amounts
    require(batch == channels == (0, 0) and not conv.is_padded)
    require(conv.x.type.quant, "in float, an infinity times a new zero would be NaN")
    same = replace(conv, x=pad.x, padding=Padding.SAME)
    zeros = [(0, 0), *map(_zeros_around, same.windows, (rows, columns)), (0, 0)]
    return replace(same, weights=with_zeros(constant(conv.weights), zeros)).typed(conv.type)


def _zeros_around(window: Window, amounts: Pair) -> Pair:
    for before, after in sorted(product(range(3), repeat=2), key=sum):
        wider = replace(window, kernel=before + window.kernel + after)
        if pads_as_same(wider, (amounts[0] + before * window.dilation, amounts[1] + after * window.dilation)):
            return before, after
    raise Decline("SAME padding would give other windows, with a wider kernel too")


def _split_stage(split: Split | None, m: Match) -> Value:
    if split is None:
        raise Decline
    for op in split.stage[:-1]:
        m.take(op)
    # A float kernel's order of summing follows the shapes.
    m.exact = all(op.type.quant or not isinstance(op, Linear | BatchMatMul | Pool | Reduction) for op in split.stage)
    m.order = in_parts(split)
    return m.order[-1]
