"""A trade that the target's costs favour must not lose on another machine that the target stands for."""

from dataclasses import replace

import pytest

import circlefuse
from circlefuse import ops
from circlefuse.ir import Const
from circlefuse.measure.tuning import pipeline_in
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rules.common.padding import paddings
from circlefuse.rules.fusion.batch_norm import fold_affine, mul_add_to_depthwise
from circlefuse.targets import Profile, target_named, without_ops
from circlefuse.targets.table import Table
from circlefuse.testing import applies, declines, model_of, positive, randn, tensor

XNNPACK = target_named("xnnpack")
OPTIONS = {"target": XNNPACK, "requantize": True}


def machine(name, depthwise, limits=()):
    """Any other op costs 100."""
    return Profile(name, tuple(limits), lambda op: depthwise if isinstance(op, ops.DepthwiseConv2D) else 100)


def beside(*others, limits=()):
    return replace(machine("home", depthwise=1, limits=limits), other_machines=others)


def scaled():
    return ops.Mul(tensor(1, 6, 6, 8), positive(8))


def batch_norm():
    return ops.Add(scaled(), randn(8))


def test_every_other_machine_has_a_say():
    applies(mul_add_to_depthwise, batch_norm(), target=beside(machine("phone", 150), machine("board", 200)))
    target = beside(machine("phone", 150), machine("board", 250))
    declines(mul_add_to_depthwise, batch_norm(), target=target, because="no faster on board")


def test_a_tie_goes_against_more_ops():
    applies(mul_add_to_depthwise, batch_norm(), target=beside(machine("phone", 204)))
    split = ops.Split(Const(3), tensor(1, 6, 6, 8), 2)
    halves = [ops.Relu(split.result(0)), ops.Relu(split.result(1))]

    def kinds(split_price):
        def price(of_split):
            return lambda op: of_split if isinstance(op, ops.Split) else 100

        target = Profile("home", (), price(1000), other_machines=(Profile("phone", (), price(split_price)),))
        return {op.kind for op in circlefuse.optimize(model_of(halves), target=target).model.ops()}

    assert "SPLIT" in kinds(204)
    assert "SPLIT" not in kinds(220)


def test_a_machine_without_a_price_has_no_say():
    target = beside(machine("phone", 1000, limits=[without_ops("DEPTHWISE_CONV_2D")]))
    applies(mul_add_to_depthwise, batch_norm(), target=target)


def test_an_op_that_the_target_lacks_goes_at_any_price():
    applies(mul_add_to_depthwise, scaled(), target=beside(machine("phone", 1000), limits=[without_ops("MUL")]))


def test_a_rewrite_that_is_no_trade_is_not_asked_about():
    dense = ops.FullyConnected(tensor(6, 8), randn(8, 8))
    dear_bias = Profile("phone", (), lambda op: 1000 if isinstance(op, ops.Linear) and op.bias else 1)
    applies(fold_affine, ops.Add(dense, randn(8)), target=beside(dear_bias))


def test_tuning_can_force_a_trade():
    forced = pipeline_in({mul_add_to_depthwise.name: "forced"}, PIPELINE)
    result = applies(forced, scaled(), target=beside(machine("phone", 1000)))
    assert [op.kind for op in result.ops()] == ["DEPTHWISE_CONV_2D"]


def test_a_derived_target_answers_to_its_own_costs_alone():
    applies(mul_add_to_depthwise, batch_norm(), target=beside(machine("phone", 1000)).derive("mine"))


@pytest.mark.parametrize("name", ["builtin", "xnnpack"])
def test_the_other_cpu_was_measured_on_the_same_ops(name):
    def measured(table):
        return {(kernel.partition("/")[0], precision) for kernel, rows in table.rows.items() for precision in rows}

    assert measured(Table(name)) <= measured(Table(name, "zen1"))


def point_pool(channels):
    return ops.MaxPool2D(tensor(1, 56, 56, channels), (1, 1), (2, 2))


def multiplied(channels, multiplier, kernel):
    outputs = channels * multiplier
    return ops.DepthwiseConv2D(tensor(1, 48, 48, channels), randn(1, kernel, kernel, outputs), randn(outputs))


def stack(axis):
    return ops.Pack(tuple(ops.Relu(tensor(24, 24, 16)) for _ in range(3)), axis)


# Each was measured to be slower in the other form, with a Zen 1's kernels.
LOSING = {
    "a wide 1x1 pool": (lambda: point_pool(128), "int8"),
    "a hybrid depthwise convolution with a large multiplier": (lambda: multiplied(3, 32, 3), "dynamic"),
    "a float one": (lambda: multiplied(3, 4, 7), "float32"),
    "a PACK into an output": (lambda: stack(0), "float32"),
    "a PACK on the last axis": (lambda: ops.Relu(stack(3)), "float32"),
    "a small softmax": (lambda: ops.Softmax(tensor(240, 1, 4)), "int8"),
    "a small product": (lambda: ops.BatchMatMul(tensor(1, 4, 7, 128), tensor(1, 4, 128, 7)), "int8"),
    "an int16 PAD": (lambda: ops.Pad(tensor(1, 14, 14, 128), paddings([(0, 0), (4, 4), (4, 4), (0, 0)])), "int16"),
    "a SUB on three channels": (lambda: ops.Sub(tensor(1, 64, 64, 3), tensor(1, 1, 1, 3)), "int8"),
}


@pytest.mark.parametrize("name", LOSING)
def test_xnnpack_declines_what_only_its_first_table_favours(name):
    build, encoding = LOSING[name]
    source = model_of(build(), encoding)
    alone = replace(XNNPACK, other_machines=())
    assert circlefuse.optimize(source, target=alone, requantize=True, verify=False).journal.patches
    declines(PIPELINE, source, because="Zen 1", **OPTIONS)


@pytest.mark.parametrize(
    ("build", "encoding"),
    [
        pytest.param(lambda: ops.Relu(stack(0)), "float32", id="an inner RESHAPE is free"),
        pytest.param(lambda: ops.Gelu(tensor(1, 32, 256)), "int8", id="a float op between conversions is a lookup"),
        pytest.param(lambda: multiplied(32, 1, 3), "dynamic", id="a hybrid depthwise convolution"),
    ],
)
def test_xnnpack_still_takes_what_is_faster_on_both(build, encoding):
    result = applies(PIPELINE, build(), encoding=encoding, **OPTIONS)
    assert not any(map(XNNPACK.why_fallback, result.compute_ops()))
