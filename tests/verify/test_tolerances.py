"""What is allowed, which side is blamed, and what is said."""

from dataclasses import replace

import numpy as np
import pytest

from circlefuse import LimitError, VerificationError, ops, optimize
from circlefuse.ir import INT8, INT32, INT64, Const, Quantization, TensorType
from circlefuse.ir.encoding import weight_quantization
from circlefuse.limits import exceeded
from circlefuse.ops import Add, DepthwiseConv2D, FullyConnected, Mul, Relu, Softmax, Tanh
from circlefuse.report.verification import render_verification
from circlefuse.rewrite import Match, rule
from circlefuse.runtimes.litert import BUILTIN, XNNPACK
from circlefuse.runtimes.runnable import Runnable
from circlefuse.testing import declines, model_of, positive, randn, reseed, tensor
from circlefuse.verify import baseline
from circlefuse.verify.tolerance import CAP, HALF_WEIGHTS, REQUANTIZED
from circlefuse.verify.trials import Trial, judge
from tests.verify.support import compare


def shown(verification):
    return "\n".join(map(str, render_verification(verification.to_data())))


def int8(values, axis=None):
    return Const.quantized(values, weight_quantization(values, INT8, axis), INT8)


def test_the_zero_point_does_not_hide_reversed_classes():
    x, weights = tensor(1, 16, dtype=INT8, quant=Quantization.of(0.02)), randn(1000, 16).values / 2

    def classifier(weights):
        logits = FullyConnected(x, int8(weights)).typed(TensorType((1, 1000), INT8, Quantization.of(0.1)))
        return Softmax(logits).typed(TensorType((1, 1000), INT8, Quantization.of(1 / 256, -128)))

    assert compare(classifier(weights), classifier(weights[::-1]), requantize=True).status == "failed"


def test_outputs_of_one_step_prove_nothing_when_a_step_is_allowed():
    y = tensor(8, dtype=INT8, quant=Quantization.of(1 / 256, -128))
    scores = [np.eye(8, dtype=np.int8)[index] + np.int8(-128) for index in (0, 1)]
    check = judge(Trial("", []), BUILTIN, {y: scores}, {y: [each[::-1] for each in scores]}, REQUANTIZED)
    assert (check.status, "few steps" in check.detail) == ("inconclusive", True)


@pytest.mark.parametrize("seed", range(12))
def test_one_output_unit_near_zero_raises_no_alarm(seed):
    reseed(seed)
    hidden = Relu(FullyConnected(tensor(1, 16), randn(64, 16), randn(64)))
    source = model_of(FullyConnected(Add(Mul(hidden, positive(64)), randn(64)), randn(1, 64), randn(1)), "float16")
    assert optimize(source).journal.patches


@pytest.mark.parametrize(
    ("error", "noise", "status"),
    [
        (0.005, 0.5, "passed"),
        (0.05, 0.02, "passed"),
        (0.05, 0.01, "failed"),
        (0.3, 0.16, "inconclusive"),
        (2, 0.16, "failed"),
    ],
)
def test_noise_widens_the_limit_only_up_to_the_cap(error, noise, status):
    y, values = tensor(4), [np.full(4, 1.0), np.full(4, -1.0)]

    def times(factor):
        return {y: [value * factor for value in values]}

    check = judge(Trial("", []), BUILTIN, times(1), times(1 + error), HALF_WEIGHTS, lambda: [times(1 + noise)])
    assert (check.status, check.error) == (status, pytest.approx(error))
    assert check.allowed <= CAP


@pytest.mark.parametrize("noise", [0.03, 0.5])
def test_a_noisy_output_excuses_no_other(noise):
    noisy, calm, values = tensor(4), tensor(4), [np.full(4, 1.0), np.full(4, -1.0)]

    def off_by(*errors):
        return {y: [value * (1 + error) for value in values] for y, error in zip((noisy, calm), errors, strict=True)}

    check = judge(Trial("", []), BUILTIN, off_by(0, 0), off_by(noise, 0.02), HALF_WEIGHTS, lambda: [off_by(noise, 0)])
    assert (check.status, check.error) == ("failed", pytest.approx(0.02))


def test_no_more_noise_is_measured_than_explains_the_error():
    y, values = tensor(4), [np.full(4, 1.0), np.full(4, -1.0)]
    close = {y: [value * 1.02 for value in values]}
    alternatives = iter([close, close])
    assert judge(Trial("", []), BUILTIN, {y: values}, close, HALF_WEIGHTS, lambda: alternatives).status == "passed"
    assert len(list(alternatives)) == 1


@pytest.mark.parametrize("mask", [-1e9, -1e30])
def test_a_mask_in_an_output_hides_no_error_beside_it(mask):
    x, masks = tensor(1, 4), Const([0, 0, 0, mask])
    assert compare(Add(Tanh(x), masks), Add(ops.Sin(x), masks)).status == "failed"


def test_large_outputs_keep_their_size():
    x, weights = tensor(8, 64), randn(64, 64).values * 1e12
    a, b = Mul(FullyConnected(x, Const(weights)), Const(3.0)), FullyConnected(x, Const(weights * 3))
    assert compare(a, b).status == "passed"


@pytest.mark.parametrize(("dtype", "first"), [(INT32, 50_000), (INT64, 2**60)])
def test_large_ids_that_are_off_by_one_are_wrong(dtype, first):
    x = tensor(1, 8, dtype=dtype)
    a, b = (Add(x, Const.from_raw(np.array([offset], dtype.numpy))) for offset in (first, first + 1))
    assert (compare(a, a).status, compare(a, b).status) == ("passed", "failed")


def test_a_wrong_requantization_does_not_hide_behind_nan_in_the_real_result():
    @rule
    def lose_sqrt(op: ops.Quantize, m: Match):
        return ops.Quantize(m.absorb(op.x, ops.Sqrt).x).typed(op.type)

    source = model_of(ops.Quantize(ops.Sqrt(tensor(4, 64))).typed(TensorType((4, 64), INT8, Quantization.of(0.02))))
    declines(lose_sqrt, source, because="steps from the real-valued result", requantize=True)


def test_rewrites_are_run_one_by_one_where_the_model_is_too_noisy():
    y = Mul(FullyConnected(tensor(8, 32), randn(32, 32), randn(32)), randn(32))
    verification = optimize(model_of(ops.Sin(Mul(Tanh(y), Const(1e7))))).verification
    assert {check.status for check in verification.model} == {"inconclusive"}
    assert (verification.status, verification.scope) == ("passed", "rewrites")
    assert "not verified as a whole" in shown(verification)


@pytest.mark.parametrize("encoding", ["float16", "dynamic", "weight-only"])
def test_one_changed_bias_shows_beside_narrow_weights(encoding):
    x, weights, bias = tensor(4, 64), randn(64, 64), np.ones(64)
    a, b = (model_of(FullyConnected(x, weights, Const(each)), encoding) for each in (bias, bias + np.eye(64)[0] / 8))
    assert compare(a, b).status == "failed"


def test_a_small_mistake_of_a_rule_does_not_hide_in_the_noise_of_a_hybrid_kernel():
    @rule
    def fold_carelessly(op: Mul, m: Match):
        dense = m.absorb(op.inputs[0], FullyConnected)
        return replace(dense, weights=dense.weights.scaled(op.inputs[1].values * 1.002, 0))

    source = model_of(Mul(FullyConnected(tensor(4, 64), randn(64, 64)), positive(64)), "dynamic")
    with pytest.raises(VerificationError, match=r"fold_carelessly.* is wrong on float32 copies"):
        optimize(source, rules=[fold_carelessly], only=["fold_carelessly"])


def test_a_kernel_that_is_wrong_on_the_source_is_told_and_no_rewrite_is_blamed():
    """LiteRT's hybrid depthwise kernel reads a scale for each channel, even where there is only one."""
    source = model_of(DepthwiseConv2D(tensor(1, 10, 10, 32), int8(randn(1, 3, 3, 32).values), randn(32)))
    result = optimize(source, target="xnnpack", requantize=True)
    assert result.journal.patches
    assert result.verification.model[0].status == "passed"
    assert "source is at risk" in shown(result.verification)
    assert "source is at risk" in result.html()


def test_the_risk_is_told_when_the_op_stays_and_later_ops_bound_its_garbage():
    y = DepthwiseConv2D(tensor(1, 10, 10, 32), int8(randn(1, 3, 3, 32).values), randn(32))
    result = optimize(model_of(Add(ops.Logistic(Mul(y, Const(0.5))), Const(2.0))))
    assert result.journal.patches
    assert "DEPTHWISE_CONV_2D" in result.verification.warnings[0]


def test_a_sound_hybrid_model_is_not_said_to_be_at_risk():
    y = DepthwiseConv2D(tensor(1, 10, 10, 32), randn(1, 3, 3, 32), randn(32))
    noisy = model_of(ops.Sin(Mul(y, Const(30.0))), "dynamic")
    assert compare(noisy, noisy).warnings == []


def test_a_wrong_result_of_such_a_source_still_fails():
    x, weights, bias = tensor(1, 10, 10, 32), int8(randn(1, 3, 3, 32).values), randn(32)
    wrong = DepthwiseConv2D(x, Const(-weights.rounded_values), bias)
    assert compare(DepthwiseConv2D(x, weights, bias), wrong).status == "failed"


def foldable():
    return model_of(Mul(FullyConnected(tensor(4, 8), randn(8, 8), randn(8)), randn(8)))


def too_slow_on(monkeypatch, slow):
    run, attempts = Runnable.run, []

    def limited_run(runnable, runtime, calls):
        if runtime is slow:
            attempts.append(runtime)
            raise exceeded("time", "a run of the model took too much time")
        return run(runnable, runtime, calls)

    monkeypatch.setattr(Runnable, "run", limited_run)
    return attempts


def test_slow_builtin_kernels_are_left_out_and_cost_the_limit_once(monkeypatch):
    attempts = too_slow_on(monkeypatch, BUILTIN)
    verification = optimize(foldable()).verification
    builtin, xnnpack = verification.model
    assert (verification.status, builtin.status, len(attempts)) == ("passed", "inconclusive", 1)
    assert "left out" in builtin.detail
    assert "0..255" in xnnpack.probes


def test_a_larger_size_that_passes_a_limit_costs_no_other_check(monkeypatch):
    run = Runnable.run

    def limited_run(runnable, runtime, calls):
        if len(calls[0].inputs["0"]) > 1:
            raise exceeded("memory", "a run of the model took too much memory")
        return run(runnable, runtime, calls)

    monkeypatch.setattr(Runnable, "run", limited_run)
    model = Tanh(tensor(-1, 4))
    assert [check.status for check in compare(model, model).model] == ["passed", "passed", "inconclusive"]


def test_a_model_too_slow_for_the_fastest_kernels_is_past_the_limit(monkeypatch):
    too_slow_on(monkeypatch, XNNPACK)
    with pytest.raises(LimitError, match="--limit time="):
        optimize(foldable())


def test_probes_that_do_not_fit_the_time_are_said_to_be_left_out(monkeypatch):
    monkeypatch.setattr(baseline, "_FURTHER_SHARE", 0)
    assert "only N(0,1) fits the time" in shown(optimize(foldable()).verification)


def test_the_error_stands_beside_what_was_allowed():
    result = optimize(foldable())
    check = result.report()["verification"]["model"][0]
    assert 0 < check["error"] < check["allowed"] == 8e-5
    assert "8e-05 is allowed" in shown(result.verification)
    assert "8e-05 is allowed" in result.html()
    assert (result.verification.scope, "bit-exact" in shown(result.verification)) == ("model", False)


def test_a_requantized_result_is_said_not_to_be_bit_exact(testdata):
    result = optimize(testdata / "convnet_int8.tflite", requantize=True)
    assert result.report()["verification"]["requantized"]
    assert "Not bit-exact" in shown(result.verification)
    assert "Not bit-exact" in result.html()
