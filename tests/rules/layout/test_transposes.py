from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circlefuse import ops
from circlefuse.ir import INT8, Const, Quantization, TensorType
from circlefuse.ops import (
    Activation,
    Add,
    Concatenation,
    Conv2D,
    Logistic,
    Mean,
    Mul,
    Neg,
    Relu,
    Reshape,
    Tanh,
    Transpose,
    TransposeConv,
    reshape,
    vector,
)
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Greedy, Match, Pipeline, Settings, rewrite, rule
from circlefuse.rules.common.permutations import inverse
from circlefuse.rules.fusion import activations
from circlefuse.rules.layout import transposes
from circlefuse.rules.layout.transpose_regions import Transposed, remove_transposes, remove_transposes_across_sums
from circlefuse.rules.layout.transposes import (
    fold_affine_through_transpose,
    fuse_activation_through_transpose,
    merge_reshapes_across_transpose,
    merge_transposes,
    transpose_to_reshape,
)
from circlefuse.targets import target_named
from circlefuse.testing import ENCODINGS, applies, catches, declines, model_of, positive, randn, reseed, tensor

NCHW, NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
REGIONS = [remove_transposes, remove_transposes_across_sums]


def transpose(x, permutation):
    return Transpose(x, vector(permutation))


def nchw(*shape):
    return transpose(tensor(*shape or (2, 6, 5, 4)), NCHW)


def pad(x, amounts=((0, 0), (1, 0), (0, 2), (3, 1)), kind=ops.Pad, **options):
    return kind(x, Const(np.array(amounts, np.int32)), **options)


def conv(x=None, **options):
    return Conv2D(x or tensor(1, 4, 4, 4), randn(4, 3, 3, 4), randn(4), **options)


def kinds(model):
    return [type(op) for op in model.compute_ops()]


@pytest.mark.parametrize("second", list(permutations(range(3))))
def test_two_transposes_compose(second):
    y = Neg(transpose(transpose(tensor(3, 3, 3), (1, 2, 0)), second))
    applies(merge_transposes, y, leaving=[Neg] if second == (2, 0, 1) else [Transpose, Neg])


def test_a_transpose_of_axes_of_size_one_is_a_reshape():
    applies(transpose_to_reshape, nchw(1, 5, 6, 1), leaving=[Reshape])
    applies(transpose_to_reshape, nchw(-1, 1, 1, 7), leaving=[Reshape], encoding="int8")
    declines(transpose_to_reshape, nchw(1, 1, 6, 2))
    declines(transpose_to_reshape, nchw(-1, -1, 6, 1))
    declines(transpose_to_reshape, nchw(1, -1, 1, 2))


# Each takes and gives an image of shape [2, 4, 6, 5] or so, in NCHW.
AGNOSTIC = {
    "swish": lambda x: Mul(x, Logistic(x)),
    "per channel": lambda x: Add(x, randn(4, 1, 1), Activation.RELU),
    "per column": lambda x: ops.Sub(randn(5), x),
    "whole constant": lambda x: Mul(randn(2, 4, 6, 5), x),
    "prelu": lambda x: ops.Prelu(x, randn(4, 1, 1)),
    "select": lambda x: ops.Select(ops.Greater(x, Const(0.0)), x, Neg(x)),
    "pad": pad,
    "pad with a value": lambda x: pad(x, kind=ops.PadV2, fill=Const(2.0)),
    "mirror": lambda x: pad(x, kind=ops.MirrorPad),
    "tile": lambda x: ops.Tile(x, vector((1, 2, 1, 3))),
    "concatenation": lambda x: Concatenation((x, randn(2, 3, 6, 5), Neg(x)), -3),
    "slice": lambda x: ops.Slice(x, vector((0, 1, 2, 0)), vector((2, 3, -1, 4))),
    "strided": lambda x: ops.StridedSlice(x, vector((0, 4, 1)), vector((0, 0, 9)), vector((1, -2, 2)), 0, 2, 1),
    "split": lambda x: Mul((s := ops.Split(Const(1), x, 2)).result(0), s.result(1)),
    "split by sizes": lambda x: Add((s := ops.SplitV(x, vector((1, -1)), Const(-3), 2)).result(0), s.result(1)),
    "gather": lambda x: ops.Gather(x, vector((3, 0, 1)), 1),
    "maximum": lambda x: ops.Sub(x, ops.ReduceMax(x, vector((1, -1)), keep_dims=True)),
    "merged axes": lambda x: reshape(Tanh(reshape(x, (2, 4, 30))), (2, 4, 3, 10)),
    "unpack and pack": lambda x: ops.Pack(((u := ops.Unpack(x, 2)).result(1), u.result(0)), 0),
    "shrink and expand": lambda x: ops.ExpandDims(
        ops.StridedSlice(x, vector((-1,)), vector((0,)), vector((1,)), shrink_axis_mask=1), Const(0)
    ),
}


@pytest.mark.parametrize("name", AGNOSTIC)
def test_transposes_cancel_across_each_kind_of_op(name):
    assert Transpose not in kinds(applies(remove_transposes, transpose(AGNOSTIC[name](nchw()), NHWC)))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_region_is_exact_in_every_encoding(encoding):
    x = transpose(conv(), NCHW)
    y = Concatenation((Mul(x, randn(4, 1, 1)), Add(x, nchw(1, 4, 4, 4))), 2)
    assert Transpose not in kinds(applies(remove_transposes, conv(transpose(y, NHWC)), encoding=encoding))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.data())
def test_a_random_region_keeps_its_values(data):
    """Equal sizes hide a wrong axis from every check of shapes."""
    reseed()
    first = tuple(data.draw(st.permutations(range(4)).filter(lambda p: list(p) != [0, 1, 2, 3])))
    shapes = st.lists(st.sampled_from([1, 3]), max_size=4)
    values = [transpose(tensor(3, 3, 3, 3), first) for _ in range(data.draw(st.integers(1, 2)))]
    for _ in range(data.draw(st.integers(1, 6))):
        a, b, axis = values[-1], data.draw(st.sampled_from(values)), data.draw(st.integers(-4, 3))
        steps = [
            Add(a, b),
            ops.Sub(randn(*data.draw(shapes)), a),
            Add(a, Mean(b, vector((axis,)), keep_dims=True)),
            ops.Split(Const(axis), Concatenation((a, b), axis), 2).result(0),
            Add(ops.Gather(a, vector((2, 0, 0)), axis), a),
            transpose(a, tuple(data.draw(st.permutations(range(4))))),
            Mul(a, tensor(*data.draw(shapes))),
        ]
        values.append(data.draw(st.sampled_from(steps)))
    exposed = data.draw(st.lists(st.sampled_from(values[1:]), max_size=1))
    model = model_of([transpose(Add(values[-1], values[0]), inverse(first)), *map(Neg, exposed)])
    pipeline = Pipeline((Greedy("layout", tuple(REGIONS)),))
    result, journal = rewrite(model, Settings(pipeline, target_named("portable")))
    assert len(kinds(result)) <= len(kinds(model))
    if journal.patches:
        applies(pipeline, model)


def test_a_result_that_is_needed_in_the_old_layout_is_transposed_back():
    y = Add(nchw(), nchw())
    applies(remove_transposes, [y, Neg(transpose(y, NHWC))], leaving=[Add, Transpose, Neg])


def test_two_equal_transposes_may_read_a_region():
    y = Tanh(nchw())
    applies(remove_transposes, [Neg(transpose(y, NHWC)), Relu(transpose(y, NHWC))], leaving=[Tanh, Neg, Relu])


def test_a_shortcut_reuses_the_transpose_of_the_input():
    x = tensor(1, 4, 4, 4)
    y = Add(transpose(conv(transpose(x, NHWC)), NCHW), x)
    applies(remove_transposes, conv(transpose(y, NHWC)), leaving=[Transpose, Conv2D, Add, Conv2D])


def test_a_part_moves_where_the_whole_would_not_gain():
    y = Tanh(nchw())
    others = [Add(y, tensor(2, 4, 6, 5)) for _ in range(3)]
    result = applies(remove_transposes, [transpose(Add(y, nchw()), NHWC), *others])
    assert kinds(result).count(Transpose) == 1


def test_a_transpose_moves_to_the_smaller_side():
    applies(remove_transposes, transpose(pad(tensor(2, 4, 6, 5)), NHWC), leaving=[Transpose, ops.Pad])
    declines(remove_transposes, pad(nchw()))


def test_a_reshape_that_moves_axes_of_size_one_counts_as_a_transpose():
    y = pad(reshape(tensor(1, 6, 5, 1), (1, 1, 6, 5)), ((0, 0), (0, 0), (1, 0), (0, 2)))
    applies(remove_transposes, reshape(y, (1, 7, 7, 1)), leaving=[ops.Pad])


@pytest.mark.parametrize("batch", [1, 2, -1])
def test_transposes_around_a_reshape(batch):
    flat = reshape(nchw(batch, 6, 5, 4), (batch, 4, 30))
    applies(remove_transposes, transpose(flat, (0, 2, 1)), leaving=[Reshape])
    merged = reshape(nchw(batch, 6, 5, 4), (batch, 24, 5))
    assert kinds(applies(remove_transposes, transpose(merged, (0, 2, 1)))).count(Transpose) == 1
    mixed = reshape(nchw(batch, 6, 5, 4), (batch, 8, 15))
    declines(remove_transposes, transpose(mixed, (0, 2, 1)))


def split_heads(source, result):
    return reshape(transpose(reshape(tensor(*source), (2, 4, 4, 4)), (0, 2, 1, 3)), result)


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_reshapes_merge_across_a_transpose(encoding):
    across = merge_reshapes_across_transpose
    heads = reshape(transpose(reshape(tensor(1, 4, 16), (1, 4, 4, 4)), (0, 2, 1, 3)), (4, 4, 4))
    applies(across, heads, leaving=[Reshape, Transpose], encoding=encoding)
    applies(across, split_heads((2, 4, 4, 4), (8, 16)), leaving=[Transpose, Reshape], encoding=encoding)
    declines(across, split_heads((2, 4, 16), (8, 4, 4)), encoding=encoding)


def test_verification_catches_a_transpose_moved_into_merged_axes(monkeypatch):
    monkeypatch.setattr(transposes, "reshaped_layout", lambda *_: (1, 0, 2))
    catches(merge_reshapes_across_transpose, split_heads((2, 4, 16), (8, 4, 4)))


def test_a_strided_slice_with_int64_bounds_stays_as_it_is():
    bounds = (Const(np.array(row, np.int64)) for row in ([0, 1, 0, 0], [2**63 - 1] * 4, [1] * 4))
    declines(REGIONS, transpose(ops.StridedSlice(nchw(), *bounds), NHWC))


def test_dynamic_sizes():
    y = ops.ExpandDims(transpose(tensor(-1, -1, 4), (0, 2, 1)), Const(1))
    applies(remove_transposes, transpose(Tanh(y), (0, 1, 3, 2)), leaving=[ops.ExpandDims, Tanh])


@pytest.mark.parametrize("keep_dims", [False, True])
@pytest.mark.parametrize("axes", [(2, 3), (-1, 1), (3,), (0, 1, 2, 3)])
def test_a_transpose_before_a_mean(axes, keep_dims):
    y = Mean(nchw(), vector(axes), keep_dims)
    declines(remove_transposes, y)
    assert kinds(applies(remove_transposes_across_sums, y))[0] is Mean


def test_a_quantized_mean_needs_the_flag():
    y = Mean(nchw(), vector((2, 3)))
    declines(REGIONS, y, encoding="int8", because="quantized values would change")
    applies(REGIONS, y, encoding="int8", requantize=True, leaving=[Mean])


@pytest.mark.parametrize("build", [ops.Softmax, lambda x: ops.FullyConnected(x, randn(4, 4), keep_num_dims=True)])
def test_an_op_along_the_last_axis_moves_only_if_that_axis_does_not(build):
    y = build(transpose(tensor(4, 4, 4), (1, 0, 2)))
    applies(REGIONS, transpose(y, (1, 0, 2)), leaving=[type(y)])
    declines(REGIONS, transpose(build(transpose(tensor(4, 4, 4), (0, 2, 1))), (0, 2, 1)))


def test_what_cannot_move():
    declines(REGIONS, transpose(conv(nchw(1, 4, 4, 4)), NHWC))
    declines(REGIONS, transpose(ops.Prelu(nchw(), randn(5)), NHWC))
    declines(REGIONS, transpose(ops.Select(ops.Greater(tensor(2), Const(0.0)), nchw(), nchw()), (1, 0, 2, 3)))
    x = tensor(2, 6, 5, 4, dtype=INT8, quant=Quantization.of(0.1))
    rescaled = transpose(x, NCHW).typed(TensorType((2, 4, 6, 5), INT8, Quantization.of(0.2)))
    declines(REGIONS, transpose(pad(rescaled, [(0, 0)] * 4), NHWC))


def sources_after(outputs):
    pipeline = Pipeline((Greedy("layout", (remove_transposes,)),))
    result, _ = rewrite(model_of(outputs), Settings(pipeline, target_named("portable")))
    return [(op.kind, [source.kind for source in op.origin.sources()]) for op in result.ops()]


@pytest.mark.parametrize("name", AGNOSTIC)
def test_an_op_that_is_only_moved_keeps_its_own_origin(name):
    for kind, sources in sources_after(transpose(AGNOSTIC[name](nchw()), NHWC)):
        assert sources == [kind]


def test_a_new_transpose_is_credited_to_an_old_one_and_not_to_the_region():
    y = Tanh(Add(nchw(), nchw()))
    assert sources_after([y, Neg(transpose(y, NHWC))]) == [
        (kind, [kind]) for kind in ("ADD", "TANH", "TRANSPOSE", "NEG")
    ]


def test_transposes_of_the_batch_axes_cancel_across_a_matmul():
    a, b = (transpose(tensor(3, 3, 4, 4), (1, 0, 2, 3)) for _ in range(2))
    applies(REGIONS, transpose(ops.BatchMatMul(a, b), (1, 0, 2, 3)), leaving=[ops.BatchMatMul])


def one_long_region(length):
    y = nchw()
    for _ in range(length):
        y = Neg(y)
    return [transpose(y, NHWC)]


def many_short_regions(length):
    y = tensor(2, 6, 5, 4)
    for _ in range(length // 4):
        y = Neg(transpose(Neg(transpose(y, NCHW)), NHWC))
    return [y]


def a_long_region_that_must_stay(length):
    y, outputs = tensor(2, 4, 6, 5), []
    for _ in range(length // 2):
        y = Neg(y)
        outputs += [y, transpose(y, NHWC)]
    return outputs


def a_wide_region(length):
    y = nchw()
    return [transpose(Neg(y), NHWC) for _ in range(length // 2)]


@pytest.mark.parametrize("build", [one_long_region, many_short_regions, a_long_region_that_must_stay, a_wide_region])
def test_the_work_grows_in_proportion_and_needs_no_recursion(build, monkeypatch):
    visits = []
    frame = Transposed.frame
    monkeypatch.setattr(Transposed, "frame", lambda *args, **kwargs: visits.append(1) or frame(*args, **kwargs))
    counts = []
    for length in (300, 1200):
        pipeline = Pipeline((Greedy("layout", (remove_transposes,)),))
        result, _ = rewrite(model_of(build(length)), Settings(pipeline, target_named("portable")))
        assert (Transpose in kinds(result)) == (build is a_long_region_that_must_stay)
        counts.append(len(visits))
        visits.clear()
    assert counts[1] < 4.5 * counts[0]


def batch_norm_in_nchw(f, activation=Activation.NONE):
    scale = Const(positive(1, 4, 1, 1).values * np.reshape([1, -1, 1, -1], (4, 1, 1)))
    return Add(randn(4, 1, 1), Mul(transpose(f, NCHW), scale), activation)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_batch_norm_folds_through_a_transpose(encoding):
    y = batch_norm_in_nchw(conv(), Activation.RELU)
    applies(fold_affine_through_transpose, y, leaving=[Conv2D, Transpose], encoding=encoding, requantize=True)


def test_a_transposed_conv_keeps_its_activation_apart():
    f = TransposeConv(vector((1, 8, 8, 4)), randn(4, 3, 3, 4), tensor(1, 4, 4, 4), stride=(2, 2))
    applies(PIPELINE, batch_norm_in_nchw(f, Activation.RELU), leaving=[TransposeConv, Relu, Transpose])


def test_what_cannot_fold_through_a_transpose():
    y = transpose(conv(), NCHW)
    declines(fold_affine_through_transpose, Mul(y, randn(4)))  # along the width, which equals the channels
    declines(fold_affine_through_transpose, [Mul(y, randn(4, 1, 1)), y], because="is a model output")
    declines(fold_affine_through_transpose, batch_norm_in_nchw(conv(activation=Activation.RELU)), because="RELU")


def test_rounding_by_a_large_shift_does_not_fold_through_a_transpose():
    shift = Const(1.5 * 2**23)
    rounded = ops.Sub(Add(transpose(conv(), NCHW), shift), shift)
    declines(fold_affine_through_transpose, rounded, because="and the sums after it matters")


def test_an_epsilon_is_not_lost_through_a_transpose():
    guarded = Add(ops.Sub(Const(1.0), transpose(conv(), NCHW)), Const(1e-8))
    applies(fold_affine_through_transpose, guarded, leaving=[Conv2D, Transpose, Add])


def test_an_activation_fuses_through_a_transpose():
    y = transpose(conv(), NCHW)
    applies(fuse_activation_through_transpose, ops.Relu6(y), leaving=[Conv2D, Transpose])
    applies(fuse_activation_through_transpose, Relu(y), encoding="int8", requantize=True)
    declines(fuse_activation_through_transpose, Add(Relu(y), y), because="has another reader")


def test_an_activation_that_changes_the_scale_does_not_fuse_into_a_pool():
    y = Relu(transpose(ops.MaxPool2D(tensor(1, 4, 4, 4), (2, 2)), NCHW))
    declines(fuse_activation_through_transpose, y, encoding="int8", requantize=True, because="cannot change scale")


def test_verification_catches_transposes_composed_in_the_wrong_order():
    @rule(exact=True)
    def wrong(op: Transpose, m: Match):
        inner = m.through(op.x, Transpose)
        return transpose(inner.x, tuple(op.permutation[axis] for axis in inner.permutation))

    catches(wrong, transpose(transpose(tensor(3, 3, 3), (1, 0, 2)), (0, 2, 1)))


def test_verification_catches_any_transpose_as_a_reshape(monkeypatch):
    monkeypatch.setattr(transposes, "is_reshape", lambda *_: True)
    monkeypatch.setattr(transposes, "transposed", lambda x, _: reshape(x, (1, 2, 1, 6)))
    catches(transpose_to_reshape, nchw(1, 1, 6, 2))


@pytest.mark.parametrize(
    ("right", "reduction"), [(remove_transposes, ops.ReduceMax), (remove_transposes_across_sums, Mean)]
)
def test_verification_catches_axes_that_move_the_wrong_way(right, reduction, monkeypatch):
    monkeypatch.setattr(Transposed, "axes", lambda layout, axes: tuple(layout.permutation[axis] for axis in axes))
    catches(right, reduction(nchw(2, 3, 3, 3), vector((2, 3))))


def test_verification_catches_a_scale_along_the_wrong_axis(monkeypatch):
    monkeypatch.setattr(transposes, "inverse", lambda permutation: permutation)
    catches(fold_affine_through_transpose, Mul(transpose(conv(), NCHW), randn(4, 1)))


def test_verification_catches_an_activation_lost_in_a_transpose(monkeypatch):
    monkeypatch.setattr(activations, "replace", lambda f, activation: replace(f))
    catches(fuse_activation_through_transpose, Relu(transpose(conv(), NCHW)))


def test_a_quantize_whose_last_values_are_rounded_another_way_keeps_its_layout():
    def rescaled(*shape):
        x = transpose(tensor(*shape, dtype=INT8, quant=Quantization.of(0.05)), NCHW)
        return transpose(ops.Quantize(x).typed(x.type.with_quant(Quantization.of(0.115, 5))), NHWC)

    applies(REGIONS, rescaled(1, 4, 4, 3), leaving=[ops.Quantize])
    declines(REGIONS, rescaled(1, 3, 3, 3), because="quantized values would change")
