"""Running sums and the k greatest, which GPUs have in few forms."""

import math

import numpy as np

from circlefuse import ops
from circlefuse.ir import FLOAT32, INT32, Const, Opaque, Value, integers, require
from circlefuse.ops.axes import normalized, with_dim
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rules.common.padding import padded
from circlefuse.rules.common.reshaping import in_shape

_LANES = 4


@rule(exact=True)
def cumsum_along_width(op: ops.Cumsum, m: Match) -> Value:
    """cumsum(x), along any axis  ⇒  reshape(cumsum(x as [1, rows, n, channels]))"""
    x = _along_width(op)
    require(x is not op.x or integers(op.axis) != (2,))
    return in_shape(ops.Cumsum(x, Const(2), op.exclusive, op.reverse), op.type.shape)


@rule
def expand_cumsum(op: ops.Cumsum, m: Match) -> Value:
    """cumsum(x)  ⇒  x += x shifted by 1, by 2, by 4, …

    Exact for integers.
    """
    require(op.type.dtype in (FLOAT32, INT32))
    m.exact = op.type.dtype is INT32
    x = _along_width(op)
    type, size = x.type, x.type.shape[2]

    def shifted(x: Value, distance: int) -> Value:
        start, amounts = (distance, (0, distance)) if op.reverse else (0, (distance, 0))
        kept = ops.Slice(x, ops.vector((0, 0, start, 0)), ops.vector(with_dim(type.shape, 2, size - distance)))
        return padded(kept, [(0, 0), (0, 0), amounts, (0, 0)])

    if op.exclusive:
        require(size > 1)
        x = shifted(x, 1)
    for step in range((size - 1).bit_length()):
        x = ops.Add(x, shifted(x, 1 << step))
    return in_shape(x, op.type.shape)


@rule(exact=True, when=lambda op, _: op.kind == "TOPK_V2")
def fill_top_k_rows(op: Opaque, m: Match) -> Replacement:
    """top_k(x)  ⇒  top_k(concat(x, −∞)), with rows that are a multiple of four long"""
    require(len(op.input_tensors) == 2)
    x, k = op.input_tensors
    require(x.type.dtype is FLOAT32 and x.type.is_static and x.type.rank)
    *rows, width = x.type.shape
    require(width % _LANES and max(integers(k)) <= width)
    filling = Const.from_raw(np.full((*rows, -width % _LANES), -np.inf, np.float32))
    filled = op.with_inputs([ops.Concatenation((x, filling), len(rows)), k]).typed(*op.types)
    return {output: filled.result(index) for index, output in enumerate(op.outputs)}


def _along_width(op: ops.Cumsum) -> Value:
    shape = op.x.type.shape
    require(op.x.type.is_static and op.x.type.size)
    axis = normalized(integers(op.axis)[0], len(shape))
    return in_shape(op.x, (1, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
