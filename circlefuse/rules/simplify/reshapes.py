"""Reshapes, and ops that are one."""

from dataclasses import replace

from circlefuse import ops
from circlefuse.ir import DYNAMIC, Const, Decline, Op, Shape, Value, integers, require
from circlefuse.ops.axes import at_rank
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rules.common.readers import bypassing, substituted
from circlefuse.rules.common.reshaping import DENSE_RANKS, PORTABLE_RANK, has_known_shape, in_shape
from circlefuse.rules.common.selections import selection

_Stretching = ops.Tile | ops.BroadcastTo | ops.Reduction


@rule(exact=True)
def simplify_reshape(op: ops.Reshaping | _Stretching, m: Match) -> Value:
    """squeeze(x)  ⇒  reshape(x), or x

    Also EXPAND_DIMS, a TILE or BROADCAST_TO that repeats nothing, and a reduction over axes of size 1.
    """
    if isinstance(op, ops.Reduction):
        require(all(op.x.type.shape[axis] == 1 for axis in op.axes) and op.x.type.quant == op.type.quant)
    elif isinstance(op, ops.Tile):
        require(set(integers(op.multiples)) <= {1})
    elif isinstance(op, ops.BroadcastTo):
        require(op.x.type.is_static and op.type.is_static and op.x.type.size == op.type.size)
    elif isinstance(op, ops.Reshape):
        require(op.x.type.shape == op.type.shape and has_known_shape(op))
        require(not m.graph.exposed.issuperset((op.input_tensors[0], *op.outputs)))  # it keeps two outputs apart
    else:
        require(op.type.shape.count(DYNAMIC) <= 1)
    return in_shape(op.x, op.type.shape)


@rule(exact=True)
def merge_reshapes(op: ops.Reshaping, m: Match) -> Replacement:
    """reshape(reshape(x))  ⇒  reshape(x), or x"""
    inner = m.peek(op.x, ops.Reshaping)
    if inner is not None and inner.x.type.shape == op.type.shape and has_known_shape(op) and has_known_shape(inner):
        return m.through(op.x, ops.Reshaping).x
    return bypassing(op, m, lambda reader: _reshaped_directly(reader, op))


@rule(exact=True)
def skip_reshape(op: ops.Reshaping, m: Match) -> Replacement:
    """f(reshape(x))  ⇒  f(x)

    Where f reshapes anyway: a dense layer reads any shape as rows, and broadcasting adds leading axes.
    """

    def without(reader: Op) -> Value:
        if isinstance(reader, ops.FullyConnected):
            return _dense_on_rows(reader, op)
        if isinstance(reader, ops.Binary) and not isinstance(reader, ops.Prelu):
            return _broadcasting(reader, op)
        return _reshaped_directly(reader, op)

    return bypassing(op, m, without)


@rule
def absorb_reshape(op: ops.Reshaping, m: Match) -> Value:
    """reshape(f(x))  ⇒  f(x), keeping or dropping its axes

    For reductions, dense layers and slices.
    """
    f = m.peek(op.x, Op)
    if f is None or (direct := with_result_shape(f, op.type.shape)) is None:
        raise Decline
    m.take(f)
    m.exact = not rounds_by_shape(direct)
    return direct


def with_result_shape(op: Op, shape: Shape) -> Op | None:
    """The same op with other options, if those can give its result this shape."""
    if shape.count(DYNAMIC) > 1:
        return None
    other: Value
    try:
        if isinstance(op, ops.Reduction):
            other = replace(op, keep_dims=not op.keep_dims)
        elif isinstance(op, ops.FullyConnected) and _reads_last_axis(op, op.x):
            other = replace(op, keep_num_dims=not op.keep_num_dims)
        elif isinstance(op, ops.StridedSlice) and (picked := selection(op)).lengths == shape and picked.cut_axes:
            other = picked._replace(shape=shape).built()
        else:
            return None
        assert isinstance(other, Op)
        return other.typed(op.type.with_shape(shape)) if other.type.shape == shape else None
    except Decline:
        return None


def rounds_by_shape(op: Op) -> bool:
    """Kernels pick another loop for other shapes, which adds up in another order or rescales otherwise."""
    return isinstance(op, ops.Mean | ops.Sum | ops.ReduceProd) and op.type.is_real


def _reshaped_directly(reader: Op, op: ops.Reshaping) -> Value:
    if not isinstance(reader, ops.Reshaping) or reader.x is not op.outputs[0]:
        raise Decline
    if isinstance(reader, ops.Reshape) and not isinstance(reader.shape, Const | None):
        require(reader.shape is not op.outputs[0])
        return substituted(reader, {reader.x: op.x})
    require(reader.type.shape.count(DYNAMIC) <= 1 or (has_known_shape(reader) and has_known_shape(op)))
    return in_shape(op.x, reader.type.shape)


def _reads_last_axis(dense: ops.FullyConnected, x: Value) -> bool:
    return x.type.rank > 1 and x.type.shape[-1] == dense.weights.type.shape[-1] != DYNAMIC


def _dense_on_rows(dense: ops.FullyConnected, op: ops.Reshaping) -> Value:
    require(dense.x is op.outputs[0] and dense.input_tensors.count(op.outputs[0]) == 1)
    # Delegates take no other ranks, and quantize a hybrid layer's input along its last axis.
    require(op.x.type.rank in DENSE_RANKS and (not dense.is_hybrid or _reads_last_axis(dense, op.x)))
    direct = replace(dense, x=op.x, keep_num_dims=dense.type.rank != 2)
    require(dense.type.rank == 2 or (_reads_last_axis(dense, op.x) and dense.type.is_static))
    require(direct.type.shape == dense.type.shape)
    return direct.typed(dense.type)


def _broadcasting(reader: ops.Binary, op: ops.Reshaping) -> Value:
    rank = reader.type.rank
    require(rank <= PORTABLE_RANK and has_known_shape(op))
    require(at_rank(op.x.type.shape, rank) == at_rank(op.type.shape, rank))
    direct = substituted(reader, {op.outputs[0]: op.x})
    require(direct.infer().shape == reader.type.shape)
    return direct
