import numpy as np
import pytest

import circlefuse
from circlefuse.ir import Const, Opaque
from circlefuse.ops import Abs, Add, Conv2D, FullyConnected, MaxPool2D, Mul, Neg, Relu, Sin, Sqrt, Sub, Tanh, reshape
from circlefuse.rewrite import Greedy, Match, Pipeline, Settings, rule
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import model_of, positive, randn, tensor
from circlefuse.testing.worker import shared_worker
from circlefuse.verify.verifier import Verifier
from tests.formats import bindings as b


@rule
def lose_abs(op: Abs, m: Match):
    return op.x


def conv(x):
    return Conv2D(x, randn(4, 1, 1, 4), randn(4))


def with_custom_op(y):
    return Opaque((y,), "CUSTOM:Unknown", True).typed(y.type)


def test_the_guilty_rewrite_is_found_among_correct_ones():
    y = Tanh(Relu(Mul(conv(Tanh(Abs(Tanh(conv(tensor(1, 4, 4, 4)))))), randn(4))))
    with pytest.raises(circlefuse.VerificationError, match=r"lose_abs on 'abs_2'.*--skip lose_abs"):
        circlefuse.optimize(model_of(y), rules=[lose_abs])


def test_a_model_that_cannot_run_has_its_rewrites_run_one_by_one():
    verification = circlefuse.optimize(model_of(with_custom_op(Relu(conv(tensor(1, 4, 4, 4)))))).verification
    assert {check.status for check in verification.model} == {"inconclusive"}
    assert [check.status for check in verification.rewrites] == ["passed"]
    with pytest.raises(circlefuse.VerificationError, match="lose_abs"):
        circlefuse.optimize(model_of(with_custom_op(Abs(Tanh(tensor(4, 4))))), rules=[lose_abs])


def test_verify_each_finds_what_the_rest_of_the_model_hides():
    source = model_of(Mul(*[Tanh(Abs(Tanh(tensor(4, 4))))] * 2))  # squaring hides the lost sign
    assert circlefuse.optimize(source, rules=[lose_abs]).verification.status == "passed"
    with pytest.raises(circlefuse.VerificationError, match="lose_abs"):
        circlefuse.optimize(source, rules=[lose_abs], verify_each=True)


def test_constant_outputs_are_not_a_pass():
    dead = model_of(Relu(Neg(Abs(tensor(4, 4)))))
    assert circlefuse.compare(dead, dead).status == "inconclusive"


def test_nor_are_constant_outputs_that_turn_into_nan_on_another_probe():
    dead = model_of(Mul(Sqrt(Sub(Const(100.0), tensor(4, 4))), Const(0.0)))
    assert circlefuse.compare(dead, dead).status == "inconclusive"


def test_a_lone_signature_of_another_subgraph_is_run_beside_the_users_samples():
    def with_signature(kind):
        model = b.small_model()
        model.operatorCodes = [b.code(b.Op.TANH), b.code(kind)]
        tensors = [b.tensor("x"), b.tensor("y")]
        model.subgraphs = [
            b.make(b.tfl.SubGraphT, tensors=tensors, operators=[b.operator(i, [0], [1])], inputs=[0], outputs=[1])
            for i in (0, 1)
        ]
        x, y = ([b.make(b.tfl.TensorMapT, name=name, tensorIndex=i)] for i, name in enumerate("xy"))
        model.signatureDefs = [b.make(b.tfl.SignatureDefT, signatureKey="other", subgraphIndex=1, inputs=x, outputs=y)]
        return b.pack(model)

    source = with_signature(b.Op.ABS)
    samples = randn(2, *circlefuse.load(source).graphs[0].inputs[0].type.shape).values
    assert circlefuse.compare(source, source, inputs=samples).status == "passed"
    assert circlefuse.compare(source, with_signature(b.Op.NEG), inputs=samples).status == "failed"


def test_the_verdict_on_one_form_of_a_rewrite_is_not_taken_for_another():
    def fuse(kind):
        @rule
        def fuse_abs(op: Abs, m: Match):
            return kind(m.absorb(op.x, Neg).x)

        return Settings(Pipeline((Greedy("test", (fuse_abs,)),)), GENERIC)

    y = Abs(Neg(tensor(4, 4)))
    verifier = Verifier(model_of(with_custom_op(y)), shared_worker())
    assert verifier.rewrite(fuse(Abs))[2].status == "passed"
    with pytest.raises(circlefuse.VerificationError, match="fuse_abs"):
        verifier.rewrite(fuse(Relu))


def test_tiny_outputs_are_compared_relative_to_their_size():
    x = tensor(4, 4)
    a, c = (model_of(Mul(x, Const(scale))) for scale in (1e-12, 1.01e-12))
    assert (circlefuse.compare(a, a).status, circlefuse.compare(a, c).status) == ("passed", "failed")


def test_one_step_in_a_quantized_model_fails_unless_requantizing(testdata):
    data = (testdata / "convnet_int8.tflite").read_bytes()
    result = circlefuse.to_bytes(circlefuse.optimize(data, requantize=True).model)
    assert circlefuse.compare(data, result).status == "failed"
    assert circlefuse.compare(data, result, requantize=True).status == "passed"


def test_requantizing_rewrites_report_their_error_in_steps(testdata):
    plain = circlefuse.optimize(testdata / "convnet_int8.tflite").report()
    report = circlefuse.optimize(testdata / "convnet_int8.tflite", requantize=True).report()
    checks = [check for check in report["verification"]["rewrites"] if check["in_steps"]]
    assert checks
    assert all(0 < check["error"] < 4 for check in checks)
    assert (plain["rewrites"], plain["more_with_requantize"] > 0) == ([], True)


def test_a_lost_write_to_a_variable_shows(testdata):
    data = (testdata / "stateful.tflite").read_bytes()
    model = b.unpack(data)
    for index in {signature.subgraphIndex for signature in model.signatureDefs}:
        graph = model.subgraphs[index]
        assigns = b.Op.ASSIGN_VARIABLE
        graph.operators = [op for op in graph.operators if model.operatorCodes[op.opcodeIndex].builtinCode != assigns]
    assert circlefuse.compare(data, data).status == "passed"
    assert circlefuse.compare(data, b.pack(model)).status == "failed"


def test_a_result_that_is_right_only_at_the_stored_batch_fails():
    model = b.unpack(circlefuse.to_bytes(model_of(reshape(tensor(-1, 2, 2), (-1, 4)))))
    pinned = b.unpack(b.pack(model))
    pinned.buffers[1].data = np.array([1, 4], np.int32).view(np.uint8)
    assert "other sizes" in circlefuse.compare(b.pack(model), b.pack(pinned)).failure.subject


def test_a_changed_interface_fails():
    model = b.small_model()
    source = b.pack(model)
    model.subgraphs[0].tensors[4].name = "z"
    assert "output 0 was 'y'" in circlefuse.compare(source, b.pack(model)).failure.detail


def test_the_users_samples_are_what_is_run():
    x = tensor(1, 4)
    same_on_positives = model_of(Tanh(Abs(x))), model_of(Tanh(Relu(x)))
    positives = {"input": np.random.default_rng(0).uniform(0, 1, (3, 1, 4))}
    assert circlefuse.compare(*same_on_positives, inputs=positives).status == "passed"
    assert circlefuse.compare(*same_on_positives).status == "failed"


def test_one_sample_is_verified_unless_its_output_is_all_one_number():
    model = model_of(Relu(tensor(1, 4)))
    assert circlefuse.compare(model, model, inputs=positive(1, 4).values).status == "passed"
    assert circlefuse.compare(model, model, inputs=-positive(1, 4).values).status == "inconclusive"


def test_a_name_that_is_not_utf_8_does_not_hide_what_xnnpack_takes():
    model = b.small_model()
    model.subgraphs[0].tensors[4].name = b"caf\xe9"
    [delegation] = circlefuse.compare(b.pack(model), b.pack(model), target="xnnpack").delegates
    assert delegation.after.delegated


def test_a_rewrite_whose_rounding_the_model_magnifies_is_declined():
    x, weights, scale = tensor(8, 64), randn(64, 64).values, positive(64)
    close = (Mul(FullyConnected(x, Const(weights * factor)), scale) for factor in (1, 1.005))
    result = circlefuse.optimize(model_of(Sub(*close), "float16"), only=["fold_affine"])
    assert not result.journal.patches
    assert any("the model magnifies" in declined.reason for declined in result.journal.declined)


def test_a_rewrite_behind_a_silent_output_is_run_by_itself():
    x = tensor(4, 4)
    silent = Sqrt(Add(Abs(Tanh(x)), Const(-2.0)))  # NaN for every input
    with pytest.raises(circlefuse.VerificationError, match="lose_abs"):
        circlefuse.optimize(model_of([Sin(x), silent]), rules=[lose_abs])


def test_a_rewrite_in_a_branch_that_is_never_taken_is_run_by_itself():
    model = b.small_model()
    model.operatorCodes = [b.code(kind) for kind in (b.Op.IF, b.Op.TANH, b.Op.ABS)]
    model.buffers[1] = b.buffer(b"\1")
    options = b.make(b.tfl.IfOptionsT, thenSubgraphIndex=1, elseSubgraphIndex=2)
    call = b.operator(0, [2, 0], [1], builtinOptionsType=b.tfl.BuiltinOptions.IfOptions, builtinOptions=options)

    def graph(operators, third):
        tensors = [b.tensor("x"), b.tensor("y"), third]
        return b.make(b.tfl.SubGraphT, tensors=tensors, operators=operators, inputs=[0], outputs=[1])

    model.subgraphs = [
        graph([call], b.tensor("true", [1], type=b.Type.BOOL, buffer=1)),
        *(graph([b.operator(kind, [0], [2]), b.operator(1, [2], [1])], b.tensor("t")) for kind in (1, 2)),
    ]
    with pytest.raises(circlefuse.VerificationError, match="lose_abs"):
        circlefuse.optimize(b.pack(model), rules=[lose_abs], only=["lose_abs"])


def test_a_pool_that_a_batch_norm_moved_past_is_no_difference():
    normalized = Add(Mul(Tanh(tensor(1, 8, 8, 4)), positive(4)), randn(4))
    source = model_of(conv(MaxPool2D(normalized, kernel=(2, 2), stride=(2, 2))))
    result = circlefuse.optimize(source).model
    assert [op.kind for op in result.ops()] == ["TANH", "MAX_POOL_2D", "CONV_2D"]
    assert circlefuse.diff(source, result)["values"]["status"] == "agree"
