"""A damaged file gives a one-line error or a sound result. Each case below is a kind that has gone wrong."""

import random

import numpy as np
import pytest

import circlefuse
from circlefuse import ModelError
from circlefuse.driver.hidden_faults import second_try
from circlefuse.formats.dialect import TFLITE
from circlefuse.formats.encoder import Encoder
from circlefuse.formats.files import joined
from circlefuse.formats.options import options_of
from circlefuse.ir import FLOAT32, INT32, Blob, Const, Decline, Model, Opaque, Quantization, TensorType
from circlefuse.ir.build import build_graph
from circlefuse.ir.sealed import assign
from circlefuse.ops import (
    Add,
    Composite,
    Conv2D,
    Cumsum,
    Fill,
    FullyConnected,
    Mean,
    Mul,
    Pad,
    PadV2,
    Reshape,
    Rsqrt,
    SpaceToBatch,
    Squeeze,
    StridedSlice,
    Tanh,
    TransposeConv,
)
from circlefuse.ops.movement import vector
from circlefuse.ops.versions import required_version
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Settings
from circlefuse.rules.common.weights import with_zeros
from circlefuse.targets import TARGETS
from circlefuse.testing import model_of, randn, tensor
from tests.formats import bindings as b
from tests.reliability import models
from tests.reliability.mutations import exercise, mutated, seeds


def test_mutated_models_and_traces():
    rng, originals = random.Random(0), seeds()
    taken = [exercise(mutated(rng.choice(originals), rng)) for _ in range(200)]
    assert 40 < sum(taken) < 160


def test_every_truncation_is_refused():
    data = b.pack(b.small_model())
    for length in range(len(data) - 4):  # the builder pads its end
        with pytest.raises(ModelError):
            circlefuse.load(data[:length])


def test_buffers_that_share_their_bytes_are_written_once():
    blob = Blob(bytes(100_000))
    graph = {"tensors": [{"shape": (25_000,), "buffer": i + 1} for i in range(500)], "outputs": range(500)}
    data = joined(Encoder(TFLITE, TFLITE).encode({"subgraphs": [graph], "buffers": [{}, *[{"data": blob}] * 500]}))
    assert len(circlefuse.to_bytes(circlefuse.load(data)._copy())) < 200_000


def test_a_loop_body_is_not_believed_about_shapes_that_its_caller_does_not_give():
    for body_shape, is_known in (((2, 4), True), ((1, 4), False)):
        body = circlefuse.load(b.pack(models.with_loop(body_shape))).graphs[2]
        assert body.inputs[0].type.ranked == body.outputs[0].type.is_static == is_known


def test_a_loop_body_that_writes_its_own_input_is_read_in_finite_time():
    model = models.with_loop((1, 4))
    body = model.subgraphs[2]
    body.tensors.append(b.tensor("c", [4], buffer=1))
    body.operators.insert(0, b.operator(2, [2], [0]))
    assert "written twice" in circlefuse.load(b.pack(model))._copy_only


def test_an_index_operand_of_floats_leaves_the_op_opaque():
    x = tensor(2, 4)
    (op,) = model_of(Pad(x, Const(np.zeros((2, 2)))).typed(x.type)).ops()
    assert isinstance(op, Opaque)


def test_an_inlined_op_on_an_operand_of_unknown_rank_is_not_malformed():
    x = tensor(2, 4)
    model = model_of(Add(Opaque((x,), "CUSTOM:unknown", has_effect=True).typed(x.type), randn(4)))._copy()
    unknown, add = model.ops()
    assign(unknown.outputs[0], type=TensorType((), FLOAT32, ranked=False))
    add._wire = None
    assert len(list(circlefuse.load(model).ops())) == 2


def test_a_shape_op_with_two_operands_is_left_alone():
    shape = Opaque((Tanh(tensor(2, 4)), vector((1,))), "SHAPE").typed(TensorType((2,), INT32))
    assert not circlefuse.optimize(model_of(shape), verify=False).journal.patches


def test_an_epsilon_that_does_not_fit_the_input_is_no_norm():
    x = tensor(1, 1, 4)
    model = model_of(Rsqrt(Add(Mean(Mul(x, x), vector((-1,))), randn(5))))
    result = circlefuse.optimize(model, verify=False, target="circle")
    assert not [patch for patch in result.journal.patches if "norm" in patch.rule]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Fill(vector((2, 4)), x),
        lambda x: Squeeze(x, (1,)),
        lambda x: Cumsum(x, Const(2)),
        lambda x: Cumsum(x, vector(())),
        lambda x: StridedSlice(x, vector((2,)), vector((3,)), vector((1,)), shrink_axis_mask=1),
        lambda x: SpaceToBatch(tensor(1, 4, 4, 1), vector((2, 2)), tensor(1, 2, dtype=INT32)),
        lambda x: TransposeConv(vector((1, 4, 4, 1)), randn(1, 2, 2, 1), tensor(1, 2, 2, 1), randn(1), stride=(0, 2)),
    ],
)
def test_an_op_that_no_kernel_would_run_is_left_opaque(make):
    x = tensor(2, 4)
    graph = build_graph([make(x).typed(x.type)])
    (op,) = graph.nodes()
    op._wire = {"inputs": op.inputs} | ({"builtin_options": options_of(op)} if op.options_table else {})
    (read,) = circlefuse.load(Model([graph])).ops()
    assert isinstance(read, Opaque)


def test_a_rewrite_that_uncovers_an_ill_formed_op_is_declined():
    rows = Reshape(tensor(1, 2, 3), tensor(2, dtype=INT32)).typed(TensorType((-1, -1)))
    result = circlefuse.optimize(model_of(FullyConnected(rows, randn(2, 12))), verify=False)
    assert not result.journal.patches
    assert any("not a whole number of rows" in declined.reason for declined in result.journal.declined)


def test_decoded_weights_whose_scales_do_not_fit_are_left_alone():
    weights = Const.from_raw(np.ones((4, 1, 1, 4), np.int8), Quantization.of([0.1, 0.2, 0.3])).decoded()
    model = model_of(Conv2D(tensor(1, 4, 4, 4), weights, randn(4)))
    assert not circlefuse.optimize(model, verify=False).journal.patches


def test_weights_whose_zero_point_their_type_cannot_hold_are_not_padded():
    with pytest.raises(Decline):
        with_zeros(Const.from_raw(np.ones(4, np.int8), Quantization.of(0.1, 300)), [(0, 1)])


def test_an_op_without_a_result_has_a_version():
    assert required_version(Opaque((tensor(1, 4, 4, 4),), "PADV2")) == 1


def test_a_fill_that_cannot_be_read_is_no_fault_of_a_gpu():
    model = model_of(PadV2(tensor(1, 4, 4, 4), Const([[0, 0], [1, 1], [1, 1], [0, 0]]), Const(2.0)))
    assign(model.graphs[0].nodes()[-1].fill, is_packed=True)
    assert second_try(model, model._copy(), Settings(PIPELINE, TARGETS["portable"])) is None


def test_a_composite_whose_decomposition_never_writes_its_result_is_not_inlined():
    x = tensor(2, 4)
    model = model_of(Composite((x,), "acme.op", build_graph([Tanh(tensor(2, 4))])))._copy()
    body = model.graphs[1]
    body._replace(body.nodes(), {})
    body._undefined = body.outputs
    assert exercise(circlefuse.to_bytes(model))
    assert isinstance(next(circlefuse.load(model).ops()), Opaque)


def test_a_damaged_source_table_is_found_beside_our_own_table():
    model = circlefuse.optimize(model_of(Tanh(tensor(2, 4))), embed_origin=True, verify=False).model._copy()
    model._metadata = [e._replace(blob=Blob(b"\1")) if e.name == "ONE_source_table" else e for e in model._metadata]
    with pytest.raises(ModelError, match="ONE_source_table is cut short"):
        circlefuse.load(model)


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_is_not_asked_about_shapes_of_unknown_rank(target):
    x = tensor(1, 4, 4, 3)
    unknown = Opaque((tensor(1, 4, 4, 3),), "UNIQUE").typed(x.type)
    model = model_of(Composite((x,), "acme.op", build_graph([Conv2D(unknown, randn(3, 1, 1, 3), randn(3))])))._copy()
    model.graphs[1].nodes()[0].outputs[0]._wire.update(shape=(), has_rank=False)
    model = circlefuse.load(model)
    assert [op.x.type.ranked for op in model.ops() if isinstance(op, Conv2D)] == [False]
    assert circlefuse.inspect(model, target=target)["target"]["name"] == target
    result = circlefuse.optimize(model, target=target, enable="inline_composites", verify=False)
    assert [op.kind for op in result.model.ops()] == ["UNIQUE", "CONV_2D"]


def test_a_table_that_is_there_twice_is_rewritten_twice():
    source = model_of(Tanh(Add(Mul(tensor(2, 4), randn(4)), Const(0.0))))
    model = circlefuse.optimize(source, embed_origin=True, max_rewrites=0, verify=False).model._copy()
    model._metadata = 2 * [entry for entry in model._metadata if entry.name.startswith("ONE_")]
    result = circlefuse.optimize(model, verify=False)
    assert len(circlefuse.trace(circlefuse.to_bytes(result.model))["ops"]) == 2
