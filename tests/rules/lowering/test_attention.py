"""The constant factors of a transformer block, folded away."""

import numpy as np
import pytest

from circlefuse import ops
from circlefuse.ir import BOOL, Const, Opaque, TensorType
from circlefuse.ops import Add, FullyConnected, Mul, Split, Transpose, reshape, vector
from circlefuse.rules.functions.arithmetic import drop_abs_before_square
from circlefuse.rules.fusion.batch_norm import fold_affine_backward
from circlefuse.rules.fusion.forward_folding import fold_affine_forward
from circlefuse.rules.lowering.attention import fold_scale_through_split, guard_after_matmul, narrow_mask
from circlefuse.runtimes.litert import BUILTIN, XNNPACK
from circlefuse.testing import applies, declines, model_of, randn, tensor
from tests.rules.expansions.support import run


def heads(axis=1, batch=1):
    """Queries, keys and values of two heads each, for six tokens."""
    fused = FullyConnected(tensor(batch, 6, 8), randn(24, 8), randn(24), keep_num_dims=True)
    split = Split(Const(axis), Transpose(reshape(fused, (batch, 6, 6, 4)), vector((0, 2, 1, 3))), 3)
    return [split.result(index) for index in range(3)]


@pytest.mark.parametrize("encoding", ["float32", "float16", "dynamic"])
@pytest.mark.parametrize("batch", [1, -1])
def test_the_scales_of_queries_and_keys_go_into_the_fused_layer(encoding, batch):
    q, k, v = heads(batch=batch)
    outputs = [Mul(q, Const(0.5)), ops.Div(Transpose(k, vector((0, 1, 3, 2))), Const(3.0)), v]
    leaving = [FullyConnected, ops.Reshape, Transpose, Split, Transpose]
    applies(fold_scale_through_split, outputs, leaving=leaving, encoding=encoding)


def test_a_scale_stays_if_others_see_its_channels():
    q, k, v = heads(axis=2)
    declines(fold_scale_through_split, [Mul(q, Const(0.5)), k, v], because="does not divide the channels")
    q, k, v = heads()
    declines(fold_scale_through_split, [Mul(q, Const(0.5)), Add(q, k), v], because="another op reads that part")


SQUARE = (1, 1, 8, 8)


def both(a, b):
    return Opaque((a, b), "LOGICAL_AND").typed(TensorType(SQUARE, BOOL))


def masked(repeat, *heads):
    mask = ops.SelectV2(repeat(tensor(1, 1, 1, 8, dtype=BOOL)), Const(0.0), Const(-1e4))
    return [Add(tensor(*shape), mask) for shape in heads]


def for_queries(wanted):
    return lambda flags: both(Const(np.reshape(wanted, (1, 1, 8, 1))), flags)


@pytest.mark.parametrize("repeat", [for_queries([True] * 8), lambda flags: ops.BroadcastTo(flags, vector(SQUARE))])
def test_one_row_of_a_padding_mask_serves_all_queries(repeat):
    result = applies(narrow_mask, masked(repeat, (1, 4, 8, 8), (1, 2, 8, 8)), leaving=[ops.SelectV2, Add, Add])
    assert next(iter(result.ops())).type.shape == (1, 1, 1, 8)


def test_a_mask_stays_if_it_hides_a_query_or_gives_the_shape():
    declines(narrow_mask, masked(for_queries([True] * 7 + [False]), (1, 4, 8, 8)))
    declines(narrow_mask, masked(for_queries([True] * 8), (1, 4, 1, 8)), because="would have a smaller result")


SCORES = (1, 2, 8, 40)


def guarded(p, filler=0.0):
    return ops.SelectV2(ops.NotEqual(p, p), Const([filler]), p)


def context(p, channels=4, **options):
    return ops.BatchMatMul(p, randn(1, 2, 40, channels), **options)


@pytest.mark.parametrize(("target", "batch"), [("portable", 1), ("xnnpack", 1), ("xnnpack", -1)])
def test_a_nan_guard_moves_behind_the_product(target, batch):
    y = context(guarded(ops.Softmax(tensor(batch, 2, 8, 40))))
    leaving = [ops.Softmax, ops.Slice, ops.NotEqual, ops.BatchMatMul, ops.SelectV2]
    applies(guard_after_matmul, y, leaving=leaving, target=target)


@pytest.mark.parametrize("runtime", [BUILTIN, XNNPACK])
def test_the_moved_guard_clears_the_same_rows(runtime):
    source = model_of(context(guarded(ops.Softmax(tensor(*SCORES)))))
    scores = randn(*SCORES).values.astype(np.float32)
    scores[0, 0, 0], scores[0, 0, 1], scores[0, 0, 2, :35] = -np.inf, np.finfo(np.float32).min, -np.inf
    scores[0, 0, 3, 20], scores[0, 0, 4, 39], scores[0, 0, 5] = np.nan, np.inf, np.nan
    before, after = (run(model, scores, runtime) for model in (source, applies(guard_after_matmul, source)))
    assert not before[0, 0, 5].any()
    np.testing.assert_allclose(after, before, atol=1e-6, equal_nan=False)


def test_a_condition_for_each_row_moves_as_it_is():
    p = ops.SelectV2(tensor(1, 1, 8, 1, dtype=BOOL), Const(0.0), tensor(*SCORES))
    applies(guard_after_matmul, context(p), leaving=[ops.BatchMatMul, ops.SelectV2])


def test_a_guard_stays_unless_it_clears_whole_rows_for_a_narrow_product():
    p = ops.Softmax(tensor(*SCORES))
    declines(guard_after_matmul, context(guarded(tensor(*SCORES))))
    declines(guard_after_matmul, context(guarded(p, 1.0)))
    declines(guard_after_matmul, context(ops.SelectV2(tensor(1, 1, 1, 40, dtype=BOOL), Const(0.0), p)))
    declines(guard_after_matmul, context(guarded(ops.Softmax(tensor(1, 2, 40, 40))), adj_x=True))
    declines(guard_after_matmul, context(guarded(p), 256), because="no faster")
    declines(guard_after_matmul, [context(weights := guarded(p)), weights], because="is a model output")


def test_a_norms_affine_passes_a_transpose_that_keeps_the_channels():
    def windows(order):
        normed = Add(Mul(tensor(4, 4, 4), randn(4)), randn(4))
        return FullyConnected(Transpose(normed, vector(order)), randn(8, 4), randn(8), keep_num_dims=True)

    applies(fold_affine_forward, windows((1, 0, 2)), leaving=[Transpose, FullyConnected])
    declines(fold_affine_forward, windows((0, 2, 1)), because="moves the channels")


def test_a_scale_passes_any_transpose_backward():
    y = Transpose(FullyConnected(tensor(4, 4), randn(4, 4), randn(4)), vector((1, 0)))
    applies(fold_affine_backward, Mul(y, Const(0.5)), leaving=[FullyConnected, Transpose])
    declines(fold_affine_backward, Mul(y, Const(np.arange(1.0, 5))), because="moves the channels")


def test_a_square_needs_no_magnitude():
    applies(drop_abs_before_square, ops.Square(ops.Abs(tensor(4, 8))), leaving=[Mul])
