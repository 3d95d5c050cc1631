"""Slices moved in front of the layers whose results they drop."""

import pytest

from circlefuse import ops
from circlefuse.ir import INT8, Quantization
from circlefuse.ops import Add, Conv2D, FullyConnected, Mean, Mul, Reshape, Slice, Sub, Transpose, vector
from circlefuse.ops.slicing import strided_slice
from circlefuse.rewrite import Match, rule
from circlefuse.rules.lowering.early_slices import hoist_slice
from circlefuse.testing import ENCODINGS, applies, catches, declines, randn, tensor
from tests.rules.lowering.support import NOT_HYBRID, RELU, conv, image


def dense(x, units=16, **options):
    return FullyConnected(x, randn(units, x.type.shape[-1]), randn(units), keep_num_dims=True, **options)


def part(x, axis, start, count):
    at = [index == axis for index in range(x.type.rank)]
    return Slice(x, vector(tuple(start * is_cut for is_cut in at)), vector(tuple(count if c else -1 for c in at)))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_block_computes_only_the_rows_that_are_read(encoding):
    x = tensor(2, 12, 16)
    y = Add(dense(dense(x, 32, activation=RELU)), x)
    applies(hoist_slice, part(y, 1, 3, 2), leaving=[Slice, FullyConnected, FullyConnected, Add], encoding=encoding)


def test_the_first_token_is_picked_before_a_norm_in_a_dynamic_batch():
    x = tensor(-1, 12, 16)
    y = dense(Mul(Sub(x, Mean(x, vector((2,)), keep_dims=True)), randn(12, 16)))
    model = applies(hoist_slice, strided_slice(y, [slice(None), 0, slice(None)]))
    assert {op.type.shape[1] for op in list(model.compute_ops())[:-1]} == {1}


def test_rows_are_followed_through_a_layer_that_flattens():
    y = ops.reshape(FullyConnected(tensor(1, 12, 16), randn(16, 16)), (1, 12, 16))
    applies(hoist_slice, part(y, 1, 0, 2), leaving=[Slice, FullyConnected, Reshape])


@pytest.mark.parametrize("encoding", NOT_HYBRID)
def test_a_slice_of_channels_goes_into_the_weights(encoding):
    y = Transpose(conv(image(), 16, 3, activation=RELU), vector((0, 1, 3, 2)))
    applies(hoist_slice, part(y, 2, 5, 4), leaving=[Conv2D, Transpose], encoding=encoding)


def test_it_stops_at_a_wider_window_and_at_another_reader():
    applies(hoist_slice, part(conv(conv(image(), 16, 3), 16), 1, 2, 2), leaving=[Conv2D, Slice, Conv2D])
    x = dense(tensor(1, 12, 16))
    applies(hoist_slice, [part(dense(x), 1, 0, 1), x], leaving=[FullyConnected, Slice, FullyConnected])


def test_rows_that_depend_on_the_others_stay():
    x = dense(tensor(1, 12, 16))
    declines(hoist_slice, part(Sub(x, Mean(x, vector((1,)), keep_dims=True)), 1, 0, 1))
    declines(hoist_slice, part(ops.Softmax(x), 2, 0, 4))
    rows = tensor(12, 16)
    declines(hoist_slice, part(FullyConnected(rows, rows), 0, 0, 1))
    declines(hoist_slice, part(conv(image(), 16, stride=(2, 2)), 1, 0, 1))
    declines(hoist_slice, part(conv(image(), 16), 1, 0, 1), encoding="dynamic")


def test_a_slice_that_keeps_most_rows_stays():
    declines(hoist_slice, part(dense(tensor(1, 12, 16)), 1, 1, 11))


def test_a_slice_moved_past_a_softmax_of_its_axis_is_caught():
    @rule
    def wrong(op: Slice, m: Match):
        return ops.Softmax(op.with_inputs([m.absorb(op.x, ops.Softmax).x, op.begin, op.size]))

    catches(wrong, part(ops.Softmax(tensor(1, 12, 16)), 2, 0, 4))


def test_a_slice_that_would_leave_a_quantize_with_leftovers_needs_requantize():
    x = dense(tensor(1, 16, 8, dtype=INT8, quant=Quantization.of(0.1)), 12).with_range(-9, 9)
    y = ops.Quantize(x).typed(x.type.with_quant(Quantization.of(0.03)))
    applies(hoist_slice, part(y, 1, 0, 4))
    declines(hoist_slice, part(y, 1, 0, 3), because="quantized values would change")
