"""Ops that a GPU would fold into one."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from circlefuse import ops, optimize
from circlefuse.analysis.folded_pairs import is_folded_away
from circlefuse.ir import Const
from circlefuse.ops import Activation, Add, AveragePool2D, Concatenation, Conv2D, MaxPool2D, Pad, Padding, PadV2
from circlefuse.rewrite import Legalize
from circlefuse.rules.expansions import PAIRS
from circlefuse.rules.simplify.broadcasts import remove_broadcast
from circlefuse.rules.simplify.identities import remove_neutral_operand
from circlefuse.testing import applies, declines, model_of, randn, tensor
from tests.targets.test_gpu import runs_whole_and_right
from tests.targets.test_portability import needs_gpu

PART = Legalize("pairs", PAIRS, unwanted=lambda _: True)
CHANNELS = ((0, 0), (0, 0), (0, 0), (0, 4))


def padded(fill=None, x=None, amounts=((0, 0), (1, 2), (2, 0), (0, 0))):
    operands = x or tensor(1, 6, 6, 4), Const(np.int32(amounts))
    return Pad(*operands) if fill is None else PadV2(*operands, Const(fill))


def rectified():
    return ops.Relu(tensor(1, 6, 6, 4))


def conv(x):
    return Conv2D(x, randn(4, 3, 3, 4), randn(4), padding=Padding.VALID)


def pointwise(x):
    return Conv2D(x, randn(4, 1, 1, 4), randn(4))


JOINS = [Concatenation, Concatenation]
MASKED = [PadV2, MaxPool2D, ops.Maximum]
WRONG = {
    "average of zeros": (lambda: AveragePool2D(padded(), (3, 3), (2, 2)), [Pad, ops.DepthwiseConv2D]),
    "average with padding of its own": (
        lambda: AveragePool2D(padded(), (3, 3), (2, 2), Padding.SAME),
        [Pad, Pad, ops.DepthwiseConv2D, ops.Mul],
    ),
    "average of a fill": (lambda: AveragePool2D(padded(0.5), (3, 3)), [*JOINS, AveragePool2D]),
    "maximum of zeros": (lambda: MaxPool2D(padded(), (3, 3)), MASKED),
    "maximum of a fill": (lambda: MaxPool2D(padded(0.5), (3, 3), (2, 2), Padding.SAME), MASKED),
    "window of padding": (lambda: MaxPool2D(padded(x=rectified()), (2, 2), (2, 2)), [ops.Relu, *MASKED]),
    "convolution of a fill": (lambda: conv(padded(2.0)), [*JOINS, Conv2D]),
    "infinite fill": (lambda: ops.Logistic(padded(-np.inf)), [*JOINS, ops.Logistic]),
    "sum of a fill": (lambda: Add(padded(2.0, amounts=CHANNELS), tensor(1, 6, 6, 8)), [Concatenation, Add]),
}
RIGHT = {
    "convolution of zeros": lambda: conv(padded()),
    "sum of zeros": lambda: Add(padded(amounts=CHANNELS), tensor(1, 6, 6, 8)),
    "maximum of a rectified image": lambda: MaxPool2D(padded(x=rectified()), (3, 3)),
    "maximum of −∞": lambda: MaxPool2D(padded(-np.inf), (3, 3)),
    "two readers": lambda: Add(AveragePool2D(x := padded(), (3, 3)), MaxPool2D(x, (3, 3))),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_pad_is_kept_from_a_reader_that_pads_otherwise(name):
    build, leaving = WRONG[name]
    applies(PART, build(), leaving=leaving)


@needs_gpu
@pytest.mark.parametrize("name", WRONG)
def test_ml_drift_folds_the_pair_and_not_its_equal_form(name):
    source = model_of(WRONG[name][0]())
    assert not runs_whole_and_right(source)
    assert runs_whole_and_right(optimize(source, target="gpu", verify=False).model)


@pytest.mark.parametrize("name", RIGHT)
def test_a_pad_that_folds_rightly_stays(name):
    declines(PART, RIGHT[name]())


@needs_gpu
@pytest.mark.parametrize("name", RIGHT)
def test_ml_drift_is_right_on_those(name):
    assert runs_whole_and_right(model_of(RIGHT[name]()))


def test_a_quantized_pad_stays():
    declines(PART, AveragePool2D(padded(), (3, 3)), encoding="int8")


@pytest.mark.parametrize("target", ["portable", "xnnpack"])
def test_no_rewrite_brings_such_a_pair_together(target):
    def apart(x):
        return MaxPool2D(ops.Mul(x, Const(1.0)), (3, 3))

    declines(remove_neutral_operand, apart(padded()), because="the value of a pad", target=target)
    applies(remove_neutral_operand, apart(padded(x=rectified())), target=target)


def grey():
    return ops.Tanh(tensor(1, 6, 6, 1))


def thin(x):
    return Conv2D(x, randn(1, 3, 3, 4), randn(1))


WIDENED = {
    "scale before a layer": lambda: conv(ops.Mul(grey(), randn(4))),
    "shift before a layer": lambda: pointwise(Add(randn(1, 1, 1, 4), grey())),
    "chain before a layer": lambda: conv(Add(ops.Mul(grey(), randn(4)), randn(4))),
    "scale after a layer": lambda: ops.Mul(thin(tensor(1, 6, 6, 4)), randn(3)),
}


@pytest.mark.parametrize("name", WIDENED)
def test_a_single_channel_is_tiled_for_a_constant_beside_a_layer(name):
    assert ops.Tile in map(type, applies(PART, WIDENED[name]()).ops())


@needs_gpu
@pytest.mark.parametrize("name", WIDENED)
def test_ml_drift_loses_the_channels_unless_they_are_tiled(name):
    source = model_of(WIDENED[name]())
    assert not runs_whole_and_right(source)
    assert runs_whole_and_right(optimize(source, target="gpu", verify=False).model)


@pytest.mark.parametrize("target", ["portable", "xnnpack", "gpu"])
def test_the_copies_of_a_grey_image_stay_only_before_a_layer(target):
    def normalized():
        return ops.Mul(Concatenation((grey(),) * 4, 3), randn(4))

    declines(remove_broadcast, conv(normalized()), because="the channels that a constant adds", target=target)
    applies(remove_broadcast, ops.Tanh(normalized()), target=target)


def test_a_constant_may_add_channels_away_from_a_layer():
    declines(PART, conv(ops.Tanh(ops.Mul(grey(), randn(4)))))


LOST = {
    "pad": lambda: [y := padded(amounts=((0, 0), (2, 0), (0, 1), (0, 0))), conv(y)],
    "layer": lambda: [y := conv(tensor(1, 6, 6, 4)), ops.Mul(y, randn(4))],
    "doubled layer": lambda: [y := conv(tensor(1, 6, 6, 4)), Add(y, y)],
    "chain": lambda: [
        y := ops.Mul(ops.Tanh(tensor(1, 6, 6, 4)), Const(3.0)),
        conv(Add(ops.Mul(y, randn(4)), randn(4))),
    ],
    "chain after a layer": lambda: [y := ops.Mul(conv(tensor(1, 6, 6, 4)), randn(4)), Add(y, randn(4))],
    "row of an image": lambda: [y := ops.Mul(tensor(1, 6, 4), randn(4)), pointwise(ops.reshape(y, (1, 1, 6, 4)))],
    "scale": lambda: [y := ops.Mul(ops.Tanh(tensor(1, 6, 6, 4)), Const(3.0)), conv(y)],
}


@pytest.mark.parametrize("name", LOST)
def test_an_output_between_such_ops_is_copied(name):
    result = applies(PART, LOST[name]())
    assert isinstance(result.graphs[0].producer(result.graphs[0].outputs[0]), ops.Reshape)


def test_the_copy_of_an_output_stays():
    assert sum(isinstance(op, ops.Reshape) for op in optimize(model_of(LOST["layer"]()), target="gpu").model.ops()) == 1


@needs_gpu
@pytest.mark.parametrize("name", LOST)
def test_ml_drift_loses_the_output_and_not_its_copy(name):
    source = model_of(LOST[name]())
    assert not runs_whole_and_right(source)
    assert runs_whole_and_right(optimize(source, target="gpu", verify=False).model)


IDLE = {
    "strided slice": lambda y: ops.strided_slice(y, [slice(None)] * 4),
    "slice": lambda y: ops.Slice(y, ops.vector((0, 0, 0, 0)), ops.vector(y.type.shape)),
    "join": lambda y: Concatenation((y,), 3),
    "resize": lambda y: ops.ResizeBilinear(y, ops.vector((6, 6))),
}
IDLE_AFTER = IDLE | {
    "reshape": lambda y: ops.reshape(y, y.type.shape),
    "reshapes": lambda y: ops.reshape(ops.reshape(y, (6, 24)), y.type.shape),
    "split": lambda y: ops.Split(Const(np.int32(3)), y, 1).result(0),
    "pad": lambda y: padded(x=y, amounts=np.zeros((4, 2))),
}


@needs_gpu
@pytest.mark.parametrize(("name", "is_first"), [*product(IDLE_AFTER, [True]), *product(IDLE, [False])])
def test_an_op_that_changes_nothing_does_not_part_the_two(name, is_first):
    y = ops.Mul(rectified(), Const(3.0))
    same = IDLE_AFTER[name](y)
    source = model_of([y if is_first else same, conv(same)])
    assert is_folded_away(source.graphs[0].outputs[0], source.graphs[0])
    assert not runs_whole_and_right(source)
    assert runs_whole_and_right(optimize(source, target="gpu", verify=False).model)


APART = {
    "activation": lambda: model_of([y := replace(conv(rectified()), activation=Activation.RELU), ops.Mul(y, randn(4))]),
    "quantized layer": lambda: model_of(LOST["layer"](), encoding="int8"),
    "quantized scale": lambda: model_of(LOST["scale"](), encoding="int8"),
    "quantized pad": lambda: model_of(LOST["pad"](), encoding="int8"),
}


@pytest.mark.parametrize("name", APART)
def test_an_output_that_is_clamped_or_rounded_needs_no_copy(name):
    declines(PART, APART[name]())


@needs_gpu
@pytest.mark.parametrize("name", APART)
def test_ml_drift_writes_those(name):
    assert runs_whole_and_right(APART[name]())
