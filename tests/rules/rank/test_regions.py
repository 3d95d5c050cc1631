"""Ops of rank 5 and more, rebuilt at rank 4."""

from itertools import permutations

import numpy as np
import pytest

from circlefuse import ops
from circlefuse.ir import INT32, Const, Opaque
from circlefuse.ops import Add, BatchMatMul, Mul, Reshape, Transpose, reshape, strided_slice, vector
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rules.rank.merging import has_high_rank
from circlefuse.rules.rank.regions import lower_rank
from circlefuse.rules.rank.transposition import Transposition
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import applies, declines, randn, tensor

RANK_4 = GENERIC.refusing(lambda op: "its rank is too high" if has_high_rank(op) else None)
ALL = slice(None)


def high(*shape, **options):
    """An input, reshaped to this shape."""
    return reshape(tensor(1, int(np.prod(shape)), **options), shape)


def flat(y):
    return reshape(y, (1, y.type.size))


def lowered(y, rules=lower_rank, **options):
    outputs = [flat(y.result(i)) for i in range(len(y.types))] if len(y.types) > 1 else flat(y)
    result = applies(rules, outputs, target=RANK_4, **options)
    assert not any(map(has_high_rank, result.compute_ops()))
    return result


def count(model, kind):
    return sum(isinstance(op, kind) for op in model.ops())


def amounts(*pairs):
    return Const(np.int32(pairs))


MOVES = {
    "window partition": lambda: Transpose(high(1, 2, 3, 2, 3, 4), vector((0, 1, 3, 2, 4, 5))),
    "qkv": lambda: Transpose(high(2, 5, 3, 2, 4), vector((2, 0, 3, 1, 4))),
    "reversed axes": lambda: Transpose(high(2, 3, 2, 3, 2, 3), vector((5, 4, 3, 2, 1, 0))),
    "broadcast": lambda: ops.BroadcastTo(high(2, 2, 1, 3, 4), vector((2, 2, 3, 3, 4))),
    "broadcast to more axes": lambda: ops.BroadcastTo(tensor(3, 1, 4), vector((2, 2, 3, 2, 4))),
    "tile of two axes": lambda: ops.Tile(high(2, 3, 1, 3, 2, 4), vector((1, 1, 2, 1, 3, 1))),
    "pack": lambda: ops.Pack((tensor(2, 3, 4, 2), tensor(2, 3, 4, 2)), -1),
    "unpack": lambda: ops.Unpack(high(2, 3, 3, 2, 4), 3, 2),
    "concatenation": lambda: ops.Concatenation((high(2, 3, 1, 2, 4), high(2, 3, 2, 2, 4)), 2),
    "split": lambda: ops.Split(Const(4), high(2, 3, 2, 2, 4), 2),
    "slice": lambda: ops.Slice(high(1, 3, 4, 4, 6), vector((0, 0, 0, 0, 2)), vector((1, 3, 4, 4, 2))),
    "shrinking slice": lambda: strided_slice(high(3, 2, 2, 3, 4), [1, ALL, ALL, ALL, ALL]),
    "strides apart": lambda: strided_slice(high(2, 4, 2, 4, 2), [ALL, slice(1, 4, 2), ALL, slice(3, 0, -1), ALL]),
    "gather by constant pairs": lambda: ops.GatherNd(tensor(3, 3, 4), Const(np.arange(48).reshape(2, 3, 2, 2, 2) % 3)),
    "gather of blocks": lambda: ops.GatherNd(high(3, 3, 2, 2, 2), amounts((2, 0), (0, 1), (2, 2))),
    "gather": lambda: ops.Gather(high(2, 3, 4, 2, 2), vector((3, 0, 0)), -3),
    "gather by matrix": lambda: ops.Gather(tensor(2, 4, 3, 2), Const(np.int32([[3, 0], [1, 1]])), 1),
    "pads apart": lambda: ops.Pad(high(2, 3, 2, 3, 2), amounts((0, 0), (1, 0), (0, 0), (2, 1), (0, 0))),
}
ARITHMETIC = {
    "window mask": lambda: ops.Softmax(Add(high(2, 4, 2, 3, 3), randn(1, 4, 1, 3, 3))),
    "scalar": lambda: Mul(high(2, 3, 2, 3, 2), Const(0.5), ops.Activation.RELU),
    "lower rank": lambda: ops.Sub(high(2, 3, 2, 3, 4), tensor(3, 1)),
    "alternating broadcast": lambda: Add(high(2, 1, 2, 1, 2), high(1, 3, 1, 3, 1)),
    "group mean": lambda: ops.Sub(x := high(2, 3, 3, 2, 4), ops.Mean(x, vector((1, 2, 4)), keep_dims=True)),
    "maximum apart": lambda: ops.ReduceMax(high(2, 3, 2, 3, 2), vector((1, 3))),
    "sum": lambda: ops.Sum(high(2, 3, 2, 3, 4), vector((-2,))),
    "dense": lambda: ops.FullyConnected(high(1, 2, 2, 3, 3, 4), randn(5, 4), randn(5), keep_num_dims=True),
    "dense on rows": lambda: ops.FullyConnected(high(1, 2, 2, 3, 4), randn(5, 4), randn(5)),
    "product": lambda: BatchMatMul(high(2, 3, 2, 3, 4), high(2, 3, 2, 5, 4), adj_y=True),
    "grouped queries": lambda: BatchMatMul(high(2, 2, 3, 3, 4), high(2, 2, 1, 4, 5)),
    "product with a lower rank": lambda: BatchMatMul(high(2, 2, 3, 4, 3), tensor(3, 4, 5), adj_x=True),
}


@pytest.mark.parametrize("encoding", ["float32", "int8"])
@pytest.mark.parametrize("name", MOVES)
def test_moves_are_lowered_exactly(name, encoding):
    lowered(MOVES[name](), encoding=encoding)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_is_lowered(name):
    lowered(ARITHMETIC[name]())


def test_quantized_arithmetic_keeps_its_parameters():
    lowered(ARITHMETIC["window mask"](), encoding="int8")


def test_a_quantized_mean_may_round_otherwise():
    y = flat(ARITHMETIC["group mean"]())
    declines(lower_rank, y, because="quantiz", encoding="int8", target=RANK_4)


def test_integers_are_not_averaged_in_two_steps():
    mean = ops.Mean(high(2, 3, 2, 3, 2, dtype=INT32), vector((1, 3)))
    assert count(lowered(mean), ops.Mean) == 1


@pytest.mark.parametrize("keep_dims", [False, True])
def test_nor_are_quantized_numbers(keep_dims):
    mean = ops.Mean(high(3, 4, 3, 4, 2, 2), vector((1, 3)), keep_dims)
    assert count(lowered(mean, encoding="int8", requantize=True), ops.Mean) == 1


@pytest.mark.parametrize(("name", "transposes"), [("window partition", 1), ("qkv", 2)])
def test_a_transpose_takes_few_steps(name, transposes):
    assert count(lowered(MOVES[name]()), Transpose) == transposes


def test_the_steps_of_every_transpose_add_up_to_it():
    x = np.arange(72).reshape(2, 3, 1, 2, 3, 2)
    for permutation in permutations(range(x.ndim)):
        y = x
        for step in Transposition(x.shape, permutation).steps():
            assert len(step.shape) <= 4
            y = y.reshape(step.shape).transpose(step.permutation)
        assert np.array_equal(y.ravel(), x.transpose(permutation).ravel())


def test_grouped_queries_share_their_keys_without_a_broadcast():
    [product] = [op for op in lowered(ARITHMETIC["grouped queries"]()).ops() if isinstance(op, BatchMatMul)]
    assert product.a.type.shape[:2] == product.b.type.shape[:2]


def test_a_detector_decodes_its_boxes_at_rank_4():
    y = ops.Logistic(Transpose(reshape(tensor(1, 4, 4, 18), (1, 4, 4, 3, 6)), vector((0, 3, 1, 2, 4))))
    centres, sizes, scores = (strided_slice(y, [ALL] * 4 + [slice(i, i + 2)]) for i in (0, 2, 4))
    centres, sizes = Mul(Add(centres, randn(1, 1, 4, 4, 2)), Const(8.0)), Mul(Mul(sizes, sizes), randn(1, 3, 1, 1, 2))
    result = applies(PIPELINE, reshape(ops.Concatenation((centres, sizes, scores), 4), (1, 48, 6)), target=RANK_4)
    assert not any(map(has_high_rank, result.ops()))
    assert count(result, Reshape) <= 2


def test_a_dynamic_batch_stays_dynamic():
    windows = Transpose(reshape(tensor(-1, 4, 4, 2), (-1, 2, 2, 2, 2, 2)), vector((0, 1, 3, 2, 4, 5)))
    result = applies(lower_rank, reshape(Add(windows, randn(2)), (-1, 16, 2)), target=RANK_4)
    assert not any(map(has_high_rank, result.ops()))


def test_inputs_and_outputs_keep_their_rank():
    y = ops.Tanh(Add(ops.Tanh(tensor(2, 2, 2, 2, 2)), randn(2)))
    applies(lower_rank, y, leaving=[Reshape, ops.Tanh, Add, ops.Tanh, Reshape], target=RANK_4)


def test_an_unknown_op_splits_the_region():
    x = ops.Tanh(high(2, 2, 2, 2, 2))
    unknown = Opaque((x,), "ZEROS_LIKE").typed(x.type)
    result = applies(lower_rank, flat(Add(ops.Exp(unknown), x)), target=RANK_4)
    assert {op.kind for op in result.ops() if has_high_rank(op)} == {"RESHAPE", "ZEROS_LIKE"}


def test_a_target_that_takes_the_rank_keeps_one_transpose():
    declines(lower_rank, flat(MOVES["qkv"]()), because="no faster")
