"""Convolutions, dense layers and matrix products in their plainest forms."""

from dataclasses import replace

import numpy as np

from circlefuse import ops
from circlefuse.ir import DYNAMIC, FLOAT32, Const, Decline, Quantization, Value, constant, require
from circlefuse.ops.axes import product, with_dim
from circlefuse.ops.linear import product_scales
from circlefuse.ops.transposed import as_convolution
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.permutations import matrix_transpose, transposed
from circlefuse.rules.common.reshaping import in_shape, tiled
from circlefuse.rules.common.weights import sums_exactly
from circlefuse.rules.layout.matmul import as_dense
from circlefuse.rules.lowering.subsampling import subsampled
from circlefuse.rules.rank.merging import with_batch_as_rows

_MOST_GROUPS = 64


@rule(exact=True)
def add_bias(conv: ops.Convolution, m: Match) -> Value:
    """W∗x  ⇒  W∗x + 0

    LiteRT does not load a convolution without a bias.
    """
    require(conv.bias is None)
    return replace(conv, bias=Const(np.zeros(conv.out_channels)))


@rule(exact=True)
def flatten_bias(op: ops.Linear, m: Match) -> Value:
    """W∗x + b, with b of shape [1, n]  ⇒  W∗x + b as a vector

    Old converters also give a bias the quantized axis of its filter, and LiteRT no longer loads that.
    """
    require(op.bias and (op.bias.type.rank != 1 or (op.bias.type.quant and op.bias.type.quant.axis)))
    return op.with_parameters(op.weights, constant(op.bias).rearranged(np.ravel))


@rule(exact=True)
def correct_bias_scale(op: ops.Linear, m: Match) -> Value:
    """W∗x + b, in integers  ⇒  the same, with b's scale that of W times that of x

    No integer changes. Older converters left a stale scale, which only a GPU reads.
    """
    if (scales := product_scales(op.x, op.weights)) is None or not op.has_stale_bias_scale:
        raise Decline
    return op.with_parameters(op.weights, Const.from_raw(constant(op.bias).raw, Quantization.of(scales)))


@rule
def detach_bias(op: ops.Linear, m: Match) -> Value:
    """W∗x + b, with W or b computed  ⇒  add(W∗x, b)"""
    if op.bias is None or op.type.dtype is not FLOAT32:
        raise Decline
    is_dense = isinstance(op, ops.FullyConnected)  # a convolution would get a constant bias again
    require(not isinstance(op.bias, Const) or (is_dense and not isinstance(op.weights, Const)))
    return ops.Add(op.with_parameters(op.weights, None), op.bias)


@rule
def subsample_before_conv(conv: ops.Conv2D, m: Match) -> Value:
    """W∗x, 1×1 with a stride  ⇒  W∗x[::s, ::s]"""
    require(conv.kernel == (1, 1) != conv.stride)
    m.exact = sums_exactly(conv)
    return replace(conv, x=subsampled(conv.x, conv.stride), stride=(1, 1))


@rule(exact=True)
def crop_after_transpose_conv(op: ops.TransposeConv, m: Match) -> Value:
    """transpose_conv_same(x)  ⇒  slice(transpose_conv_valid(x))"""
    require(op.padding is ops.Padding.SAME and op.x.type.is_static and op.type.is_static)
    begin, shape = [0, 0, 0, 0], list(op.type.shape)
    for axis, window in enumerate(op.windows, 1):
        begin[axis] = window.pads[0]
        shape[axis] = max(window.size, (op.x.type.shape[axis] - 1) * window.stride + window.kernel)
    whole = replace(op, output_shape=ops.vector(tuple(shape)), padding=ops.Padding.VALID)
    whole = whole.typed(op.type.with_shape(tuple(shape)))
    return whole if whole.type == op.type else ops.Slice(whole, ops.vector(tuple(begin)), ops.vector(op.type.shape))


@rule(exact=True)
def unfuse_activation(op: ops.Fusable, m: Match) -> Value:
    """f(x) with a fused activation  ⇒  activation(f(x))"""
    require(op is not m.root)  # the engine has taken it off, and fuses it again only where the target allows
    return op


@rule
def replace_mediapipe_conv(op: ops.TransposeConvBias, m: Match) -> Value:
    """Convolution2DTransposeBias(x, W, b)  ⇒  transpose_conv(x, W) + b

    Only MediaPipe and some delegates have a kernel for that custom op.
    """
    return op.as_builtin()


@rule
def transpose_conv_to_conv(op: ops.TransposeConv, m: Match) -> Value:
    """transpose_conv(x, W)  ⇒  flip(W)∗(x with zeros between its pixels)"""
    return as_convolution(op)


@rule
def groups_to_depthwise(conv: ops.Conv2D, m: Match) -> Value:
    """W∗x, with one input channel in each group  ⇒  a depthwise convolution"""
    require(conv.groups == conv.x.type.shape[3] > 1)
    weights = constant(conv.weights).transposed((3, 1, 2, 0))
    return ops.DepthwiseConv2D(conv.x, weights, conv.bias, conv.stride, conv.padding, conv.dilation)


@rule
def split_groups(conv: ops.Conv2D, m: Match) -> Value:
    """W∗x in groups  ⇒  concat(Wᵢ∗split(x)ᵢ)"""
    groups = conv.groups
    require(groups > 1)
    require(groups <= _MOST_GROUPS, f"it has more than {_MOST_GROUPS} groups")
    m.exact = sums_exactly(conv)
    split, part = ops.Split(Const(3), conv.x, groups), with_dim(conv.type.shape, 3, conv.out_channels // groups)

    def convolved(index: int) -> Value:
        weights, bias = (
            value and constant(value).rearranged(lambda array: np.split(array, groups)[index])
            for value in (conv.weights, conv.bias)
        )
        return conv.with_inputs([split.result(index), weights, bias]).typed(conv.type.with_shape(part))

    return ops.Concatenation(tuple(map(convolved, range(groups))), 3)


@rule
def repeat_depthwise_channels(conv: ops.DepthwiseConv2D, m: Match) -> Value:
    """depthwise(x) with a multiplier  ⇒  depthwise(x with each channel repeated)"""
    require(conv.depth_multiplier > 1 and conv.x.type.shape[3] != DYNAMIC)
    m.exact = sums_exactly(conv)
    channels = np.arange(conv.out_channels, dtype=np.int32) // conv.depth_multiplier
    return replace(conv, x=ops.Gather(conv.x, Const(channels), 3))


@rule(exact=True)
def flatten_before_dense(f: ops.FullyConnected, m: Match) -> Value:
    """dense(x), with x no matrix of its rows  ⇒  dense(reshape(x, [−1, depth]))"""
    rows = (product(f.type.shape[:-1]), f.weights.type.shape[1])
    require(f.x.type.shape != rows)
    dense = replace(f, x=in_shape(f.x, rows), keep_num_dims=False)
    return in_shape(dense.typed(f.type.with_shape((rows[0], f.out_channels))), f.type.shape)


@rule
def dense_to_conv(f: ops.FullyConnected, m: Match) -> Value:
    """dense(x)  ⇒  a 1×1 convolution of its rows"""
    require(not f.is_hybrid, "a convolution would quantize all its rows with one scale")
    (units, depth), rows = constant(f.weights).type.shape, product(f.type.shape[:-1])
    conv = ops.Conv2D(in_shape(f.x, (1, 1, rows, depth)), in_shape(f.weights, (units, 1, 1, depth)), f.bias)
    return in_shape(conv.typed(f.type.with_shape((1, 1, rows, units))), f.type.shape)


@rule
def computed_dense_to_matmul(f: ops.FullyConnected, m: Match) -> Value:
    """dense(x, W), with W computed  ⇒  x·Wᵀ"""
    require(f.bias is None and f.type.dtype is FLOAT32 and not isinstance(f.weights, Const))
    rows = in_shape(f.x, (product(f.type.shape[:-1]), f.weights.type.shape[1]))
    return in_shape(ops.BatchMatMul(rows, _matrix_transposed(f.weights)), f.type.shape)


@rule
def transpose_matmul_operands(op: ops.BatchMatMul, m: Match) -> Value:
    """matmul(a, b, adj_y)  ⇒  a·transpose(b)

    Likewise for a.
    """
    require(op.adj_x or op.adj_y)
    m.exact = sums_exactly(op)
    return _without_flags(op, op.a, op.adj_x, op.b, op.adj_y)


@rule
def swap_matmul_operands(op: ops.BatchMatMul, m: Match) -> Value:
    """W·x, with W constant  ⇒  (xᵀ·Wᵀ)ᵀ"""
    require(isinstance(op.a, Const) and not isinstance(op.b, Const) and op.a.type.dtype is op.b.type.dtype)
    m.exact = sums_exactly(op)
    *batch, rows, columns = op.type.shape
    swapped = _without_flags(op, op.b, not op.adj_y, op.a, not op.adj_x)
    return _matrix_transposed(swapped.typed(op.type.with_shape((*batch, columns, rows))))


@rule(exact=True)
def fold_batch_into_rows(op: ops.BatchMatMul, m: Match) -> Value:
    """a·b, with b broadcast along its last batch axes  ⇒  reshape(reshape(a)·b)

    Queries that share their keys and values then need no copies of them.
    """
    folded = with_batch_as_rows(op)
    require(folded.type.shape != op.type.shape)
    return in_shape(folded, op.type.shape)


@rule(exact=True)
def tile_matmul_batches(op: ops.BatchMatMul, m: Match) -> Value:
    """a·b, with a batch that is broadcast  ⇒  tile(a)·tile(b)"""
    a, b = (tiled(x, (*op.type.shape[:-2], *x.type.shape[-2:])) for x in (op.a, op.b))
    require(a is not op.a or b is not op.b)
    return replace(op, a=a, b=b)


@rule
def expand_matmul_to_dense(op: ops.BatchMatMul, m: Match) -> Value:
    """x·W, with W a constant matrix  ⇒  dense(x, Wᵀ)"""
    return as_dense(op)


def _without_flags(op: ops.BatchMatMul, a: Value, adj_x: bool, b: Value, adj_y: bool) -> ops.BatchMatMul:
    a, b = _matrix_transposed(a) if adj_x else a, _matrix_transposed(b) if adj_y else b
    return replace(op, a=a, b=b, adj_x=False, adj_y=False)


def _matrix_transposed(x: Value) -> Value:
    return transposed(x, matrix_transpose(x.type.rank))
