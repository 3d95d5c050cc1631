"""Each rule of the simplifier: where it applies, where it must not, and that a mistake in it is caught."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytest

from circlefuse import load, ops, optimize, to_bytes
from circlefuse.ir import BOOL, FLOAT16, INT8, INT32, INT64, UINT8, Const, Opaque, Quantization, TensorType, require
from circlefuse.ops import reshape, vector
from circlefuse.rules.simplify import SIMPLIFY
from circlefuse.testing import ENCODINGS, applies, catches, declines, model_of, positive, randn, tensor

RULES = {rule.name: rule for rule in SIMPLIFY}
GRID, COARSE = Quantization.of(0.05, 3), Quantization.of(0.08, -5)
MAGIC = Const(1.5 * 2**23)


def image(batch=1):
    return tensor(batch, 4, 6, 2)


def int8(*shape, grid=GRID):
    return tensor(*shape, dtype=INT8, quant=grid)


def quantized(x, grid=GRID, dtype=INT8):
    return ops.Quantize(x).typed(TensorType(x.type.shape, dtype, grid))


def cast(x, dtype):
    return ops.Cast(x).typed(TensorType(x.type.shape, dtype))


def opaque(kind, type, *operands):
    return Opaque(operands, kind).typed(type)


def size_of(x, axis):
    return ops.StridedSlice(ops.ShapeOf(x), vector((axis,)), vector((axis + 1,)), vector((1,)), shrink_axis_mask=1)


def reshaped_to(x, *sizes):
    return ops.Reshape(x, ops.Pack(sizes)).typed(TensorType((-1, -1, 2)))


def rows(x, begin, end, step=1):
    return ops.StridedSlice(x, vector((0, begin)), vector((0, end)), vector((1, step)), 1, 1)


def pieces(op):
    return tuple(op.result(index) for index in range(len(op.types)))


def dense(x, **options):
    return ops.FullyConnected(x, positive(4, x.type.shape[-1]), randn(4), **options)


def sharing(make, x):
    return make(x)


def negated(condition):
    return opaque("LOGICAL_NOT", condition.type, condition)


def zeros(*shape):
    return Const(np.zeros(shape))


# For each rule, an expression that it rewrites, and the ops that are then left.
CASES = {
    "fold_constants": (lambda: ops.Mul(tensor(4, 3), ops.Transpose(randn(3, 4), vector((1, 0)))), [ops.Mul]),
    "fold_shape": (lambda: ops.Add(tensor(4, dtype=INT32), ops.ShapeOf(image())), [ops.Add]),
    "fold_reshape_shape": (
        lambda: sharing(lambda x: reshaped_to(x, size_of(x, 0), Const(-1), Const(2)), image(-1)),
        [ops.Reshape],
    ),
    "remove_identity": (lambda: ops.Tanh(ops.MaxPool2D(image(), (1, 1))), [ops.Tanh]),
    "remove_neutral_operand": (lambda: ops.Tanh(ops.Add(zeros(6, 2), image())), [ops.Tanh]),
    "remove_select": (lambda: ops.Tanh(ops.SelectV2(Const(np.array(False)), randn(2), image())), [ops.Tanh]),
    "merge_duplicates": (
        lambda: sharing(lambda x: ops.Add(*(ops.Mul(x, Const([0.5, 2.0])) for _ in "ab")), image()),
        [ops.Mul, ops.Add],
    ),
    "simplify_reshape": (lambda: ops.Squeeze(image(), (0,)), [ops.Reshape]),
    "slice_to_reshape": (lambda: ops.Tanh(rows(image(), 0, 4)), [ops.Tanh]),
    "simplify_concatenation": (lambda: ops.Pack((image(),), 1), [ops.Reshape]),
    "merge_reshapes": (lambda: reshape(reshape(image(), (8, 6)), (3, 16)), [ops.Reshape]),
    "absorb_reshape": (lambda: reshape(dense(tensor(2, 3, 8)), (2, 3, 4)), [ops.FullyConnected]),
    "skip_reshape": (lambda: dense(reshape(image(), (2, 24))), [ops.FullyConnected]),
    "remove_reshapes": (
        lambda: reshape(ops.Tanh(ops.Mul(reshape(image(), (24, 2)), randn(2))), (1, 4, 6, 2)),
        [ops.Mul, ops.Tanh],
    ),
    "remove_broadcast": (lambda: ops.Mul(image(), ops.Tile(tensor(1, 1, 6, 2), vector((1, 4, 1, 1)))), [ops.Mul]),
    "slice_concatenation": (lambda: rows(ops.Concatenation((image(), image()), 1), 5, 7), [ops.Slice]),
    "rejoin_slices": (lambda: ops.Tanh(ops.Pack(pieces(ops.Unpack(image(), 4, 1)), 1)), [ops.Tanh]),
    "merge_concatenations": (
        lambda: ops.Concatenation((image(), ops.Concatenation((image(), image()), -1)), 3),
        [ops.Concatenation],
    ),
    "merge_slices": (lambda: rows(rows(tensor(2, 12), 10, 0, -1), 1, 8, 3), [ops.StridedSlice]),
    "slices_to_split": (
        lambda: sharing(lambda x: ops.Sub(rows(x, 2, 4), rows(x, 0, 2)), image()),
        [ops.Split, ops.Sub],
    ),
    "split_to_slice": (lambda: ops.Split(Const(2), image(), 3).result(1), [ops.Slice]),
    "reshape_before_split": (
        lambda: ops.Sub(*(reshape(piece, (4, 12)) for piece in pieces(ops.Split(Const(0), image(2), 2)))),
        [ops.Reshape, ops.Split, ops.Sub],
    ),
    "gather_to_slice": (lambda: ops.Gather(image(), vector((1, 2)), 1), [ops.Slice]),
    "gather_nd_to_gather": (lambda: ops.GatherNd(randn(5, 3), reshape(tensor(8, dtype=INT32), (8, 1))), [ops.Gather]),
    "absorb_negation": (lambda: ops.Add(ops.Neg(image()), image()), [ops.Sub]),
    "absorb_logical_not": (lambda: ops.SelectV2(negated(tensor(6, 2, dtype=BOOL)), image(), image()), [ops.SelectV2]),
    "merge_reciprocal": (lambda: ops.Div(Const(2.0), ops.Mul(ops.Exp(image()), positive(2))), [ops.Exp, ops.Div]),
    "merge_constant_operands": (lambda: ops.Add(ops.Add(image(), randn(6, 1)), randn(4, 6, 2)), [ops.Add]),
    "fold_shift_into_summand": (
        lambda: ops.Add(ops.Add(tensor(3, 4), dense(tensor(3, 8))), randn(4)),
        [ops.FullyConnected, ops.Add],
    ),
    "merge_reductions": (lambda: ops.Mean(ops.Mean(image(), vector((1,))), vector((1,))), [ops.Mean]),
    "merge_casts": (lambda: cast(cast(tensor(16, dtype=UINT8), INT64), INT32), [ops.Cast]),
    "merge_conversions": (
        lambda: ops.Dequantize(quantized(int8(16), Quantization.of(0.05, 131), UINT8)),
        [ops.Dequantize],
    ),
    "copy_quantized": (lambda: quantized(ops.Pad(ops.Dequantize(int8(3, 4)), Const([[1, 0], [0, 2]]))), [ops.Pad]),
    "compute_quantized": (lambda: quantized(ops.Add(ops.Dequantize(int8(8, 8)), randn(8)), COARSE), [ops.Add]),
    "fold_requantization": (
        lambda: quantized(
            reshape(ops.Add(int8(8, 8), int8(8, 8)).typed(TensorType((8, 8), INT8, Quantization.of(0.11))), (64,)),
            Quantization.of(0.15),
        ),
        [ops.Add, ops.Reshape],
    ),
}
REQUANTIZING = ("compute_quantized", "fold_requantization")
IN_EVERY_ENCODING = [
    "remove_identity", "merge_duplicates", "simplify_reshape", "slice_to_reshape",
    "merge_reshapes", "absorb_reshape", "remove_reshapes", "merge_slices", "slices_to_split",
    "split_to_slice", "reshape_before_split",
]  # fmt: skip


class AnyRewrite:
    """A target on which whatever a rule makes is better than what the file held."""

    name = "any rewrite"

    def supports(self, op):
        return True

    def cost(self, op):
        return 0 if op.wire is None else 1


def backwards(value):
    """The same elements, reversed within each step along any dynamic axis."""
    flat = ops.Gather(reshape(value, (-1, value.type.size)), vector(tuple(range(value.type.size))[::-1]), 1)
    return reshape(flat, value.type.shape)


def test_every_rule_has_a_case():
    assert CASES.keys() == RULES.keys()


@pytest.mark.parametrize("name", CASES)
def test_a_rule_applies(name):
    make, left = CASES[name]
    target = AnyRewrite() if name == "gather_to_slice" else "portable"
    applies(RULES[name], make(), leaving=left, requantize=name in REQUANTIZING, target=target)


@pytest.mark.parametrize("encoding", ENCODINGS[1:])
@pytest.mark.parametrize("name", IN_EVERY_ENCODING)
def test_a_rule_applies_in_every_encoding_without_requantizing(name, encoding):
    make, left = CASES[name]
    applies(RULES[name], make(), leaving=left, encoding=encoding)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_that_misplaces_elements_is_caught(name):
    def wrong(op, m):
        require(m.root.wire is not None)
        results = RULES[name].function(op, m)
        results = results if isinstance(results, Mapping) else {m.root.outputs[0]: results}
        return {tensor: backwards(value) for tensor, value in results.items()}

    catches(
        replace(RULES[name], function=wrong), CASES[name][0](), requantize=name in REQUANTIZING, target=AnyRewrite()
    )


@pytest.mark.parametrize("name", REQUANTIZING)
def test_dropping_a_rounding_step_needs_requantize(name):
    declines(RULES[name], CASES[name][0](), because="quantized values would change")


def with_integers(value):
    return ops.Add(tensor(*value.type.shape, dtype=INT32), value)


TRAPS = {
    "a result larger than its operands": lambda: ops.Add(tensor(64, 64), ops.Add(randn(64, 1), randn(1, 64))),
    "an integer overflow": lambda: with_integers(ops.Mul(vector((1 << 20,)), vector((1 << 20,)))),
    "a dynamic dimension": lambda: with_integers(size_of(image(-1), 0)),
    "two dynamic sizes": lambda: sharing(
        lambda x: ops.Reshape(x, ops.Gather(ops.ShapeOf(x), vector((1, 0, 2)))).typed(x.type), tensor(-1, -1, 2)
    ),
    "a zero that widens": lambda: ops.Add(tensor(4, 1), zeros(4, 3)),
    "a zero that may widen": lambda: ops.Add(tensor(-1, 3), zeros(4, 3)),
    "zero minus x": lambda: ops.Sub(zeros(2), image()),
    "a strided 1x1 pool": lambda: ops.MaxPool2D(image(), (1, 1), (2, 2)),
    "a reversal": lambda: ops.StridedSlice(tensor(5), vector((0,)), vector((0,)), vector((-1,)), 1, 1),
    "the first row of a dynamic batch": lambda: ops.Slice(tensor(-1, 3), vector((0, 0)), vector((1, 3))),
    "other constants": lambda: sharing(lambda x: ops.Add(ops.Mul(x, randn(2)), ops.Mul(x, randn(2))), image()),
    "constants that begin alike": lambda: sharing(
        lambda x: ops.Add(*(ops.Mul(x, Const(np.append(np.full(999, 2.0), n))) for n in (3, 4))), tensor(1000)
    ),
    "other activations": lambda: sharing(
        lambda x: ops.Sub(ops.Mul(x, x), ops.Mul(x, x, ops.Activation.RELU6)), image()
    ),
    "swapped subtractions": lambda: sharing(lambda p: ops.Mul(ops.Sub(*p), ops.Sub(*p[::-1])), (image(), image())),
    "other grids": lambda: sharing(lambda x: [quantized(x), quantized(x, COARSE)], image()),
    "pieces in another order": lambda: ops.Concatenation(pieces(ops.Split(Const(1), image(), 2))[::-1], 1),
    "pieces along another axis": lambda: ops.Pack(pieces(ops.Unpack(tensor(3, 3), 3, 0)), 1),
    "a slice across parts": lambda: rows(ops.Concatenation((image(), image()), 1), 3, 5),
    "concatenations along two axes": lambda: ops.Concatenation((image(2), ops.Concatenation((image(), image()), 0)), 1),
    "a concatenation that is repeated": lambda: ops.Concatenation((ops.Concatenation((image(),) * 12),) * 12),
    "overlapping slices": lambda: sharing(lambda x: ops.Sub(rows(x, 0, 2), rows(x, 1, 3)), image()),
    "a tile that repeats an axis": lambda: ops.Mul(image(), ops.Tile(tensor(1, 2, 6, 2), vector((1, 2, 1, 1)))),
    "a tile that gives the shape": lambda: ops.Mul(tensor(1, 2), ops.Tile(tensor(1, 2), vector((4, 1)))),
    "a broadcast across regrouped axes": lambda: reshape(ops.Add(reshape(tensor(4, 6), (6, 4)), randn(4)), (4, 6)),
    "a softmax over regrouped axes": lambda: reshape(ops.Softmax(reshape(tensor(4, 6), (6, 4))), (4, 6)),
    "a cast that truncates": lambda: cast(cast(image(), INT32), image().type.dtype),
    "a mean of sums": lambda: ops.Mean(ops.Sum(image(), vector((1,))), vector((1,))),
    "an ordering that may meet a NaN": lambda: negated(ops.Less(image(), image())),
    "a shift after an activation": lambda: ops.Add(
        ops.Add(tensor(3, 4), dense(tensor(3, 8), activation=ops.Activation.RELU)), randn(4)
    ),
    "rounding by a large constant": lambda: ops.Sub(ops.Add(ops.Add(dense(tensor(3, 8)), tensor(3, 4)), MAGIC), MAGIC),
    "rounding by a large matrix": lambda: ops.Add(
        ops.Add(tensor(3, 4), Const(MAGIC.values + zeros(3, 4).values)), Const(-MAGIC.values)
    ),
    "a nearest resize that shifts": lambda: ops.ResizeNearestNeighbor(ops.Tanh(image()), vector((4, 6)), True, True),
    "a piece after one of unknown size": lambda: (
        ops.SplitV(tensor(6), tensor(2, dtype=INT32), Const(0), 2).typed(TensorType((-1,)), TensorType((2,))).result(1)
    ),
    "a piece of rank 6": lambda: ops.Split(Const(1), tensor(2, 4, 2, 2, 2, 2), 2).result(1),
    "an axis that is added at run time": lambda: ops.Tanh(
        ops.Squeeze(ops.ExpandDims(tensor(-1, -1), tensor(dtype=INT32)).typed(TensorType((-1, -1, -1))), (0,))
    ),
    "a negation where SUB has no kernel": lambda: ops.Add(tensor(4, dtype=FLOAT16), ops.Neg(tensor(4, dtype=FLOAT16))),
    "swapped maxima, which may meet a NaN": lambda: sharing(
        lambda p: ops.Sub(ops.Maximum(*p), ops.Maximum(*p[::-1])), (image(), image())
    ),
    "fake quantization": lambda: ops.Tanh(ops.Dequantize(quantized(image()))),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_near_miss_is_left_alone(trap):
    declines(SIMPLIFY, TRAPS[trap]())


@pytest.mark.parametrize(("shape", "axis", "rejoins"), [((-1, 2), 1, False), ((-1, 2, 2), 1, True)])
def test_pieces_rejoin_only_if_their_reshapes_keep_the_dynamic_size(shape, axis, rejoins):
    joined = ops.Concatenation(tuple(reshape(p, shape) for p in pieces(ops.Split(Const(1), tensor(-1, 8), 2))), axis)
    (applies if rejoins else declines)(RULES["rejoin_slices"], joined)


def test_a_pad_does_not_move_to_rank_0():
    padded = ops.Pad(reshape(ops.Tanh(tensor()), (1,)), Const(np.zeros((1, 2), np.int32)))
    declines(RULES["remove_reshapes"], reshape(padded, ()))


def test_all_duplicates_merge_in_one_rewrite():
    x = image()
    model = model_of(ops.Concatenation(tuple(ops.Exp(ops.Tanh(x)) for _ in range(20))))
    assert len(optimize(model, only=["merge_duplicates"], verify=False).journal.patches) == 2
    applies(RULES["merge_duplicates"], model, leaving=[ops.Tanh, ops.Exp, ops.Concatenation])


def test_int8_arithmetic_that_could_wrap_around_is_not_chosen():
    product = ops.Mul(ops.Dequantize(int8(64, 64)), ops.Dequantize(int8(64, 64)))
    declines(SIMPLIFY, quantized(product, Quantization.of(1e-4, 1)), requantize=True, because="could overflow")


def test_a_range_that_acts_as_a_relu_stays():
    declines(SIMPLIFY, ops.Tanh(ops.Dequantize(quantized(image(), Quantization.of(0.05, -128)))), requantize=True)


def test_a_slow_int8_kernel_is_not_chosen():
    squared = ops.SquaredDifference(ops.Dequantize(int8(64, 64)), ops.Dequantize(int8(64)))
    declines(SIMPLIFY, quantized(squared, Quantization.of(0.7, -128)), requantize=True, because="no faster")


@pytest.mark.parametrize("kind", [ops.Add, ops.Sub, ops.Mul, ops.Div, ops.FloorDiv, ops.FloorMod, ops.Maximum])
def test_integers_fold_as_the_kernels_compute_them(kind):
    applies(SIMPLIFY, with_integers(kind(vector((7, -7, 7, -7)), vector((2, 2, -2, -2)))), leaving=[ops.Add])


FOLDS = {
    "cast": lambda: cast(cast(Const([-1.7, 1.7, 0.2]), INT32), image().type.dtype),
    "activation": lambda: ops.Add(randn(8), randn(8), ops.Activation.RELU),
    "dense": lambda: dense(randn(2, 8)),
    "mean": lambda: ops.Mean(randn(3, 4), vector((0,))),
    "gelu": lambda: ops.Gelu(randn(8)),
    "softmax": lambda: ops.Softmax(randn(2, 4), 0.5),
    "pad": lambda: ops.MirrorPad(randn(3, 4), Const([[1, 1], [2, 0]])),
    "gather": lambda: ops.Gather(randn(3, 4), vector((2, 0)), 1),
    "one hot": lambda: ops.OneHot(vector((2, 0, 1)), Const(3), Const(2.0), Const(-1.0), 0),
    "range": lambda: opaque("RANGE", TensorType((4,)), Const(1.0), Const(3.0), Const(0.5)),
    "split": lambda: ops.Sub(*pieces(ops.Split(Const(1), randn(3, 4), 2))),
}


@pytest.mark.parametrize("name", FOLDS)
def test_constants_fold(name):
    const = FOLDS[name]()
    applies(SIMPLIFY, ops.Mul(tensor(*const.type.shape), const), leaving=[ops.Mul])


@pytest.mark.parametrize("change", [lambda w: ops.Transpose(w, vector((1, 0))), ops.Tanh])
def test_float16_weights_stay_float16(change):
    (left,) = applies(SIMPLIFY, ops.Mul(tensor(32, 32), change(randn(32, 32))), encoding="float16").compute_ops()
    assert left.b.storage.type.dtype is FLOAT16


def test_int8_weights_move_with_their_scales_and_are_never_widened():
    weights = Const.quantized(randn(4, 32).values, Quantization.of([0.02, 0.03, 0.04, 0.05]), INT8).decoded()
    (left,) = applies(SIMPLIFY, ops.Mul(tensor(32, 4), ops.Transpose(weights, vector((1, 0))))).compute_ops()
    assert left.b.storage.type.quant.axis == 1
    declines(SIMPLIFY, ops.Mul(tensor(4, 32), ops.Tanh(weights)), because="widened")


def test_quantized_parts_are_joined_without_requantizing():
    applies(SIMPLIFY, ops.Pack(pieces(ops.Unpack(int8(3, 4), 3, 0))[1:], 0), leaving=[ops.Slice])
    applies(SIMPLIFY, ops.Pack((int8(3, 4),), 0), leaving=[ops.Reshape])


def test_static_sizes_of_a_dynamic_batch_fold():
    x = image(-1)
    size = ops.Pack(tuple(ops.Mul(size_of(x, axis), Const(2)) for axis in (1, 2)))
    applies(SIMPLIFY, ops.ResizeNearestNeighbor(x, size), leaving=[ops.ResizeNearestNeighbor])


def test_no_dense_layer_is_made_to_keep_its_axes_for_circle():
    declines(SIMPLIFY, CASES["absorb_reshape"][0](), target="circle", because="no faster")
    as_circle = load(to_bytes(model_of(CASES["absorb_reshape"][0]()), format="circle"))
    declines(SIMPLIFY, as_circle, because="onert")
