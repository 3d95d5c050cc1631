"""A softmax of few classes."""

import numpy as np
import pytest

from circlefuse.ops import Div, Exp, ReduceMax, Softmax, Sub, Sum, Transpose, vector
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Match, rule
from circlefuse.rules.kernels.softmax import transpose_softmax
from circlefuse.runtimes.litert import BUILTIN, XNNPACK
from circlefuse.testing import applies, catches, declines, model_of, tensor
from tests.rules.expansions.support import run
from tests.rules.kernels.support import fitting

STEPS = [Transpose, ReduceMax, Sub, Exp, Sum, Div, Transpose]


@pytest.mark.parametrize("shape", [(500, 2), (-1, 500, 3), (1, 20, 64, 8)])
def test_the_steps_run_along_the_pixels(shape):
    applies(PIPELINE, Softmax(tensor(*shape)), leaving=STEPS, target="xnnpack")


@pytest.mark.parametrize(("encoding", "beta"), [("int8", 0.5), ("uint8", 1.0)])
def test_a_quantized_one_needs_requantize(encoding, beta):
    y, options = Softmax(tensor(1, 2000, 8), beta=beta), {"encoding": encoding, "target": "xnnpack"}
    assert any(isinstance(op, Transpose) for op in applies(PIPELINE, y, requantize=True, **options).ops())
    declines(fitting(transpose_softmax), y, because="quantized values would change", **options)


@pytest.mark.parametrize("runtime", [BUILTIN, XNNPACK])
def test_large_and_masked_logits_keep_their_probabilities(runtime):
    rows = [[1e7, 1e7 + 1], [-np.inf, 3], [0, -1e30], [3e38, -3e38], [0, 0], [-30, 30]]
    x = np.tile(np.float32(rows), (100, 1))
    source = model_of(Softmax(tensor(*x.shape)))
    result = applies(fitting(transpose_softmax), source, target="xnnpack")
    np.testing.assert_allclose(run(result, x, runtime), run(source, x), rtol=1e-5, atol=1e-7)


def test_many_classes_and_short_rows_stay():
    declines(fitting(transpose_softmax), Softmax(tensor(500, 21)), target="xnnpack")
    declines(fitting(transpose_softmax), Softmax(tensor(500, 1, 4)), target="xnnpack", because="not clearly faster")


@pytest.mark.parametrize("encoding", ["int8", "uint8"])
def test_a_quantized_softmax_of_under_five_classes_stays(encoding):
    options = {"encoding": encoding, "requantize": True, "target": "xnnpack"}
    declines(PIPELINE, Softmax(tensor(1, 5000, 4)), because="as fast on so few classes", **options)
    applies(fitting(transpose_softmax), Softmax(tensor(1, 5000, 5)), **options)


def test_a_quantized_softmax_that_cannot_be_transposed_stays_on_its_faster_builtin_kernel():
    y = Softmax(tensor(5000, 1, 4))
    declines(PIPELINE, y, encoding="int8", requantize=True, target="xnnpack", because="no faster")


def test_a_sum_over_the_pixels_would_be_caught():
    @rule
    def wrong(op: Softmax, m: Match):
        back = transpose_softmax.function(op, m)
        return Transpose(Div(back.x.a, Sum(back.x.a, vector((1,)), keep_dims=True)), vector((1, 0)))

    catches(wrong, Softmax(tensor(500, 2)), target="xnnpack")
