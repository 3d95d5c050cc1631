"""The default result runs wherever its source ran."""

import json
import math
import os
from dataclasses import replace

import numpy as np
import pytest

from circlefuse import Accelerator, compare, explain, ops, optimize, save
from circlefuse.ir import INT8, INT16, INT32, Blob, Const, Metadata, Quantization, TensorType
from circlefuse.ir.build import build_graph
from circlefuse.ops import Add, BatchMatMul, FullyConnected, Mul, Slice, Sub, Tanh, Transpose, reshape, vector
from circlefuse.targets import TARGETS
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import model_of, randn, tensor

needs_gpu = pytest.mark.skipif(
    not {"VK_ICD_FILENAMES", "CIRCLEFUSE_TEST_ALL"} & os.environ.keys(), reason="no Vulkan driver is named"
)
GPU = Accelerator("gpu", {"precision": "float32"})


def dense(x, units=8, **options):
    return FullyConnected(x, randn(units, x.type.shape[-1]), randn(units), **options)


def merged_heads():
    return dense(reshape(Tanh(tensor(1, 6, 2, 4)), (6, 8)))


def flattened_from_channels_first():
    return dense(reshape(Transpose(Tanh(tensor(1, 3, 3, 4)), vector((0, 3, 1, 2))), (1, 36)))


def scores():
    return BatchMatMul(tensor(1, 6, 4), Transpose(tensor(1, 6, 4), vector((0, 2, 1))))


def difference_of_duplicates():
    x = tensor(1, 4, 4, 4)
    return Tanh(Sub(Tanh(x), Tanh(x)))


def halves():
    x = Tanh(tensor(1, 4, 4, 8))
    return Mul(*(Slice(x, vector((0, 0, 0, start)), vector((1, 4, 4, 4))) for start in (0, 4)))


def slopes_by_row():
    x = tensor(1, 4, 5, 3)
    return Sub(ops.Relu(x), Mul(ops.Relu(ops.Neg(x)), randn(4, 1, 1)))


def unit_clamp():
    return ops.Minimum(ops.Maximum(tensor(1, 8), Const(-1.0)), Const(1.0))


def tanh_gelu():
    x = tensor(1, 8)
    cubic = Mul(Add(x, Mul(Mul(Mul(x, x), x), Const(0.044715))), Const(math.sqrt(2 / math.pi)))
    return Mul(x, Mul(Add(Tanh(cubic), Const(1.0)), Const(0.5)))


def erf_gelu():
    x = tensor(1, 8)
    return Mul(x, Mul(Add(ops.Erf(Mul(x, Const(math.sqrt(0.5)))), Const(1.0)), Const(0.5)))


def product_with_a_row():
    """Without the reshape, the operands' ranks are 3 and 2."""
    return Mul(tensor(1, 4, 8), reshape(tensor(4, 8), (1, 4, 8)))


def squeezed_batch():
    return ops.Squeeze(Tanh(tensor(1, 4, 8)), (0,))


def widened_int16_conv():
    x = tensor(1, 6, 6, 4, dtype=INT16, quant=Quantization.of(1e-3))
    weights = Const.quantized(randn(8, 1, 1, 4).values, Quantization.of(0.0123), INT8)
    bias = Const.quantized(randn(8).values, Quantization.of(1.23e-5), INT32)
    y = ops.Conv2D(x, weights, bias).typed(TensorType((1, 6, 6, 8), INT16, Quantization.of(3.1e-3)))
    return ops.Pad(y, Const(np.int32([[0, 0], [0, 0], [0, 0], [0, 1]])))


def steep_leak():
    x = tensor(1, 4, 4, 4)
    return Sub(ops.Relu(x), Mul(ops.Relu(ops.Neg(x)), Const(1.5)))


def pointwise_groups():
    return ops.Conv2D(tensor(1, 4, 4, 4), randn(8, 1, 1, 1), randn(8))


def tokens_as_rows():
    weights = Const.quantized(np.sign(randn(8, 8).values), Quantization.of(1 / 127), INT8)
    return FullyConnected(reshape(Tanh(tensor(1, 6, 8)), (6, 8)), weights, randn(8))


def scaled_output():
    y = Mul(Tanh(tensor(1, 4, 4, 2)), randn(2))
    return [y, Add(Mul(y, randn(2)), randn(2))]


def half_of_a_dynamic_batch():
    return Tanh(ops.Split(Const(np.int32(1)), tensor(-1, 4, 3, 2), 2).result(0))


# A model, the rule that would make it less portable, and why.
HAZARDS = {
    merged_heads: ("skip_reshape", "miscomputes this FULLY_CONNECTED, since it flattens"),
    flattened_from_channels_first: ("skip_reshape", "miscomputes this FULLY_CONNECTED, since it flattens"),
    tokens_as_rows: ("skip_reshape", "miscomputes this FULLY_CONNECTED, since it has integer weights"),
    steep_leak: ("fuse_prelu", "miscomputes this LEAKY_RELU"),
    pointwise_groups: ("grouped_conv_to_depthwise", "miscomputes this DEPTHWISE_CONV_2D"),
    scaled_output: ("mul_add_to_depthwise", "would fold the output"),
    half_of_a_dynamic_batch: ("split_to_slice", "fails on this SLICE"),
    scores: ("absorb_transpose_before_matmul", "miscomputes this BATCH_MATMUL"),
    difference_of_duplicates: ("merge_duplicates", "refuses this SUB"),
    halves: ("slices_to_split", "OpenGL fails on this SPLIT"),
    slopes_by_row: ("fuse_prelu", "refuses this PRELU"),
    unit_clamp: ("merge_clamps", "TFLite Micro runs the source, and fails on this RELU_N1_TO_1"),
    tanh_gelu: ("fuse_gelu", "approximates this GELU"),
    product_with_a_row: ("skip_reshape", "refuses this MUL"),
    squeezed_batch: ("simplify_reshape", "OpenGL fails on this RESHAPE"),
    widened_int16_conv: ("widen_conv_for_pad", "needs LiteRT 2.15, and the source runs on 2.5"),
}


def applied(subject, **options):
    return {patch.rule for patch in optimize(model_of(subject), verify=False, **options).journal.patches}


def kinds(result):
    return [op.kind for op in result.model.compute_ops()]


@pytest.mark.parametrize("build", HAZARDS)
def test_a_form_that_some_back_end_would_not_take_is_declined(build):
    rule, reason = HAZARDS[build]
    assert rule in applied(build(), target=GENERIC)
    assert rule not in applied(build())
    assert any(entry.rule == rule and reason in entry.reason for entry in explain(model_of(build())))


def test_explain_names_a_target_that_takes_the_form():
    [declined] = explain(model_of(merged_heads()), only=["skip_reshape"])
    assert declined.flag == "--target tflm"


@pytest.mark.parametrize("build", [merged_heads, scores])
def test_xnnpack_makes_nothing_that_a_gpu_miscomputes(build):
    rule, _ = HAZARDS[build]
    ungated = replace(TARGETS["xnnpack"], gates=GENERIC.gates, gpu_faults=())
    assert rule in applied(build(), target=ungated) - applied(build(), target="xnnpack")


def test_xnnpack_makes_what_a_gpu_only_refuses():
    assert "merge_duplicates" in applied(difference_of_duplicates(), target="xnnpack")


def test_a_form_elsewhere_in_the_source_excuses_nothing():
    x = tensor(1, 3, 4)
    already = [FullyConnected(x, randn(8, 12)), Sub(x, x)]
    assert not applied([*already, merged_heads(), difference_of_duplicates()]) & {"skip_reshape", "merge_duplicates"}


def test_an_op_that_has_such_a_form_can_still_be_rewritten():
    assert "fold_affine" in applied(Mul(FullyConnected(tensor(1, 3, 4), randn(8, 12)), randn(8)))


def test_an_op_that_a_gpu_would_miscompute_is_not_made_one_that_it_takes():
    y = reshape(ops.LeakyRelu(reshape(tensor(1, 4, 8), (1, 2, 2, 2, 4)), 1.5), (1, 4, 8))
    assert "remove_reshapes" in applied(y, target=GENERIC) - applied(y)


def test_what_tflite_micro_lacks_is_made_if_it_did_not_run_the_source():
    assert "merge_clamps" in applied([unit_clamp(), ops.Pow(tensor(1, 8), tensor(1, 8))])


def test_a_builtin_op_may_replace_a_custom_one():
    result = optimize(model_of(erf_gelu()), verify=False)
    assert kinds(result) == ["GELU"]


def test_constants_are_folded_through_ops_that_no_gpu_would_take():
    assert kinds(optimize(model_of(Add(tensor(1, 4), Tanh(Tanh(Tanh(randn(4)))))), verify=False)) == ["ADD"]


def test_a_rule_that_runs_only_on_request_may_make_what_a_delegate_lacks():
    x = tensor(1, 8, 8, 64)
    siblings = [Tanh(ops.Conv2D(x, randn(4, 1, 1, 64), randn(4))) for _ in range(2)]
    assert "merge_sibling_convs" in applied(siblings, enable=["merge_sibling_convs"])


def test_a_composite_with_a_constant_operand_stays():
    x, scale = tensor(1, 4, 8), tensor(8)
    body = build_graph([Tanh(Mul(x, scale))])
    body._decomposes = "vendor.scaled_tanh"
    model = model_of(ops.Composite((tensor(1, 4, 8), randn(8)), body._decomposes, body))
    assert not optimize(model, verify=False).journal.patches
    assert kinds(optimize(model, verify=False, enable=["inline_composites"])) == ["MUL", "TANH"]


@needs_gpu
@pytest.mark.parametrize("build", [merged_heads, flattened_from_channels_first, difference_of_duplicates, scores])
def test_the_gpu_takes_the_whole_result_and_gets_it_right(build):
    source = model_of(Add(Mul(y := build(), Const(1.0)), tensor(*y.type.shape)))
    result = optimize(source, runtimes=[GPU])
    assert result.journal.changed
    assert [check.status for check in result.verification.model if "GPU" in check.runtime] == ["passed"]
    assert not result.verification.delegates[0].after.fallbacks


@needs_gpu
@pytest.mark.parametrize(
    "build", [merged_heads, tokens_as_rows, steep_leak, pointwise_groups, scaled_output, half_of_a_dynamic_batch]
)
def test_without_the_gates_the_gpu_is_wrong_or_fails(build):
    source = model_of(build())
    careless = optimize(source, target=GENERIC)
    assert compare(source, careless.model, runtimes=[GPU]).status == "failed"


@pytest.mark.needs("tflite_micro")
@pytest.mark.parametrize("build", [tanh_gelu, unit_clamp])
def test_tflite_micro_runs_the_result_and_would_not_without_the_gate(build):
    source = model_of(Mul(build(), Const(1.0)))
    for target, status in (("portable", "passed"), (GENERIC, "failed")):
        result = optimize(source, target=target, verify=False)
        assert result.journal.changed
        checks = compare(source, result.model, target="tflm").model
        assert {check.status for check in checks if check.runtime == "TFLite Micro"} == {status}


def hard_swish():
    x = tensor(1, 8)
    return Mul(Mul(x, ops.Relu6(Add(x, Const(3.0)))), Const(1 / 6))


@pytest.mark.parametrize("target", ["portable", "xnnpack", "tflm"])
def test_no_new_ops_keeps_to_the_sources_kinds(target):
    model = model_of(hard_swish())
    assert optimize(model, target=target, verify=False).report()["new_ops"] == ["HARD_SWISH"]
    result = optimize(model, target=target, verify=False, no_new_ops=True)
    assert result.journal.changed
    assert not result.report()["new_ops"]
    assert any("has no HARD_SWISH" in entry.reason for entry in explain(model, target=target, no_new_ops=True))


def test_no_new_ops_keeps_to_the_sources_versions():
    y = reshape(dense(tensor(1, 4, 8)), (1, 4, 8))  # keeping the axes takes version 5
    assert "absorb_reshape" in applied(y)
    [declined] = explain(model_of(y), only=["absorb_reshape"], no_new_ops=True)
    assert "no FULLY_CONNECTED of version 5" in declined.reason


@pytest.mark.parametrize("declared", [None, b"1.14.0"])
def test_the_report_names_new_kinds_and_a_later_runtime(declared, tmp_path, cli):
    model = model_of(erf_gelu())._copy()
    model._metadata = [Metadata("min_runtime_version", Blob(declared))] if declared else []
    save(model, source := tmp_path / "m.tflite")
    data, page = tmp_path / "r.json", tmp_path / "r.html"
    command = ("optimize", source, "-o", tmp_path / "o.tflite", "--no-verify")
    terminal = cli(*command, "--report", data, "--report", page).stdout
    report = json.loads(data.read_text())
    assert (report["new_ops"], report["min_runtime_version"]["after"]) == (["GELU"], "2.9.0")
    for text in (terminal, page.read_text()):
        assert "New kinds of op: GELU." in text
        assert f"min_runtime_version rises from {report['min_runtime_version']['before']} to 2.9.0" in text
    plain = cli(*command, "--no-new-ops").stdout
    assert "GELU" not in plain
    assert "rises" not in plain


@pytest.mark.parametrize(
    ("layer", "only_reweights"),
    [
        (dense, True),
        (lambda x: FullyConnected(x, randn(8, 4)), False),
        (lambda x: FullyConnected(x, Const.float16(randn(8, 4).values), randn(8)), False),
    ],
    ids=["the same form", "a new bias", "a new DEQUANTIZE"],
)
def test_only_a_fold_that_keeps_the_form_of_its_layer_is_spared_the_gates(layer, only_reweights):
    (patch,) = optimize(model_of(Mul(layer(tensor(1, 4)), randn(8)))).journal.patches
    assert patch.only_reweights == only_reweights
