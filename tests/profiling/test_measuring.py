import json

import numpy as np
import pytest

from circlefuse import UsageError, bench, load, optimize, profile, save
from circlefuse.ir import Const, Model, SourceOp
from circlefuse.ops import Add, Conv2D, HardSwish, Mul, Pad, Tanh
from circlefuse.profiling.attribution import attribute
from circlefuse.profiling.layers import layer_of
from circlefuse.profiling.measuring import with_loops_corrected
from circlefuse.runtimes.profiler import Event
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.testing import model_of, randn, tensor
from tests.edit.support import opaque, validate

CONV = "Convolution (NHWC, F32) IGEMM"


def conv(x, size=1):
    return Conv2D(x, randn(32, size, size, 32), randn(32))


@pytest.fixture
def lopsided():
    """The middle convolution has 49 times the work of the others, and XNNPACK leaves the activation to the CPU."""
    return model_of(conv(conv(HardSwish(conv(tensor(1, 32, 32, 32))), 7)), "int8")


def checked(data):
    validate(data, "profile")
    for model in data["models"]:
        for rows in model["ops"], model["layers"]:
            assert sum(row["time"] for row in rows) + model["unattributed"] == pytest.approx(model["total"])
    return data


def slowest(model):
    return max(model["ops"], key=lambda op: op["time"])["index"]


@pytest.mark.parametrize(
    ("target", "method", "delegated"),
    [
        ("xnnpack", "LiteRT's profiler", [True, False, True, True]),
        ("builtin", "LiteRT's profiler", [False] * 4),
        pytest.param("tflm", "each op alone", [False] * 4, marks=pytest.mark.needs("tflite_micro")),
        pytest.param("ethos-u55", "Vela", [True] * 4, marks=pytest.mark.needs("ethosu")),
    ],
)
def test_the_op_with_most_work_is_found(lopsided, target, method, delegated):
    [model] = checked(profile(lopsided, on=target, seconds=0.01))["models"]
    assert method in model["method"]
    assert [op["delegated"] for op in model["ops"]] == delegated
    assert (slowest(model), model["unattributed"]) == (2, 0)


@pytest.mark.needs("ethosu")
def test_cycles_add_up_to_those_of_bench_with_the_same_options(testdata):
    arguments = {"on": "ethos-u55", "vela_options": {"optimise": "Size"}}
    [model] = profile(testdata / "convnet_int8.tflite", **arguments)["models"]
    assert model["total"] == bench(testdata / "convnet_int8.tflite", **arguments)["models"][0]["cycles"]


def test_ops_are_timed_alone_where_the_profiler_fails(lopsided, monkeypatch):
    call = Worker.call

    def without_profiler(worker, function, *arguments):
        if function.__name__ == "profile_events":
            raise RunError("it crashed")
        return call(worker, function, *arguments)

    monkeypatch.setattr(Worker, "call", without_profiler)
    [model] = checked(profile(lopsided, seconds=0.01))["models"]
    assert "timed alone, since LiteRT's profiler cannot run the model (it crashed)." in model["notes"][0]
    assert [op["delegated"] for op in model["ops"]] == [True, False, True, True]
    assert slowest(model) == 2


@pytest.mark.parametrize("target", ["xnnpack", pytest.param("tflm", marks=pytest.mark.needs("tflite_micro"))])
def test_ops_on_variables_cannot_run_alone(testdata, target):
    [model] = checked(profile(testdata / "stateful.tflite", on=target, seconds=0.01))["models"]
    assert "READ_VARIABLE" in model["notes"][1]
    assert len(model["ops"]) == len(load(testdata / "stateful.tflite").graphs[0])
    assert model["total"] > 0
    assert model["notes"][-1] == "Only the main graph is profiled, and not the signature 'iterate'."


def test_the_gpu_has_no_profiler(lopsided):
    with pytest.raises(UsageError, match="no time for each op"):
        profile(lopsided, on="gpu")


@pytest.mark.parametrize(
    ("overhead", "expected"), [(20, [5, 5, 15]), (0, [5, 10, 30]), (-3, [5, 10, 30]), (42, [5, 0, 0])]
)
def test_what_the_profiler_adds_comes_off_the_loops_alone(overhead, expected):
    x = tensor(4)
    ops = Tanh(x), opaque("WHILE", [x], x.type), opaque("STABLEHLO_WHILE", [x], x.type)
    corrected = with_loops_corrected(dict(zip(ops, [5, 10, 30], strict=True)), overhead)
    assert [corrected[op] for op in ops] == expected


def test_a_model_with_a_loop_adds_up_to_a_run_without_the_profiler(testdata, monkeypatch):
    stateful = load(testdata / "stateful.tflite")
    (iterate,) = (signature.subgraph for signature in stateful.signatures if signature.key == "iterate")
    graphs = list(stateful.graphs)
    graphs[0], graphs[iterate] = graphs[iterate], graphs[0]
    kinds = [op.kind for op in graphs[0].nodes()]
    events = [Event(kind, 1.0 if kind == "WHILE" else 0.125, node) for node, kind in enumerate(kinds)]
    call = Worker.call
    monkeypatch.setattr(Worker, "call", lambda w, f, *a: events if f.__name__ == "profile_events" else call(w, f, *a))
    monkeypatch.setattr("circlefuse.profiling.measuring.median_seconds", lambda *_: 0.125 * len(kinds))
    [model] = checked(profile(load(Model(graphs)), on="builtin"))["models"]
    assert "WHILE" in kinds
    assert [op["time"] for op in model["ops"]] == [0.125] * len(kinds)


def times_of(expression, *events):
    model = model_of(expression)
    found = attribute(model, [Event(*event) for event in events])
    return [found.times[op] for op in model.graphs[0].nodes()], found.unattributed


def test_a_fused_op_has_no_time_and_an_added_step_counts_for_the_op_that_it_serves():
    padded = Pad(conv(tensor(1, 8, 8, 32)), Const(np.array([[0, 0], [1, 1], [1, 1], [0, 0]], np.int32)))
    steps = (CONV, 1), ("Convert (NC, F32, QD8)", 2), (CONV, 4), ("Clamp (NC)", 8)
    assert times_of(conv(padded, 3), *steps) == ([1, 0, 14], 0)


def test_a_partition_holds_later_ops_whose_operands_are_ready():
    x = tensor(1, 8, 8, 32)
    events = (CONV, 1), ("TANH", 2, 0), (CONV, 4), ("Add (ND)", 8)
    assert times_of(Add(conv(Tanh(x)), conv(x)), *events) == ([2, 4, 1, 8], 0)


def test_a_step_that_may_be_of_several_ops_is_given_to_none():
    x = tensor(1, 8, 8, 32)
    assert times_of(conv(Mul(Tanh(x), x)), ("Novelty (ND)", 1), (CONV, 2)) == ([0, 0, 2], 1)


@pytest.mark.parametrize(
    ("kind", "name", "layer"),
    [
        ("MUL", "net/norm1/batchnorm/mul_1", "net/norm1"),
        ("CONV_2D", "net/relu/Relu;net/conv1/BiasAdd;net/conv4/Conv2D;net/conv1/Conv2D1", "net/conv1"),
        ("DEPTHWISE_CONV_2D", "net/relu/Relu;net/dw/depthwise;net/conv4/Conv2D", "net/dw"),
        ("TRANSPOSE", "transpose;StatefulPartitionedCall/net/lstm/PartitionedCall/transpose", "net/lstm"),
        ("ADD", "model_1/tf.math.add_25/Add", "model_1/tf.math.add_25"),
        ("MEAN", "timm.ViT/torch.nn.Sequential_blocks/timm.Block_0/timm.LayerNorm_norm_2;3", "blocks.0.norm_2"),
        ("ADD", "timm.ViT;;timm.ViT/torch.nn.Linear_head;", "ViT"),
        ("SOFTMAX", "StatefulPartitionedCall:0", "StatefulPartitionedCall:0"),
        ("SOFTMAX", "", "SOFTMAX 7"),
    ],
)
def test_the_layer_in_a_name(kind, name, layer):
    assert layer_of(SourceOp(0, 7, kind, name), []) == layer


def test_a_folded_batch_norm_saves_all_its_time(testdata, cli):
    source = testdata / "convnet.tflite"
    cli("optimize", source, "-o", "fast.tflite", "--no-verify", "--trace", "trace.json")
    arguments = source, "fast.tflite", "--seconds", 0.01
    assert "carries no origins; make it with `optimize --embed-origin`" in cli("profile", *arguments, status=2).stderr
    data = checked(json.loads(cli("profile", *arguments, "--trace", "trace.json", "--json").stdout))
    savings = {row["layer"]: row for row in data["savings"]}
    assert savings["convnet/norm2"]["after"] == 0 < savings["convnet/conv2"]["after"]
    assert sum(row["saved"] for row in savings.values()) == pytest.approx(
        data["models"][0]["total"] - data["models"][1]["total"]
    )
    assert [op["type"] for op in data["models"][1]["ops"][1]["sources"]] == ["MUL", "ADD", "CONV_2D"]


def test_origins_of_another_model_are_refused(testdata, tmp_path):
    result = optimize(testdata / "convnet.tflite", verify=False, embed_origin=True)
    save(result.model, tmp_path / "fast.tflite")
    with pytest.raises(UsageError, match="was not made from this source"):
        profile(testdata / "resnet.tflite", tmp_path / "fast.tflite")
    with pytest.raises(UsageError, match="is the trace of another model"):
        profile(testdata / "resnet.tflite", trace=tmp_path / "fast.tflite")
