"""Tensors that ML Drift folds away though an op on the CPU reads them."""

from dataclasses import replace

import numpy as np
import pytest

from circlefuse import explain, ops, optimize
from circlefuse.ir import Const, Opaque
from circlefuse.ops import Activation, Add, Conv2D, Mul, Pad, Padding, Tanh, reshape
from circlefuse.passes.lost_tensors import LOST_TENSORS
from circlefuse.runtimes.worker import RunError
from circlefuse.targets import TARGETS
from circlefuse.targets.drift_partition import losing_pairs, partition_of
from circlefuse.targets.gates.drift_pairs import LostOutputGate
from circlefuse.testing import applies, declines, model_of, randn, tensor
from tests.targets.test_gpu import run_on_gpu
from tests.targets.test_portability import needs_gpu


def tanh(x, times=1):
    return Tanh(tanh(x, times - 1)) if times else x


def image(channels=4):
    return tanh(tensor(1, 6, 6, channels), 2)


def conv(x, **options):
    return Conv2D(x, randn(4, 1, 1, x.type.shape[-1]), randn(4), **options)


def scaled(x):
    return Mul(x, randn(x.type.shape[-1]))


def shifted(x):
    return Add(x, randn(x.type.shape[-1]))


def refused(x):
    """No target has another form of it."""
    return Opaque((x,), "LOCAL_RESPONSE_NORMALIZATION").typed(x.type)


def padded(x):
    return Pad(x, Const(np.int32([[0, 0], [2, 0], [0, 1], [0, 0]])))


def window(x):
    return Conv2D(x, randn(4, 3, 3, 4), randn(4), padding=Padding.VALID)


def residual(tail=0):
    y = scaled(image())
    return tanh(Add(y, refused(conv(y))), tail)


def waiting(is_cpu_first):
    y, other = conv(image()), refused(tensor(1, 6, 6, 4))
    return [Add(other, y) if is_cpu_first else Add(y, other), scaled(y)]


LOST = {
    "layer and scale": lambda: [scaled(y := conv(image())), refused(y)],
    "shift and layer": lambda: [conv(y := shifted(image())), refused(y)],
    "pad and window": lambda: [window(y := padded(image())), refused(y)],
    "scale, pad and layer": lambda: [window(padded(y := scaled(image()))), refused(y)],
    "chain before a layer": lambda: [conv(shifted(y := scaled(image()))), refused(y)],
    "chain after a layer": lambda: [shifted(y := scaled(conv(image()))), refused(y)],
    "two in a chain": lambda: [shifted(z := scaled(y := conv(image()))), refused(y), refused(z)],
    "reshapes that cancel": lambda: [scaled(reshape(reshape(y := conv(image()), (6, 24)), y.type.shape)), refused(y)],
    "reshape that keeps the batch": lambda: [scaled(reshape(y := conv(tensor(1, 1, 6, 4)), (1, 6, 4))), refused(y)],
    "reader behind a refused op": residual,
    "reader that waits for the CPU": lambda: waiting(is_cpu_first=False),
}
KEPT = {
    "two readers on the GPU": lambda: [scaled(y := conv(image())), Tanh(y), refused(y)],
    "activation": lambda: [scaled(y := conv(image(), activation=Activation.RELU)), refused(y)],
    "pair on the CPU": lambda: residual(tail=6),
    "reader that the CPU is done for": lambda: waiting(is_cpu_first=True),
    "reshape": lambda: [scaled(reshape(y := conv(image()), (1, 36, 4))), refused(y)],
    "scale behind a pad": lambda: [window(scaled(padded(y := scaled(image())))), refused(y)],
    "no layer": lambda: [shifted(y := scaled(image())), refused(y)],
}
MODELS = {name: lambda build=build: model_of(build()) for name, build in (LOST | KEPT).items()} | {
    "quantized": lambda: model_of([scaled(y := conv(image())), ops.Squeeze(y, (0,))], encoding="int8"),
    "weights that wait for the CPU": lambda: model_of(LOST["pad and window"](), encoding="float16"),
    "weights in another partition": lambda: model_of(tanh(conv(refused(image())), 4), encoding="weight-only"),
    "weights in the partition": lambda: model_of(refused(conv(image())), encoding="weight-only"),
}


def loses(model):
    return bool(losing_pairs(model.graphs[0]))


def is_right(model):
    try:
        return run_on_gpu(model)[1]
    except RunError:
        return False


def ungated(name):
    return replace(TARGETS[name], gates=tuple(gate for gate in TARGETS[name].gates if gate is not LostOutputGate))


def applied(result):
    return [patch.rule for patch in result.journal.patches]


@pytest.mark.parametrize("name", MODELS)
def test_a_tensor_is_lost_if_its_pair_is_alone_in_the_partition(name):
    assert loses(MODELS[name]()) == (name in LOST)


@needs_gpu
@pytest.mark.parametrize("name", MODELS)
def test_ml_drift_takes_that_partition_and_loses_those(name):
    model = MODELS[name]()
    graph, (placement, is_right) = model.graphs[0], run_on_gpu(model)
    assert is_right == (name not in LOST)
    assert len(placement.fallbacks) == sum(not partition_of(graph).holds(op) for op in graph.nodes())


@pytest.mark.parametrize("name", LOST)
def test_only_the_gpu_target_mends_a_source(name):
    assert not loses(applies(LOST_TENSORS, LOST[name](), target="gpu"))
    declines(LOST_TENSORS, LOST[name](), target="portable")


@needs_gpu
@pytest.mark.parametrize("name", LOST)
def test_ml_drift_is_right_on_the_result_and_the_copy_stays(name):
    result = optimize(MODELS[name](), target="gpu", verify=False).model
    assert is_right(result)
    assert [op.kind for op in optimize(result, target="gpu", verify=False).model.ops()] == [
        op.kind for op in result.ops()
    ]


def parted_by_a_neutral_op():
    y = shifted(image())
    return [conv(ops.Sub(y, Const(0.0))), refused(y)]


def parted_by_transposes():
    y, swap = conv(image()), ops.vector((0, 2, 1, 3))
    return [scaled(ops.Transpose(ops.Transpose(y, swap), swap)), refused(y)]


def read_by_duplicates():
    y, scale = conv(image()), randn(4)
    return [Tanh(Mul(y, scale)), ops.Logistic(Mul(y, scale)), refused(y)]


def chain_that_becomes_a_layer():
    y = scaled(image())
    return [shifted(scaled(y)), refused(y)]


def chain_far_from_the_rewrite():
    y = scaled(image())
    return [conv(ops.Sub(shifted(y), Const(0.0))), refused(y)]


def fold_before_a_scale():
    y = ops.Sub(conv(image()), randn(4))
    return [scaled(y), refused(y)]


def parallel_layers():
    y = scaled(image())
    return [Tanh(Add(conv(y), conv(y))), refused(y)]


def siblings_before_a_residual():
    """As in BERT, whose queries, keys and values read what the sum after the attention reads too."""
    y = shifted(image(64))
    return Add(y, refused(ops.Mean(Mul(Tanh(conv(y)), Tanh(conv(y))), ops.vector((3,)), True)))


# A model that is right on the GPU, a target, and the rule that would make it wrong.
HAZARDS = {
    parted_by_a_neutral_op: ("gpu", "remove_neutral_operand"),
    parted_by_transposes: ("portable", "merge_transposes"),
    read_by_duplicates: ("xnnpack", "merge_duplicates"),
    chain_that_becomes_a_layer: ("portable", "mul_add_to_depthwise"),
    chain_far_from_the_rewrite: ("portable", "remove_neutral_operand"),
    fold_before_a_scale: ("portable", "fold_affine"),
    parallel_layers: ("portable", "fuse_parallel_convs"),
    siblings_before_a_residual: ("xnnpack", "merge_sibling_convs"),
}


def rewritten(build, target=None):
    name, rule = HAZARDS[build]
    return optimize(model_of(build()), target=target or name, only=[rule], verify=False)


@pytest.mark.parametrize("build", HAZARDS)
def test_no_rewrite_leaves_a_pair_alone_with_a_tensor_that_the_cpu_reads(build):
    target, rule = HAZARDS[build]
    assert loses(rewritten(build, ungated(target)).model)
    assert not loses(rewritten(build).model)
    assert any(
        "which the CPU reads" in entry.reason for entry in explain(model_of(build()), target=target, only=[rule])
    )


@needs_gpu
@pytest.mark.parametrize("build", HAZARDS)
def test_ml_drift_is_wrong_only_without_the_gate(build):
    assert is_right(model_of(build()))
    assert is_right(rewritten(build).model)
    assert not is_right(rewritten(build, ungated(HAZARDS[build][0])).model)


@pytest.mark.parametrize("other", [Tanh, lambda y: Add(y, image())])
def test_a_pair_may_form_where_its_other_readers_are_on_the_gpu(other):
    y = shifted(refused(image()))
    result = optimize(model_of(refused(Add(conv(ops.Sub(y, Const(0.0))), other(y)))), verify=False)
    assert applied(result) == ["remove_neutral_operand"]


def test_a_tensor_that_is_lost_already_hinders_no_rewrite():
    y = ops.Sub(shifted(image()), Const(0.0))
    source = model_of([shifted(conv(z := scaled(y))), refused(z)])
    assert applied(optimize(source, only=["fold_affine", "remove_neutral_operand"], verify=False)) == [
        "remove_neutral_operand",
        "fold_affine",
    ]


def shrinking_partition():
    """The pair is on the CPU until the partition after it has lost its needless ops."""
    x = residual()
    for _ in range(6):
        x = ops.Sub(x, Const(0.0))
    return Tanh(x)


def joined_partitions():
    """The pair is on the CPU until the ops of rank 5 before it are gone."""
    y = conv(reshape(Tanh(reshape(tanh(image(), 3), (1, 6, 6, 2, 2))), (1, 6, 6, 4)))
    return [scaled(y), refused(y)]


def joined_before_an_output():
    y = conv(reshape(Tanh(reshape(tanh(image(), 3), (1, 6, 6, 2, 2))), (1, 6, 6, 4)))
    return [scaled(y), y]


def chain_that_only_seems_to_fold():
    """The gate takes the tensor for lost already. It is only once the two ops before it are a layer."""
    y = shifted(scaled(image()))
    return [conv(Add(y, y)), refused(y)]


UNFORESEEN = [shrinking_partition, joined_partitions, joined_before_an_output, chain_that_only_seems_to_fold]


@pytest.mark.parametrize("target", ["portable", "xnnpack"])
@pytest.mark.parametrize("build", UNFORESEEN)
def test_a_pair_that_the_gate_could_not_foresee_is_parted(build, target):
    result = optimize(model_of(build()), target=target)
    assert applied(result)[-1] == "copy_for_the_cpu"
    assert not loses(result.model)
    assert not applied(optimize(result.model, target=target, verify=False))


@needs_gpu
@pytest.mark.parametrize("build", UNFORESEEN)
def test_ml_drift_is_wrong_only_without_that_copy(build):
    source = model_of(build())
    assert is_right(source)
    assert is_right(optimize(source, verify=False).model)
    assert not is_right(optimize(source, skip=["copy_for_the_cpu"], verify=False).model)


def test_a_target_that_meets_no_gpu_makes_no_copy():
    result = optimize(model_of(shrinking_partition()), target="tflm", verify=False)
    assert loses(result.model)
