"""Fused LSTMs unrolled, with their state kept."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from circlefuse import optimize, to_bytes
from circlefuse.ir import INT8, Const, Quantization
from circlefuse.ops import Add
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Settings, rewrite
from circlefuse.rules.lowering import recurrent
from circlefuse.rules.lowering.recurrent import unroll_lstm
from circlefuse.targets import target_named, without_ops
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import applies, catches, declines, randn
from circlefuse.testing.graphs import model_of
from tests.rules.lowering.lstms import lstm

WITHOUT_LSTMS = GENERIC.refusing(without_ops("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"))


def unrolled(y, **options):
    return applies(unroll_lstm, y, target=WITHOUT_LSTMS, **options)


def stays(y, because):
    declines(unroll_lstm, y, target=WITHOUT_LSTMS, because=because)


def outputs(model, inputs):
    """On XNNPACK, for each input in turn. None resets the state."""
    interpreter = Interpreter(model_content=to_bytes(model))
    interpreter.allocate_tensors()
    for x in inputs:
        if x is None:
            interpreter.reset_all_variables()
        else:
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
            interpreter.invoke()
            yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize("encoding", ["float32", "float16", "dynamic", "int8"])
def test_every_encoding_is_unrolled_and_kept(encoding):
    result = unrolled(lstm((2, 3, 8), 4, encoding, cell_clip=10.0), requantize=encoding == "int8")
    stored = {str(op.weights.storage.type.dtype) for op in result.ops() if op.kind == "FULLY_CONNECTED"}
    assert stored == {encoding.replace("dynamic", "int8")}


@pytest.mark.parametrize(
    ("shape", "options"),
    [((3, 2, 8), {"time_major": True}), ((1, 3, 8), {"cell_clip": 0.25}), ((1, 1, 8), {}), ((2, 8), {})],
)
def test_every_order_of_steps_is_unrolled(shape, options):
    unrolled(lstm(shape, 4, **options))


def test_the_state_lasts_until_it_is_reset():
    source = model_of(lstm((1, 2, 8), 4))
    x = np.random.default_rng(0).standard_normal((1, 2, 8), np.float32)
    calls = [x, x, x * 1e4, None, x]
    got = list(outputs(unrolled(source), calls))
    np.testing.assert_allclose(got, list(outputs(source, calls)), atol=1e-5)
    assert not np.allclose(got[0], got[1], atol=1e-2)
    np.testing.assert_array_equal(got[0], got[-1])


def test_loud_inputs_saturate_as_in_the_integer_kernel():
    """A gate that the input opens by 20, and the state closes by 12, is closed: the kernel counts only 8 of the 20."""

    def weights(value):
        return Const.quantized(np.full((4, 4), value / 4), Quantization.of(abs(value) / 400), INT8)

    output_gate = {4: weights(10.0), 8: weights(-16.0)}
    source = model_of(lstm((1, 4, 4), 4, "int8", extras={1: weights(10.0), 3: weights(10.0), **output_gate}))
    x = np.full((1, 4, 4), 69, np.int8)
    (want,), (got,) = outputs(source, [x]), outputs(unrolled(source, requantize=True), [x])
    assert want.min() < 32 < want.max()
    np.testing.assert_allclose(got.astype(int), want.astype(int), atol=8)


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_verification_catches_a_state_that_is_not_written(encoding, monkeypatch):
    write = recurrent._write
    monkeypatch.setattr(recurrent, "_write", lambda state, value: write(state, Const(np.zeros(value.type.shape))))
    catches(unroll_lstm, lstm((1, 2, 8), 4, encoding), target=WITHOUT_LSTMS, requantize=encoding == "int8")


def test_xnnpack_unrolls_only_what_gains_and_keeps_all_but_the_state():
    target = target_named("xnnpack")
    result = applies(PIPELINE, lstm((1, 6, 8), 16, "int8"), target=target, requantize=True)
    assert [op.kind for op in result.ops() if target.why_fallback(op)] == ["RNN"]
    declines(PIPELINE, lstm((1, 6, 8), 16, "int8"), target=target, because="quantized values would change")
    declines(PIPELINE, lstm((1, 1, 8), 16), target=target, because="no faster")


@pytest.mark.parametrize("target", ["portable", "gpu", "tflm", "ethos-u55"])
def test_other_targets_keep_the_fused_op(target):
    result = optimize(model_of(lstm((1, 2, 8), 16, "int8")), target=target, requantize=True, verify=False)
    assert not result.journal.patches


def test_a_long_sequence_is_unrolled():
    result, _ = rewrite(model_of(lstm((1, 128, 2), 2)), Settings(PIPELINE.select(only=["unroll_lstm"]), WITHOUT_LSTMS))
    assert sum(op.kind == "TANH" for op in result.ops()) == 2 * 128


def test_what_is_not_unrolled():
    stays(lstm((1, 129, 2), 2), "more than 128 steps")
    stays(lstm((1, 20, 2), 128), "a copy of its large recurrent weights")
    stays(lstm((1, -1, 8), 4), "no fixed size")
    stays(lstm((1, 2, 8), 4, extras={9: randn(4), 10: randn(4), 11: randn(4)}), "it has peepholes")
    stays(lstm((1, 2, 8), 4, fused_activation_function="RELU"), "another activation")
    first = lstm((1, 2, 8), 4)
    stays(Add(first, lstm((1, 2, 8), 4, extras={18: first.inputs[18]})), "something else reads its state")
    shifted = Const.from_raw(np.ones((4, 8), INT8.numpy), Quantization.of(0.1, 3))
    stays(lstm((1, 2, 8), 4, "dynamic", extras={1: shifted}), "one scale for each gate")
