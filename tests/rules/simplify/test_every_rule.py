"""Each rule of the simplifier: where it applies, and that a mistake in it is caught."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytest

from circlefuse import ops
from circlefuse.ir import BOOL, INT8, INT32, INT64, UINT8, Const, Quantization, TensorType, require
from circlefuse.ops import reshape, vector
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import ENCODINGS, applies, catches, declines, positive, randn, tensor
from tests.rules.simplify.support import (
    COARSE,
    RULES,
    AnyRewrite,
    cast,
    dense,
    image,
    int8,
    negated,
    pieces,
    quantized,
    reshaped_to,
    rows,
    sharing,
    size_of,
    zeros,
)

# For each rule, an expression that it rewrites, and the ops that are then left.
CASES = {
    "fold_constants": (lambda: ops.Mul(tensor(4, 3), ops.Transpose(randn(3, 4), vector((1, 0)))), [ops.Mul]),
    "fold_selected_elements": (
        lambda: ops.Mul(tensor(4), ops.SelectV2(Const(np.arange(4) > 0), ops.Log(Const(np.arange(4.0))), randn(4))),
        [ops.Mul],
    ),
    "fold_shape": (lambda: ops.Add(tensor(4, dtype=INT32), ops.ShapeOf(image())), [ops.Add]),
    "fold_reshape_shape": (
        lambda: sharing(lambda x: reshaped_to(x, size_of(x, 0), Const(-1), Const(2)), image(-1)),
        [ops.Reshape],
    ),
    "remove_identity": (lambda: ops.Tanh(ops.MaxPool2D(image(), (1, 1))), [ops.Tanh]),
    "remove_neutral_operand": (lambda: ops.Tanh(ops.Add(zeros(6, 2), image())), [ops.Tanh]),
    "remove_select": (lambda: ops.Tanh(ops.SelectV2(Const(np.array(False)), randn(2), image())), [ops.Tanh]),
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
    "remove_identity", "simplify_reshape", "slice_to_reshape",
    "merge_reshapes", "absorb_reshape", "remove_reshapes", "merge_slices", "slices_to_split",
    "split_to_slice", "reshape_before_split",
]  # fmt: skip


def backwards(value):
    """The same elements, reversed within each step along any dynamic axis."""
    flat = ops.Gather(reshape(value, (-1, value.type.size)), vector(tuple(range(value.type.size))[::-1]), 1)
    return reshape(flat, value.type.shape)


def test_every_rule_has_a_case():
    assert CASES.keys() == RULES.keys()


@pytest.mark.parametrize("name", CASES)
def test_a_rule_applies(name):
    make, left = CASES[name]
    target = AnyRewrite() if name == "gather_to_slice" else GENERIC
    applies(RULES[name], make(), leaving=left, requantize=name in REQUANTIZING, target=target)


@pytest.mark.parametrize("encoding", ENCODINGS[1:])
@pytest.mark.parametrize("name", IN_EVERY_ENCODING)
def test_a_rule_applies_in_every_encoding_without_requantizing(name, encoding):
    make, left = CASES[name]
    applies(RULES[name], make(), leaving=left, encoding=encoding)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_that_misplaces_elements_is_caught(name):
    def wrong(op, m):
        require(m.root._wire is not None)
        results = RULES[name].function(op, m)
        results = results if isinstance(results, Mapping) else {m.root.outputs[0]: results}
        return {tensor: backwards(value) for tensor, value in results.items()}

    catches(
        replace(RULES[name], function=wrong), CASES[name][0](), requantize=name in REQUANTIZING, target=AnyRewrite()
    )


@pytest.mark.parametrize("name", REQUANTIZING)
def test_dropping_a_rounding_step_needs_requantize(name):
    declines(RULES[name], CASES[name][0](), because="quantized values would change")
