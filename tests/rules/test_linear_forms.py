from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circlefuse import ops, optimize
from circlefuse.ir import INT8, INT16, INT32, Const, Quantization, TensorType
from circlefuse.ops import (
    Activation,
    Add,
    BatchMatMul,
    Conv2D,
    DepthwiseConv2D,
    FullyConnected,
    Mul,
    Padding,
    Reshape,
    Slice,
    Sub,
    Transpose,
    TransposeConv,
    reshape,
    vector,
)
from circlefuse.rules.layout import convolutions
from circlefuse.rules.layout.chains import merge_linear_chain
from circlefuse.rules.layout.convolutions import crop_transposed_conv, drop_unused_outputs, grouped_conv_to_depthwise
from circlefuse.rules.layout.dense import (
    absorb_transpose_after_dense,
    absorb_transpose_before_dense,
    conv_to_dense,
    fuse_parallel_dense,
)
from circlefuse.rules.layout.matmul import (
    absorb_transpose_after_matmul,
    absorb_transpose_before_matmul,
    drop_reshapes_around_matmul,
    fold_scale_through_matmul,
    matmul_to_dense,
)
from circlefuse.rules.layout.space_to_depth import fuse_space_to_depth
from circlefuse.testing import ENCODINGS, applies, catches, declines, model_of, randn, reseed, tensor

RELU, VALID, SAME = Activation.RELU, Padding.VALID, Padding.SAME


def transpose(x, *permutation):
    return Transpose(x, vector(permutation))


def dense(x, units=8, depth=None, **options):
    return FullyConnected(x, randn(units, depth or x.type.shape[-1]), randn(units), **options)


def conv(x, outputs=8, kernel=1, **options):
    return Conv2D(x, randn(outputs, kernel, kernel, x.type.shape[3]), randn(outputs), **options)


def upsampling(size=10, kernel=4, padding=VALID):
    return TransposeConv(
        vector((1, size, size, 4)), randn(4, kernel, kernel, 3), tensor(1, 4, 4, 3), randn(4), (2, 2), padding
    )


def window(x, begin, size):
    return Slice(x, vector((0, begin, begin, 0)), vector((-1, size, size, -1)))


def channels(x, first, count):
    rank = x.type.rank - 1
    return Slice(x, vector((*[0] * rank, first)), vector((*[-1] * rank, count)))


def grouped(multiplier=2, per_group=1):
    weights = randn(4 * multiplier, 3, 2, per_group)
    return Conv2D(tensor(1, 7, 6, 4 * per_group), weights, randn(4 * multiplier), (2, 2), activation=RELU)


def summed(combine=Add, **options):
    x = tensor(6, 16)
    return combine(dense(x, **options), dense(x))


def attention(scale):
    query = transpose(reshape(dense(tensor(1, 4, 8), keep_num_dims=True), (1, 4, 2, 4)), 0, 2, 1, 3)
    return Mul(BatchMatMul(tensor(1, 2, 4, 4), query), scale)


def focus(phases=((0, 0), (1, 0), (0, 1), (1, 1)), block=(2, 2), quant=None, kernel=3, **options):
    x = tensor(1, 12, 12, 2, dtype=INT8, quant=quant) if quant else tensor(1, 12, 12, 2)

    def every(x, axis, first):
        begin, step = ([0] * 4, [1] * 4)
        begin[axis], step[axis] = first, block[axis - 1]
        return ops.StridedSlice(x, vector(begin), vector((0,) * 4), vector(step), end_mask=15)

    return conv(ops.Concatenation(tuple(every(every(x, 1, i), 2, j) for i, j in phases), 3), 8, kernel, **options)


def batched(x):
    return reshape(x, (6, 4, 4))


# For each rule: where it applies, what it leaves, and whether quantized values stay as they are.
CASES = {
    grouped_conv_to_depthwise: (grouped, [DepthwiseConv2D], False),
    drop_unused_outputs: (lambda: channels(conv(tensor(1, 4, 4, 3), 8, 3, activation=RELU), 2, 5), [Conv2D], True),
    crop_transposed_conv: (lambda: window(upsampling(), 1, 8), [TransposeConv], True),
    fuse_space_to_depth: (focus, [Conv2D], True),
    conv_to_dense: (lambda: reshape(conv(tensor(4, 3, 3, 3), 8, 3, padding=VALID), (4, 8)), [FullyConnected], False),
    absorb_transpose_before_dense: (
        lambda: dense(reshape(transpose(tensor(2, 3, 3, 3), 0, 3, 1, 2), (2, 27))),
        [FullyConnected],
        True,
    ),
    absorb_transpose_after_dense: (
        lambda: transpose(reshape(dense(tensor(2, 8), 27, activation=RELU), (2, 3, 3, 3)), 0, 2, 3, 1),
        [FullyConnected, Reshape],
        True,
    ),
    fuse_parallel_dense: (lambda: summed(Sub), [FullyConnected], False),
    merge_linear_chain: (lambda: dense(dense(tensor(6, 8), 16), 4, activation=RELU), [FullyConnected], False),
    absorb_transpose_before_matmul: (
        lambda: BatchMatMul(transpose(tensor(2, 4, 4), 0, 2, 1), tensor(2, 4, 4), adj_y=True),
        [BatchMatMul],
        True,
    ),
    absorb_transpose_after_matmul: (
        lambda: transpose(BatchMatMul(tensor(2, 4, 4), tensor(4, 4), adj_y=True), 0, 2, 1),
        [BatchMatMul],
        True,
    ),
    drop_reshapes_around_matmul: (
        lambda: reshape(BatchMatMul(batched(tensor(2, 3, 4, 4)), batched(tensor(2, 3, 4, 4))), (2, 3, 4, 4)),
        [BatchMatMul],
        True,
    ),
    matmul_to_dense: (lambda: Add(BatchMatMul(tensor(2, 3, 8), randn(1, 8, 8)), randn(8)), [FullyConnected], False),
    fold_scale_through_matmul: (
        lambda: attention(Const(-0.35)),
        [FullyConnected, Reshape, Transpose, BatchMatMul],
        False,
    ),
}
ON_PRODUCTS = (absorb_transpose_before_matmul, absorb_transpose_after_matmul, drop_reshapes_around_matmul)
NOT_FOR = {
    grouped_conv_to_depthwise: {"dynamic"},
    conv_to_dense: {"dynamic", "int8", "int16"},  # per-channel weights
    fuse_space_to_depth: {"int8", "uint8", "int16"},  # the parts are requantized before they are joined
    merge_linear_chain: {"dynamic"},
    matmul_to_dense: {"int8", "int16"},  # the matrix is quantized as an activation is
    fold_scale_through_matmul: {"int8", "int16"},
}


def each_rule_in_each_encoding():
    for rule in CASES:
        for encoding in ENCODINGS:
            has_no_kernel = encoding == "uint8" and "matmul" in rule.name
            has_no_weights = rule in ON_PRODUCTS and encoding in ("float16", "dynamic", "weight-only")
            if not has_no_kernel and not has_no_weights:
                yield pytest.param(rule, encoding, id=f"{rule.name}-{encoding}")


@pytest.mark.parametrize(("rule", "encoding"), list(each_rule_in_each_encoding()))
def test_each_rule_in_each_encoding(rule, encoding):
    build, leaving, is_exact = CASES[rule]
    if encoding in NOT_FOR.get(rule, ()):
        declines(rule, build(), encoding=encoding, requantize=True)
        return
    if (rule, encoding) == (absorb_transpose_before_dense, "dynamic"):
        leaving = [Reshape, *leaving]
    applies(rule, build(), leaving=leaving, encoding=encoding, requantize=not is_exact)
    if encoding in ("int8", "uint8") and not is_exact:
        declines(rule, build(), encoding=encoding, because="quantized values would change")


def mistaken(op):
    """The same expression, with the first product's flag or the first weights' last axis the wrong way."""
    if isinstance(op, ops.Linear):
        return replace(op, weights=op.weights.rearranged(lambda weights: weights[..., ::-1])).typed(op.type)
    if isinstance(op, BatchMatMul):
        return replace(op, adj_y=not op.adj_y)
    return op.with_inputs([mistaken(op.x), *op.inputs[1:]])


@pytest.mark.parametrize("right", CASES, ids=lambda rule: rule.name)
def test_verification_catches_an_axis_the_wrong_way(right):
    catches(replace(right, function=lambda op, m: mistaken(right.function(op, m))), CASES[right][0]())


def test_a_conv_is_depthwise_only_with_one_channel_per_group():
    applies(grouped_conv_to_depthwise, grouped(multiplier=1), leaving=[DepthwiseConv2D])
    declines(grouped_conv_to_depthwise, grouped(per_group=2))
    declines(grouped_conv_to_depthwise, conv(tensor(1, 4, 4, 1)))


def test_a_depthwise_int16_conv_gets_an_int64_bias():
    x = tensor(1, 6, 6, 4, dtype=INT16, quant=Quantization.of(1e-4))
    y = Conv2D(x, randn(4, 3, 3, 1), randn(4), quantized_bias_type=INT32)
    y = y.typed(TensorType(y.type.shape, INT16, Quantization.of(1e-3)))
    applies(grouped_conv_to_depthwise, y, leaving=[DepthwiseConv2D], requantize=True)


@given(st.permutations([(i, j) for i in range(2) for j in range(3)]), st.integers(1, 3), st.integers(1, 2))
@settings(derandomize=True, deadline=None, max_examples=8)
def test_a_space_to_depth_in_any_order(phases, kernel, stride):
    reseed()
    y = focus(phases, (2, 3), kernel=kernel, stride=(stride, stride), padding=VALID)
    applies(fuse_space_to_depth, y, leaving=[Conv2D])


def test_a_space_to_depth_on_one_grid_is_exact():
    y = focus(quant=Quantization.of(0.02, 3))
    applies(fuse_space_to_depth, y.typed(TensorType(y.type.shape, INT8, Quantization.of(0.3))), leaving=[Conv2D])


def test_slices_that_a_conv_cannot_take():
    declines(fuse_space_to_depth, focus(phases=((0, 0), (1, 0), (0, 1), (0, 1))))
    declines(fuse_space_to_depth, focus(phases=((0, 0), (1, 1))))
    declines(fuse_space_to_depth, focus(phases=((11, 11), (11, 10), (10, 11), (10, 10)), block=(-2, -2)))
    declines(fuse_space_to_depth, focus(dilation=(2, 2)))
    declines(fuse_space_to_depth, focus(kernel=2), because="other windows")


def test_unused_outputs():
    applies(drop_unused_outputs, channels(dense(tensor(-1, 8)), 3, 2), leaving=[FullyConnected])
    applies(drop_unused_outputs, channels(upsampling(), 1, 2), leaving=[TransposeConv])
    every_other = ops.StridedSlice(dense(tensor(3, 8)), vector((0, 0)), vector((0, 0)), vector((1, -2)), 3, 3)
    applies(drop_unused_outputs, every_other, leaving=[FullyConnected])
    declines(drop_unused_outputs, channels(grouped(), 0, 4))
    declines(drop_unused_outputs, Slice(dense(tensor(3, 8)), vector((1, 0)), vector((2, 4))))
    y = dense(tensor(3, 8))
    declines(drop_unused_outputs, [channels(y, 0, 4), channels(y, 4, 4)], because="has another reader")


def test_a_hybrid_conv_is_not_cut_to_one_scale():
    declines(drop_unused_outputs, channels(conv(tensor(1, 4, 4, 3)), 2, 1), encoding="dynamic", because="another way")
    applies(drop_unused_outputs, channels(conv(tensor(1, 4, 4, 3)), 2, 1), encoding="int8")


def test_a_stride_longer_than_the_kernel_keeps_the_padding_that_xnnpack_takes():
    (cropped,) = applies(crop_transposed_conv, window(upsampling(8, kernel=1), 0, 7)).compute_ops()
    assert cropped.padding is VALID


@given(st.integers(2, 5), st.sampled_from(Padding), st.integers(0, 2), st.integers(0, 2))
@settings(derandomize=True, deadline=None, max_examples=40)
def test_a_transposed_conv_is_cropped_only_as_same_padding_would(kernel, padding, before, after):
    reseed()
    full = 6 + kernel
    size, cut = (full, 0) if padding is VALID else (8, (full - 8) // 2)
    kept = size - before - after
    y = window(upsampling(size, kernel, padding), before, kept)
    if (kept in (7, 8) and cut + before == max(full - kept, 0) // 2) or kept == full:
        applies(crop_transposed_conv, y, leaving=[TransposeConv])
    else:
        declines(crop_transposed_conv, y, because="no padding")


def test_verification_catches_a_crop_at_the_wrong_place(monkeypatch):
    monkeypatch.setattr(convolutions, "_crops", lambda *_: True)
    catches(crop_transposed_conv, window(upsampling(), 2, 8))


def test_a_flatten_by_a_computed_shape_goes_with_its_arithmetic():
    x = tensor(-1, 3, 4)
    shape = ops.Concatenation((Slice(ops.ShapeOf(x), vector((0,)), vector((1,))), vector((12,))))
    flat = Reshape(transpose(x, 0, 2, 1), shape).typed(TensorType((-1, 12)))
    applies(absorb_transpose_before_dense, dense(flat), leaving=[FullyConnected])


def test_a_dense_layer_that_takes_a_transpose_keeps_its_activation():
    rows = reshape(transpose(tensor(2, 4, 3, 5), 0, 1, 3, 2), (2, 4, 15))
    y = dense(rows, activation=RELU, keep_num_dims=True)
    applies(absorb_transpose_before_dense, y, leaving=[FullyConnected, Reshape])


def test_a_product_is_not_given_batch_axes_that_are_computed():
    product = BatchMatMul(randn(6, 4, 4), batched(tensor(2, 3, 4, 4)))
    shape = ops.Concatenation((ops.ShapeOf(tensor(-1, -1)), vector((4, 4))))
    declines(drop_reshapes_around_matmul, Reshape(product, shape).typed(TensorType((-1, -1, 4, 4))))


def test_convs_as_dense_layers():
    line = reshape(conv(reshape(tensor(2, 5, 3), (2, 5, 1, 3))), (2, 5, 8))
    applies(conv_to_dense, line, leaving=[FullyConnected])
    declines(conv_to_dense, reshape(conv(tensor(1, 4, 4, 3)), (16, 8)))
    declines(conv_to_dense, reshape(conv(tensor(2, 3, 3, 3), 8, 3, stride=(3, 3), dilation=(2, 2)), (2, 8)))
    declines(conv_to_dense, reshape(Conv2D(tensor(2, 1, 1, 4), randn(8, 1, 1, 2), randn(8)), (2, 8)))


@given(st.permutations(range(1, 4)), st.lists(st.integers(2, 3), min_size=3, max_size=3), st.sampled_from([1, 2, -1]))
@settings(derandomize=True, deadline=None, max_examples=10)
def test_dense_weights_take_any_transpose_within_a_row(permutation, shape, batch):
    reseed()
    size = int(np.prod(shape))
    before = dense(reshape(transpose(tensor(batch, *shape), 0, *permutation), (batch, size)))
    applies(absorb_transpose_before_dense, before, leaving=[FullyConnected])
    after = transpose(reshape(dense(tensor(batch, 4), size), (batch, *shape)), 0, *permutation)
    applies(absorb_transpose_after_dense, after, leaving=[FullyConnected, Reshape])


def test_a_transpose_across_rows_stays():
    declines(absorb_transpose_before_dense, dense(transpose(tensor(4, 4), 1, 0)))
    declines(absorb_transpose_before_dense, dense(reshape(transpose(tensor(2, 2, 4), 1, 0, 2), (2, 8))))
    declines(absorb_transpose_after_dense, transpose(reshape(dense(tensor(2, 4)), (2, 2, 4)), 1, 0, 2))


def test_dense_layers_that_cannot_be_added():
    declines(fuse_parallel_dense, summed(activation=RELU), because="has a fused RELU")
    declines(fuse_parallel_dense, summed(units=1), because="broadcasts")
    declines(fuse_parallel_dense, Add(dense(tensor(6, 16)), dense(tensor(6, 16))))


def test_linear_chains():
    x = tensor(1, 5, 5, 3)
    applies(merge_linear_chain, conv(conv(x, 8, 3, stride=(2, 2)), 4), leaving=[Conv2D])
    applies(merge_linear_chain, dense(dense(x, keep_num_dims=True), 4), leaving=[FullyConnected])
    declines(merge_linear_chain, conv(conv(x, 2), 16))
    declines(merge_linear_chain, conv(conv(x, 8), 4, 3))
    declines(merge_linear_chain, conv(conv(x, 8, activation=RELU), 4))
    declines(merge_linear_chain, dense(dense(tensor(6, 8), 4), 2, depth=8))


def layered(x, layer, count):
    for _ in range(count):
        x = layer(x)
    return x


def layers_per_merge(y, encoding):
    result = optimize(model_of(y, encoding), only="merge_linear_chain", requantize=True, verify=False)
    return [len(patch.matched) for patch in result.journal.patches]


@pytest.mark.parametrize("layer", [conv, dense, partial(dense, keep_num_dims=True)])
def test_a_chain_of_float32_layers_merges_in_one_rewrite(layer):
    y = layered(layer(tensor(1, 5, 5, 8), activation=RELU), layer, 5)
    applies(merge_linear_chain, y, leaving=[type(y), type(y)])
    assert layers_per_merge(y, "float32") == [5]


@pytest.mark.parametrize("encoding", ["float16", "int8"])
def test_a_chain_of_narrower_layers_merges_in_pairs(encoding):
    y = layered(tensor(1, 5, 5, 8), conv, 3)
    applies(merge_linear_chain, y, leaving=[Conv2D], encoding=encoding, requantize=True)
    assert layers_per_merge(y, encoding) == [2, 2]


def test_a_chain_ends_before_a_layer_that_cannot_join_it():
    x = tensor(6, 8)
    tapped = dense(dense(x))
    applies(merge_linear_chain, [tapped, layered(tapped, dense, 3)], leaving=[FullyConnected] * 2)
    image = conv(tensor(1, 9, 9, 8), 8, 3)
    applies(merge_linear_chain, layered(conv(image, 8, 3, stride=(2, 2)), conv, 2), leaving=[Conv2D] * 2)
    applies(merge_linear_chain, layered(dense(x, 2), dense, 3), leaving=[FullyConnected] * 2)
    computed = FullyConnected(x, tensor(8, 8), randn(8))
    applies(merge_linear_chain, layered(computed, dense, 3), leaving=[FullyConnected] * 2)


def test_large_shared_weights_do_not_keep_the_layers_after_them_apart():
    tied = randn(64, 512)
    towers = [FullyConnected(tensor(2, 512), tied) for _ in range(2)]
    applies(merge_linear_chain, [dense(dense(towers[0], 64), 64), towers[1]], leaving=[FullyConnected] * 3)


def test_a_chain_ends_before_its_product_overflows():
    def steep(x):
        return FullyConnected(x, Const(1e12 * np.eye(8)), randn(8))

    assert layers_per_merge(layered(tensor(6, 8), steep, 4), "float32") == [3]


def test_transposes_and_matmul_flags():
    keys = reshape(transpose(tensor(2, 3, 5, 4), 0, 1, 3, 2), (6, 4, 5))
    applies(absorb_transpose_before_matmul, BatchMatMul(tensor(6, 4, 4), keys), leaving=[Reshape, BatchMatMul])
    declines(absorb_transpose_before_matmul, BatchMatMul(tensor(4, 4, 4), transpose(tensor(4, 4, 4), 1, 2, 0)))
    mixed = reshape(transpose(tensor(2, 8), 1, 0), (4, 4))
    declines(absorb_transpose_before_matmul, BatchMatMul(tensor(4, 4), mixed))
    declines(absorb_transpose_after_matmul, transpose(BatchMatMul(tensor(4, 4, 4), tensor(4, 4, 4)), 1, 0, 2))


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_reshapes_around_attention_scores(encoding):
    scores = ops.Softmax(BatchMatMul(batched(tensor(2, 3, 4, 4)), batched(tensor(2, 3, 4, 4))))
    y = reshape(scores, (2, 3, 4, 4))
    applies(drop_reshapes_around_matmul, y, leaving=[BatchMatMul, ops.Softmax], encoding=encoding)


def test_reshapes_of_a_broadcast_product_stay():
    product = BatchMatMul(batched(tensor(2, 3, 4, 4)), reshape(tensor(16), (1, 4, 4)))
    declines(drop_reshapes_around_matmul, reshape(product, (2, 3, 4, 4)))


def test_products_as_dense_layers():
    x = tensor(3, 8)
    applies(matmul_to_dense, ops.Relu(BatchMatMul(x, randn(8, 8), adj_y=True)), leaving=[FullyConnected])
    matrix = Const.quantized(randn(8, 8).values, Quantization.of(0.03), INT8)
    applies(matmul_to_dense, Add(BatchMatMul(x, matrix), randn(8)), leaving=[FullyConnected])
    declines(matmul_to_dense, Add(BatchMatMul(tensor(2, 3, 8), randn(2, 8, 8)), randn(8)))
    declines(matmul_to_dense, Add(BatchMatMul(x, randn(1, 8, 8)), randn(8)))
    declines(matmul_to_dense, Add(BatchMatMul(tensor(8, 8), randn(8, 8), adj_x=True), randn(8)))


def test_a_scale_that_cannot_pass_a_product():
    declines(fold_scale_through_matmul, attention(randn(4)))
    y = dense(tensor(8, 8))
    declines(fold_scale_through_matmul, Mul(BatchMatMul(y, y), Const(0.5)))
    declines(fold_scale_through_matmul, Mul(BatchMatMul(replace(y, activation=RELU), tensor(8, 8)), Const(-0.5)))
