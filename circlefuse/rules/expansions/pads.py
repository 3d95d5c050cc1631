"""Pads, reversals and nearest-neighbour resizes, which all only pick or add elements."""

import numpy as np

from circlefuse import ops
from circlefuse.ir import DYNAMIC, Const, Opaque, Value, integers, require
from circlefuse.ops.axes import normalized, with_dim
from circlefuse.rewrite import Match, rule
from circlefuse.rules.lowering.padding import as_concatenation

_WIDEST_SLICED = 8
_ROUNDED_POSITIONS = "kernels round the positions of its pixels in their own ways"


@rule(exact=True)
def expand_pad(pad: ops.Pad | ops.PadV2, m: Match) -> Value:
    """pad(x)  ⇒  concat(0, x, 0), along each padded axis"""
    return as_concatenation(pad)


@rule(exact=True)
def mirror_pad_to_concatenation(pad: ops.MirrorPad, m: Match) -> Value:
    """mirror_pad(x)  ⇒  concat(x[2], x[1], x, x[−2], x[−3]), along each padded axis

    XNNPACK has no MIRROR_PAD, and no slice that runs backward.
    """
    require(max(map(max, pad.amounts)) <= _WIDEST_SLICED, f"it is more than {_WIDEST_SLICED} wide")
    result, rank = pad.x, pad.type.rank
    for axis in reversed(pad.padded_axes):  # the narrow strips first, while they are short
        (before, after), sources = pad.amounts[axis], _mirrored(pad, axis)
        size = ops.vector(with_dim(result.type.shape, axis, 1))
        strips = [
            ops.Slice(result, ops.vector(with_dim((0,) * rank, axis, index)), size)
            for index in (*sources[:before], *sources[len(sources) - after :])
        ]
        result = ops.Concatenation((*strips[:before], result, *strips[before:]), axis)
    return result


@rule(exact=True)
def mirror_pad_to_gather(pad: ops.MirrorPad, m: Match) -> Value:
    """mirror_pad(x)  ⇒  gather(x, [2, 1, 0, 1, 2, …]), along each padded axis"""
    result = pad.x
    for axis in pad.padded_axes:
        result = ops.Gather(result, Const(_mirrored(pad, axis)), axis)
    return result


@rule(exact=True, when=lambda op, _: op.kind == "REVERSE_V2")
def reverse_to_slice(op: Opaque, m: Match) -> Value:
    """reverse(x)  ⇒  x[::−1]"""
    require(len(op.input_tensors) == 2)
    x, axes = op.input_tensors
    rank = x.type.rank
    require(all(-rank <= axis < rank for axis in integers(axes)))
    flipped = {normalized(axis, rank) for axis in integers(axes)}
    return ops.strided_slice(x, [slice(None, None, -1 if axis in flipped else 1) for axis in range(rank)])


@rule(exact=True)
def resize_to_gather(op: ops.ResizeNearestNeighbor, m: Match) -> Value:
    """resize_nearest(x), by whole factors  ⇒  gather(x, [0, 0, 1, 1, …]), along height and width"""
    require(op.x.type.quant == op.type.quant)
    result = op.x
    for axis in (2, 1):
        old, new = op.x.type.shape[axis], op.type.shape[axis]
        is_whole = min(old, new) > 0 and new % old == 0 and not op.align_corners
        require(is_whole, _ROUNDED_POSITIONS)
        sources = np.arange(new, dtype=np.int32) // (new // old)
        reached = np.arange(new, dtype=np.float32) * np.float32(old / new)  # 41·(1/41) falls short of 1
        require(op.half_pixel_centers or np.array_equal(np.floor(reached), sources), _ROUNDED_POSITIONS)
        if new > old:
            result = ops.Gather(result, Const(sources), axis)
    return result


def _mirrored(pad: ops.MirrorPad, axis: int) -> list[int]:
    """For each position of the result along an axis, the position in the input that it copies."""
    size, amounts = pad.x.type.shape[axis], pad.amounts[axis]
    require(size != DYNAMIC, "a padded axis is dynamic")
    is_reflected = pad.mode is ops.MirrorPadMode.REFLECT
    require(max(amounts) <= size - is_reflected)
    return list(map(int, np.pad(np.arange(size), amounts, "reflect" if is_reflected else "symmetric")))
