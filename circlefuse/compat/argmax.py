"""Where a max pool finds its maxima, in builtin ops."""

import math
from itertools import product

import numpy as np

from circlefuse import ops
from circlefuse.ir import INT32, Const, Value, require
from circlefuse.ops import strided_slice
from circlefuse.ops.axes import with_dim
from circlefuse.rules.common.padding import paddings

_MOST_TAPS = 1024  # each takes three ops


def argmax_indices(pool: ops.MaxPool2D, counts_batch: bool) -> Value:
    """For each window, the index of its first maximum in the flattened image, or in the whole batch."""
    shape, axes = pool.x.type.shape, range(0 if counts_batch else 1, 4)
    require(all(pool.type.shape[axis] > 0 for axis in axes), "a size is dynamic or zero")
    require(math.prod(shape[axis] for axis in axes) <= INT32.limits[1], "its indices do not fit in int32")
    require(math.prod(pool.kernel) <= _MOST_TAPS, "its window is too large to spell out")
    indices = _offsets_in_windows(pool)
    for axis in axes:  # one vector for each axis, since their sum would be as large as the result
        step = (1, *pool.stride, 1)[axis] * math.prod(shape[axis + 1 :])
        if (count := pool.type.shape[axis]) > 1:
            anchors = np.arange(count, dtype=np.int32) * step
            indices = ops.Add(indices, Const(anchors.reshape(with_dim((1, 1, 1, 1), axis, count))))
    return indices


def _offsets_in_windows(pool: ops.MaxPool2D) -> Value:
    """How far each maximum lies from its window's anchor, the pixel at output position × stride."""
    rows, columns = pool.windows
    _, _, width, channels = pool.x.type.shape
    image = pool.x
    if pool.is_padded:  # with what equals no maximum, not even −∞
        image = ops.PadV2(image, paddings([(0, 0), rows.pads, columns.pads, (0, 0)]), Const(math.nan))
    offsets: Value = Const(0)
    for row, column in reversed([*product(range(rows.kernel), range(columns.kernel))]):  # so the first tap wins
        tap = strided_slice(image, (slice(None), _under_tap(rows, row), _under_tap(columns, column), slice(None)))
        offset = ((row - rows.pads[0]) * width + column - columns.pads[0]) * channels
        offsets = ops.SelectV2(ops.Equal(tap, pool), Const(offset), offsets)
    return offsets


def _under_tap(window: ops.Window, tap: int) -> slice:
    return slice(tap, tap + (window.output_size - 1) * window.stride + 1, window.stride)
