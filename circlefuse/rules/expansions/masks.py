"""Logic and selections, for targets that have few kernels for bool."""

import numpy as np

from circlefuse import ops
from circlefuse.ir import BOOL, DYNAMIC, FLOAT32, INT32, Const, Opaque, Value, constant, integers, require
from circlefuse.ir.types import along
from circlefuse.ops.axes import normalized
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.expansions.operands import as_mask, cast

_LOGIC = {"LOGICAL_AND": ops.Mul, "LOGICAL_OR": ops.Add, "LOGICAL_NOT": ops.Sub}


@rule(exact=True, when=lambda op, _: op.kind in _LOGIC)
def logic_to_arithmetic(op: Opaque, m: Match) -> Value:
    """a ∧ b  ⇒  float(a)·float(b) > 0

    Likewise a + b for ∨, and 1 − a for ¬.
    """
    require(all(x.type.dtype is BOOL for x in op.input_tensors))
    operands = [*[Const(1.0)] * (op.kind == "LOGICAL_NOT"), *(cast(x, FLOAT32) for x in op.input_tensors)]
    require(len(operands) == 2)
    return as_mask(_LOGIC[op.kind](*operands))


@rule(exact=True)
def select_to_select_v2(op: ops.Select, m: Match) -> Value:
    """select(c, a, b)  ⇒  select_v2(c, a, b), with c along the first axis if it is a vector"""
    shape = op.condition.type.shape
    return ops.SelectV2(in_shape(op.condition, shape + (1,) * (op.type.rank - len(shape))), op.a, op.b)


@rule(exact=True)
def one_hot_to_select(op: ops.OneHot, m: Match) -> Value:
    """one_hot(i, n)  ⇒  select(i = [0, 1, …, n − 1], on, off)"""
    (depth,), shape, rank = integers(op.depth), op.indices.type.shape, op.type.rank
    axis = normalized(op.axis, rank)
    positions = Const(along(np.arange(depth, dtype=op.indices.type.dtype.numpy), axis, rank))
    is_hot = ops.Equal(in_shape(op.indices, (*shape[:axis], 1, *shape[axis:])), positions)
    return ops.SelectV2(is_hot, constant(op.on), constant(op.off))


@rule(exact=True)
def expand_arg_extreme(op: ops.ArgExtreme, m: Match) -> Value:
    """arg_max(x), of integers or a mask  ⇒  min(n·[x < max x] + [0, 1, …, n − 1])

    Of equal elements the first wins, as on the CPU. Likewise for ARG_MIN.
    """
    require(op.x.type.dtype in (BOOL, INT32))
    x, rank = cast(op.x, INT32), op.x.type.rank
    axis = normalized(integers(op.axis)[0], rank)
    size, axes = x.type.shape[axis], ops.vector((axis,))
    require(size != DYNAMIC)
    extreme, falls_short = (ops.ReduceMax, ops.Less) if isinstance(op, ops.ArgMax) else (ops.ReduceMin, ops.Greater)
    is_beaten = falls_short(x, extreme(x, axes, keep_dims=True))
    positions = Const(along(np.arange(size, dtype=np.int32), axis, rank))
    first = ops.ReduceMin(ops.Add(ops.Mul(cast(is_beaten, INT32), Const(size)), positions), axes)
    return cast(first, op.type.dtype)
