"""Names, order, cuts, types and layout."""

import numpy as np
import pytest

from circlefuse import ops
from circlefuse.api.editing import edit_interface
from circlefuse.api.files import load, to_bytes
from circlefuse.edit import applying, element_types, layouts
from circlefuse.errors import UsageError, VerificationError
from circlefuse.ir import INT8, Const, Port, Quantization, TensorType
from circlefuse.ops import vector
from circlefuse.testing import model_of, randn, tensor
from tests.edit.support import (
    TESTDATA,
    floats,
    graph_of,
    interpreter,
    kinds,
    named_model,
    noise,
    opaque,
    serve,
    verified,
)
from tests.formats import bindings

QUANT = Quantization.of(0.03, -5)


def names(model):
    return [[tensor.name for tensor in side] for side in (model.graphs[0].inputs, model.graphs[0].outputs)]


def two_by_two():
    a, b = tensor(2, 3), tensor(2, 3)
    difference = ops.Sub(ops.Tanh(a), b)
    return named_model({"a": a, "b": b}, {"y": ops.Logistic(difference), "z": ops.Abs(difference)})


def channels_first(channels=4, before=lambda x: x):
    x = tensor(1, channels, 4, 4)
    conv = ops.Conv2D(ops.Transpose(before(x), vector((0, 2, 3, 1))), randn(4, 3, 3, channels), randn(4))
    return named_model({"x": x}, {"y": ops.Transpose(conv, vector((0, 3, 1, 2)))})


def float_ends(middle=ops.Relu):
    x, type = tensor(1, 64), TensorType((1, 64), INT8, QUANT)
    return named_model({"x": x}, {"y": ops.Dequantize(middle(ops.Quantize(x).typed(type)).typed(type))})


def test_renaming_follows_into_the_signature():
    source = two_by_two()
    result = verified(source, rename={"a": "b", "B": "a", "y": "sub_1"}).model
    assert names(result) == [["b", "a"], ["sub_1", "z"]]
    assert [tensor.name for tensor in result.graphs[0]._declared].count("sub_1") == 1
    first, second = noise(2, 2, 3)
    assert np.array_equal(serve(result, b=first, a=second)["sub_1"], serve(source, A=first, B=second)["Y"])


def test_named_ports_come_first():
    result = verified(two_by_two(), input_order=["b", "a"], output_order=["Z"], rename={"z": "size"}).model
    assert names(result) == [["b", "a"], ["size", "y"]]


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"rename": {"aa": "c"}}, "no input or output named 'aa'; did you mean 'a'"),
        ({"cut_outputs": ["sub"]}, "did you mean 'sub_1'"),
        ({"cut_outputs": ["tahn_0"]}, "did you mean 'tanh_0'"),
        ({"cut_outputs": "y"}, "a list of names"),
        ({"rename": {"a": "b"}}, "two inputs or outputs would be named 'b'"),
        ({"rename": {"a": "B"}}, "two inputs or outputs would be named 'B'"),
        ({"rename": {"a": "c", "A": "d"}}, "renamed twice"),
        ({"rename": {"a": ""}}, "is empty"),
        ({"input_order": ["a", "A"]}, "given twice"),
        ({"cut_inputs": ["sub_1"], "cut_outputs": ["tanh_0"]}, "no output depends on 'sub_1'"),
        ({"input_type": "int4"}, "choose from float32, int8, uint8"),
        ({"input_type": "int8"}, "no input can be made int8"),
        ({"input_type": "int32"}, "no input can be made int32: that takes one in int64"),
        ({"output_layout": "nchw"}, "only be changed to nhwc"),
    ],
)
def test_a_wrong_request_is_refused(edits, message):
    with pytest.raises(UsageError, match=message):
        edit_interface(two_by_two(), **edits)


def test_tensors_of_one_name_go_by_their_index():
    draft = two_by_two()._copy()
    for port in draft.graphs[0].outputs:
        applying.declare_name(port, "twin")
    source = load(draft)
    index = source.graphs[0]._declared.index(source.graphs[0].outputs[1])
    with pytest.raises(UsageError, match=f"#{index} instead"):
        edit_interface(source, cut_outputs=["twin"])
    assert kinds(verified(source, cut_outputs=[f"#{index}"]).model) == ["TANH", "SUB", "ABS"]


def test_the_two_halves_of_a_cut_make_the_whole():
    source = two_by_two()
    head, tail = verified(source, cut_outputs=["tanh_0"]), verified(source, cut_inputs=["tanh_0"])
    assert (kinds(head.model), kinds(tail.model)) == (["TANH"], ["SUB", "LOGISTIC", "ABS"])
    assert "Dropped the input 'b', which no output needs now." in head.notes
    assert "Dropped the output 'Y' of the signature 'serve'." in head.notes
    assert "Kept the input 'b', which an output still needs." in tail.notes
    a, b = noise(2, 2, 3)
    assert np.array_equal(serve(tail.model, B=b, **serve(head.model, A=a))["Y"], serve(source, A=a, B=b)["Y"])


def test_tapping_keeps_the_outputs_that_are_listed():
    result = verified(two_by_two(), cut_outputs=["y", "sub_1", "z"], rename={"sub_1": "tap"}).model
    assert names(result)[1] == ["y", "tap", "z"]
    assert set(interpreter(result).get_signature_list()["serve"]["outputs"]) == {"Y", "tap", "Z"}


def test_one_result_of_several_can_become_an_input():
    x = tensor(2, 4)
    halves = ops.Split(vector((1,)), x, 2)
    source = named_model({"x": x}, {"y": ops.Sub(halves.result(0), halves.result(1))})
    first = source.graphs[0].nodes()[0].outputs[0].name
    assert names(verified(source, cut_inputs=[first]).model)[0] == [first, "x"]


def test_a_custom_op_can_be_cut_off():
    x = tensor(1, 4)
    edited = edit_interface(
        named_model({"x": x}, {"y": opaque("CUSTOM:Mine", [ops.Tanh(x)], floats(1, 4))}), cut_outputs=["tanh_0"]
    )
    assert edited.verification.status == "inconclusive"
    assert np.allclose(serve(edited.model, X=noise(1, 4))["tanh_0"], np.tanh(noise(1, 4)), atol=1e-6)


def test_a_cut_keeps_the_state_that_it_reads():
    source = load(TESTDATA / "stateful.tflite")
    read = next(op for op in source.graphs[0].nodes() if op.kind == "READ_VARIABLE")
    result = verified(source, cut_outputs=[read.name]).model
    assert {"CALL_ONCE", "ASSIGN_VARIABLE"} <= {op.kind for op in result.graphs[0].nodes()}


def test_subgraphs_that_nothing_calls_any_more_are_emptied():
    x, a, b = tensor(1, 4), tensor(1, 4), tensor(1, 4)
    branches = graph_of([a], [ops.Abs(a)]), graph_of([b], [ops.Neg(b)])
    indices = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    y = opaque("IF", [Const(np.array([True])), ops.Tanh(x)], floats(1, 4), options="IfOptions", **indices)
    assert kinds(verified(named_model({"x": x}, {"y": y}, *branches), cut_outputs=["tanh_0"]).model) == ["TANH"]


def test_a_circle_op_before_the_cut_does_not_confuse_the_check():
    normalized = ops.InstanceNorm(tensor(1, 4, 4, 3), randn(3), randn(3), 1e-5)
    source = model_of(ops.Abs(ops.Tanh(normalized)))
    assert kinds(verified(source, cut_inputs=[source.graphs[0].nodes()[1].name]).model) == ["ABS"]


@pytest.mark.parametrize(
    ("dtype", "left", "zero_point"), [("int8", ["RELU"], -5), ("uint8", ["QUANTIZE", "RELU", "QUANTIZE"], 123)]
)
def test_float_ends_become_quantized_and_back(dtype, left, zero_point):
    source = float_ends()
    result = verified(source, input_type=dtype, output_type=dtype).model
    assert (kinds(result), names(result)) == (left, [["x"], ["y"]])
    (detail,) = interpreter(result).get_output_details()
    assert (detail["dtype"], detail["quantization"]) == (np.dtype(dtype), (QUANT.scale, zero_point))
    back = verified(result, input_type="float32", output_type="float32").model
    assert kinds(back) == kinds(source)
    assert np.array_equal(serve(back, X=noise(1, 64))["Y"], serve(source, X=noise(1, 64))["Y"])


def test_quantized_ends_of_a_float_model_are_stripped():
    x = tensor(1, 64, dtype=INT8, quant=QUANT)
    y = ops.Quantize(ops.Mul(ops.Dequantize(x), randn(64))).typed(x.type)  # some of these saturate
    result = verified(named_model({"x": x}, {"y": y}), input_type="float32", output_type="float32").model
    assert kinds(result) == ["MUL"]


def test_a_port_without_a_range_is_left_and_said_so():
    x, type = tensor(1, 64), TensorType((1, 64), INT8, QUANT)
    source = named_model({"x": x}, {"y": ops.Dequantize(ops.Quantize(x).typed(type)), "z": ops.Tanh(x)})
    edited = verified(source, input_type="int8", output_type="int8")
    assert edited.notes == ("Left the output 'z' as float32: there is no 8-bit range for it.",)


def test_a_converter_made_model_takes_floats():
    result = verified(TESTDATA / "convnet_int8.tflite", input_type="float32", output_type="uint8").model
    assert serve(result, image=noise(1, 32, 32, 3))["output_0"].dtype == np.uint8


@pytest.mark.parametrize("sides", [["input"], ["output"], ["input", "output"]])
def test_boundary_transposes_go(sides):
    source, x = channels_first(), noise(1, 4, 4, 4)
    result = verified(source, **{f"{side}_layout": "nhwc" for side in sides}).model
    assert kinds(result).count("TRANSPOSE") == 2 - len(sides)
    y = serve(result, X=np.ascontiguousarray(x.transpose(0, 2, 3, 1)) if "input" in sides else x)["Y"]
    assert np.array_equal(y.transpose(0, 3, 1, 2) if "output" in sides else y, serve(source, X=x)["Y"])


def test_a_transpose_behind_other_ops_goes_too():
    source = channels_first(3, lambda x: ops.Mul(x, randn(3, 1, 1)))
    assert kinds(verified(source, input_layout="nhwc", output_layout="nhwc").model) == ["MUL", "CONV_2D"]


def test_ends_that_are_nhwc_already_are_left():
    source = model_of(ops.Conv2D(tensor(1, 4, 5, 3), randn(4, 3, 3, 3), randn(4)))
    edited = verified(source, input_layout="nhwc")
    assert kinds(edited.model) == ["CONV_2D"]
    assert "--assume-nchw" in edited.notes[0]
    forced = verified(source, input_layout="nhwc", assume_nchw=True).model
    assert forced.graphs[0].inputs[0].type.shape == (1, 5, 3, 4)


def test_every_signature_is_edited():
    result = verified(TESTDATA / "stateful.tflite", rename={"x": "frame"}).model
    assert [entry["inputs"] for entry in interpreter(result).get_signature_list().values()] == [["frame"]] * 2


def test_samples_are_those_of_the_source():
    edited = verified(channels_first(3), input_layout="nhwc", inputs={"x": noise(2, 1, 3, 4, 4)})
    assert {check.subject for check in edited.verification.model} == {"your samples"}


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_wrong_permutation_is_caught(monkeypatch, side):
    monkeypatch.setattr(layouts, "TO_NCHW" if side == "input" else "TO_NHWC", (0, 3, 2, 1))
    with pytest.raises(VerificationError, match="outputs differ"):
        edit_interface(channels_first(), **{f"{side}_layout": "nhwc"}, assume_nchw=True)


@pytest.mark.parametrize(("side", "message"), [("input", "outputs differ"), ("output", "should be .* zero point -4")])
def test_a_wrong_grid_is_caught(monkeypatch, side, message):
    monkeypatch.setattr(element_types, "_is_same", lambda a, b: a.dtype is b.dtype)
    monkeypatch.setattr(element_types, "_shifted", lambda type, dtype: type.with_quant(Quantization.of(0.03, -4)))
    with pytest.raises(VerificationError, match=message):
        edit_interface(float_ends(lambda x: ops.reshape(x, (1, 64))), **{f"{side}_type": "int8"})


def test_a_signature_that_does_not_follow_is_caught(monkeypatch):
    monkeypatch.setattr(applying.Boundary, "set_signature_ports", lambda *_: None)
    with pytest.raises(VerificationError, match="signature 'serve' does not lead to the input 'c'"):
        edit_interface(two_by_two(), rename={"a": "c"})


def test_a_signature_that_names_an_inner_tensor_in_place_of_the_output_is_mended():
    x = tensor(-1, 4)
    stored = bindings.unpack(to_bytes(named_model({"x": x}, {"y": ops.Neg(ops.Tanh(x))})))
    stored.signatureDefs[0].outputs[0].tensorIndex = stored.subgraphs[0].operators[0].outputs[0]
    edited = verified(load(bindings.pack(stored)), batch=1)
    assert edited.model.signatures[0].outputs == (Port("Y", edited.model.graphs[0].outputs[0]),)
    assert "It now gives the output" in edited.notes[0]
