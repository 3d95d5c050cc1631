"""Constant folding."""

import numpy as np
import pytest

from circlefuse import ops
from circlefuse.ir import FLOAT16, INT8, INT32, Const, Quantization, TensorType
from circlefuse.ops import vector
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rules.simplify import SIMPLIFY
from circlefuse.testing import applies, declines, randn, tensor
from tests.rules.simplify.support import cast, dense, image, opaque, pieces, quantized, with_integers

# What a rule could take for its case, and the reason that it gives, if any.
TRAPS = {
    "a result larger than its operands": (
        lambda: ops.Add(tensor(64, 64), ops.Add(randn(64, 1), randn(1, 64))),
        "make the file larger",
    ),
    "an integer overflow": (lambda: with_integers(ops.Mul(vector((1 << 20,)), vector((1 << 20,)))), "overflows int32"),
    "a division by zero": (lambda: ops.Add(tensor(2), ops.Div(randn(2), Const([1.0, 0.0]))), "divides by zero"),
    "a pole": (lambda: ops.Add(tensor(2), ops.Log(Const([1.0, 0.0]))), "is not finite"),
    "an index past the end": (lambda: ops.Add(tensor(2), ops.Gather(randn(3), vector((0, 3)))), "is ill-formed"),
    "a negative index": (lambda: ops.Add(tensor(2), ops.Gather(randn(3), vector((0, -1)))), "is negative"),
    "an infinity to quantize": (lambda: quantized(Const([1.0, np.inf])), "a constant is not finite"),
    "a scale of zero": (lambda: quantized(randn(2), Quantization.of(0.0)), "a scale is zero"),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_near_miss_is_left_alone(trap):
    make, reason = TRAPS[trap]
    declines(SIMPLIFY, make(), because=reason)


@pytest.mark.parametrize("kind", [ops.Add, ops.Sub, ops.Mul, ops.Div, ops.FloorDiv, ops.FloorMod, ops.Maximum])
def test_integers_fold_as_the_kernels_compute_them(kind):
    applies(SIMPLIFY, with_integers(kind(vector((7, -7, 7, -7)), vector((2, 2, -2, -2)))), leaving=[ops.Add])


FOLDS = {
    "cast": lambda: cast(cast(Const([-1.7, 1.7, 0.2]), INT32), image().type.dtype),
    "activation": lambda: ops.Add(randn(8), randn(8), ops.Activation.RELU),
    "dense": lambda: dense(randn(2, 8)),
    "mean": lambda: ops.Mean(randn(3, 4), vector((0,))),
    "running sum": lambda: ops.Cumsum(randn(3, 4), Const(-1)),
    "sum of the rest": lambda: ops.Cumsum(randn(3, 4), Const(0), exclusive=True, reverse=True),
    "arg max": lambda: cast(ops.ArgMax(Const([[1.0, 3.0, 3.0], [2.0, 0.0, 2.0]]), Const(1)), image().type.dtype),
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


@pytest.mark.parametrize("kind", [ops.ResizeBilinear, ops.ResizeNearestNeighbor])
@pytest.mark.parametrize("options", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
def test_resizes_fold_as_the_kernels_compute_them(kind, options):
    sizes = [(9, 3), (1, 14)]
    resized = [ops.Mul(tensor(1, *size, 2), kind(randn(1, 5, 7, 2), vector(size), **options)) for size in sizes]
    applies(SIMPLIFY, resized, leaving=[ops.Mul, ops.Mul])


SUBGRAPHS = PIPELINE.select(only=["fold_constants", "fold_constant_subgraph"])
REFUSED = PIPELINE.select(only=["fold_refused_constants"])


def interpolated():
    """Neither gather frees the table, so neither folds by itself."""
    table = randn(40, 64)
    first, second = (ops.Gather(table, vector(tuple(range(start, start + 32)))) for start in (0, 8))
    return ops.Add(ops.Mul(first, randn(32, 1)), ops.Mul(second, randn(32, 1)))


@pytest.mark.parametrize("encoding", ["float32", "float16"])
def test_a_subgraph_folds_as_a_whole(encoding):
    result = applies(SUBGRAPHS, ops.Sub(tensor(32, 64), interpolated()), leaving=[ops.Sub], encoding=encoding)
    assert str(next(result.compute_ops()).b.storage.type.dtype) == encoding


def test_a_subgraph_folds_up_to_the_op_that_would_enlarge_the_file():
    tiled = ops.Tile(interpolated(), vector((4, 1)))
    applies(SUBGRAPHS, ops.Sub(tensor(128, 64), tiled), leaving=[ops.Tile, ops.Sub])


def test_a_subgraph_folds_up_to_an_op_without_a_formula():
    unknown = opaque("MATRIX_SET_DIAG", TensorType((32, 64)), interpolated(), randn(32))
    assert len(list(applies(SUBGRAPHS, ops.Sub(tensor(32, 64), ops.Neg(unknown))).ops())) == 3


def test_a_value_with_a_reader_outside_the_subgraph_is_kept():
    value = interpolated()
    outputs = [ops.Sub(tensor(64), ops.Mean(value, vector((0,)))), ops.Mul(tensor(64), value)]
    applies(SUBGRAPHS, outputs, leaving=[ops.Sub, ops.Mul])


def test_a_subgraph_that_enlarges_the_file_stays():
    table = ops.Sin(ops.Mul(randn(64, 1), randn(1, 64)))
    declines(SUBGRAPHS.select(only=["fold_constant_subgraph"]), ops.Sub(tensor(64, 64), table), because="file larger")


def test_what_a_target_refuses_folds_whatever_it_adds():
    table = ops.Sin(ops.Mul(randn(128, 1), randn(1, 128)))
    applies(REFUSED, ops.Sub(tensor(128, 128), table), leaving=[ops.Sub], target="gpu")
    declines(REFUSED, ops.Sub(tensor(128, 128), table), target="tflm")


def test_a_huge_result_is_not_stored():
    table = ops.Mul(randn(4100, 1), randn(1, 4100))
    declines(REFUSED, ops.Sub(tensor(1), table), because="too large to store", target="gpu")


def test_a_quantized_op_on_constants_folds_with_requantize():
    ones = Const.quantized(np.ones((1, 5, 5, 2)), Quantization.of(1 / 255, -128), INT8)
    blurred = ops.DepthwiseConv2D(ones, randn(1, 3, 3, 2), randn(2)).with_range(-8, 8)
    y = ops.Mul(tensor(1, 5, 5, 2), ops.Dequantize(blurred))
    applies(SIMPLIFY, y, leaving=[ops.Mul], requantize=True)
    declines(SIMPLIFY, y, because="quantized values would change")


@pytest.mark.parametrize("kind", [ops.Select, ops.SelectV2])
def test_a_branch_may_be_undefined_where_it_is_not_selected(kind):
    distances = np.arange(6)
    buckets = cast(ops.Mul(ops.Log(Const(distances / 2)), Const(3.0)), INT32)
    y = with_integers(kind(Const(distances < 2), vector(tuple(distances)), buckets))
    applies(SIMPLIFY, y, leaving=[ops.Add])


def test_a_branch_that_is_undefined_where_it_is_selected_stays():
    y = ops.SelectV2(Const(np.array([True, False])), randn(2), ops.Log(Const([1.0, 0.0])))
    declines(SIMPLIFY, ops.Add(tensor(2), y), because="is not finite")


def test_a_mask_keeps_its_infinity():
    mask = ops.SelectV2(Const(np.tri(3, dtype=bool)), Const(0.0), Const(-np.inf))
    applies(SIMPLIFY, ops.Softmax(ops.Add(tensor(3, 3), mask)), leaving=[ops.Add, ops.Softmax])


def test_a_selection_of_quantized_constants_folds():
    a, b = (Const.quantized(randn(4).values, Quantization.of(0.05), INT8) for _ in range(2))
    y = ops.Dequantize(ops.SelectV2(Const(np.arange(4) < 2), a, b))
    applies(SIMPLIFY, ops.Add(tensor(4), y), leaving=[ops.Add])


@pytest.mark.parametrize("function", [ops.Logistic, ops.Softmax, lambda x: ops.BatchMatMul(x, x)])
def test_a_quantized_function_of_constants_folds_with_requantize(function):
    table = Const.quantized(randn(4, 4).values / 4, Quantization.of(0.01), INT8)
    y = ops.Mul(
        tensor(4, 4), ops.Dequantize(function(table).typed(TensorType((4, 4), INT8, Quantization.of(1 / 256, -128))))
    )
    applies(SIMPLIFY, y, leaving=[ops.Mul], requantize=True)
    declines(SIMPLIFY, y, because="quantized values would change")
