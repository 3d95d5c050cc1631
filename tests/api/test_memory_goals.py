import re

import numpy as np
import pytest

import circlefuse
from circlefuse import ops
from circlefuse.analysis.arena import arena_of
from circlefuse.analysis.buffers import peak_memory
from circlefuse.authoring import Const, Legalize, rule
from circlefuse.errors import LimitError, UsageError
from circlefuse.formats import finished
from circlefuse.passes.memory.options import multiply_accumulates
from circlefuse.runtimes.micro import MICRO
from circlefuse.runtimes.runnable import stage
from circlefuse.targets import TARGETS, target_named, without_ops
from circlefuse.testing import randn, tensor
from circlefuse.testing.graphs import model_of, reseed
from circlefuse.testing.worker import shared_worker


def conv(x, channels, size=1, **options):
    return ops.Conv2D(x, randn(channels, size, size, x.type.shape[3]), randn(channels), **options)


def inverted(x, channels, stride):
    wide = conv(x, 48, activation=ops.Activation.RELU6)
    return conv(ops.DepthwiseConv2D(wide, randn(1, 3, 3, 48), randn(48), (stride, stride)), channels)


@pytest.fixture(scope="module")
def net():
    """Groups lower the peak of its first block, and only tiles that of its second."""
    reseed()
    x = inverted(tensor(-1, 96, 96, 3), 4, 2)
    return model_of(ops.Add(x, inverted(x, 4, 1)), "int8")


def gappy_layers():
    return conv(conv(conv(conv(tensor(1, 16, 16, 6), 4, 3), 4, 3), 8, 3), 2, 3)


def gappy():
    return model_of(gappy_layers(), "int8")


def optimized(model, **options):
    return circlefuse.optimize(model, **{"target": "tflm", "verify": False} | options)


def applied(result):
    return {patch.rule for patch in result.journal.patches}


def added_work(result):
    return multiply_accumulates(result.model.ops()) / multiply_accumulates(result.source.ops()) - 1


@pytest.fixture(scope="module")
def smallest(net):
    return optimized(net, minimize="memory")


def test_the_target_takes_what_is_free(net):
    result = optimized(net)
    assert applied(result) - {"plan_memory"} == {"group_channels"}
    assert added_work(result) == 0
    assert result.memory.after < 0.5 * result.memory.before
    assert result.report()["memory"] == {"name": "arena", "before": arena_of(net).total, "after": result.memory.after}


def test_other_targets_are_left_alone(net):
    result = optimized(net, target="portable")
    assert not applied(result)
    assert result.memory is None


def test_the_least_memory_costs_little_work(net, smallest):
    assert "tile_stage" in applied(smallest)
    assert added_work(smallest) <= 0.05
    assert smallest.memory.after < 0.7 * optimized(net).memory.after


@pytest.mark.needs("tflite_micro")
def test_the_search_is_verified_on_the_interpreter_and_repeats_itself(net, smallest):
    steps = []
    result = optimized(net, minimize="memory", verify=True, progress=steps.append)
    assert circlefuse.to_bytes(result.model) == circlefuse.to_bytes(smallest.model)
    assert any(step.startswith("fitting") for step in steps)
    checks = [*result.verification.rewrites, *(c for c in result.verification.model if c.runtime == MICRO.name)]
    assert len(checks) == 1 + sum(bool(patch.results) for patch in result.journal.patches)
    assert {(check.runtime, check.status, check.error) for check in checks} == {(MICRO.name, "passed", 0)}
    path = stage(result.model, "tflite", "arena", shared_worker())
    assert result.memory.after == shared_worker().call(MICRO.arena_bytes, path)


def test_a_limit_is_met_with_no_more_than_it_takes(net, smallest):
    assert applied(optimized(net, max_memory=smallest.memory.before)) <= {"plan_memory"}
    loose = optimized(net, max_memory=400_000)
    assert 320_000 < loose.memory.after <= 400_000
    assert added_work(loose) == 0


def test_a_limit_out_of_reach_names_the_least_that_is_not(net):
    with pytest.raises(LimitError, match=r"the tensors at its peak are '.+' \([\d,]+\)") as error:
        optimized(net, max_memory=1000)
    least = int(re.search(r"least reached is ([\d,]+) bytes of arena", str(error.value))[1].replace(",", ""))
    assert optimized(net, max_memory=least).memory.after == least


def test_without_an_arena_the_limit_is_on_the_activations(net):
    result = optimized(net, target="portable", max_memory=280_000)
    assert result.memory.name == "peak activations"
    assert peak_memory(result.model.graphs[0])[0] == result.memory.after <= 280_000 < result.memory.before


def test_the_search_keeps_to_the_ops_and_rules_that_are_allowed(net):
    assert applied(optimized(net, minimize="memory", no_new_ops=True)) <= {"plan_memory"}
    assert applied(optimized(net, minimize="memory", skip=["tile_stage", "plan_memory"])) == {"group_channels"}


def test_a_plan_is_written_once_and_outlives_origin_tables():
    first = optimized(gappy())
    assert applied(first) == {"plan_memory"}
    planned = circlefuse.load(circlefuse.to_bytes(first.model))
    assert arena_of(planned).total == first.memory.after < first.memory.before
    assert not optimized(planned).journal.changed
    assert arena_of(optimized(planned, embed_origin=True).model) == arena_of(planned)


def test_the_default_target_renews_a_plan_that_it_voids():
    y = gappy_layers()
    unplanned = model_of(ops.reshape(y, y.type.shape), "int8")
    planned = circlefuse.to_bytes(optimized(unplanned, only=["plan_memory"]).model)
    result = optimized(planned, target="portable")
    assert applied(result) == {"simplify_reshape", "plan_memory"}
    written = circlefuse.load(circlefuse.to_bytes(result.model))
    assert arena_of(written).total < arena_of(result.source).total
    assert not optimized(written, target="portable").journal.changed
    assert "plan_memory" not in applied(optimized(unplanned, target="portable"))
    assert "plan_memory" not in applied(optimized(planned, target="ethos-u55"))


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_rewrites_a_model_that_has_a_plan(target):
    y = gappy_layers()
    planned = optimized(model_of(ops.reshape(y, y.type.shape), "int8"), only=["plan_memory"]).model
    result = optimized(circlefuse.to_bytes(planned), target=target, only=["simplify_reshape", "plan_memory"])
    assert "simplify_reshape" in applied(result)


def test_a_plan_that_cannot_be_matched_keeps_its_model():
    source = model_of(ops.Relu(ops.Relu(ops.Tanh(tensor(1, 4096)))))._copy()
    source._offsets = dict.fromkeys(source.graphs[0].tensors(), 0)  # every op works in place
    result = optimized(circlefuse.to_bytes(finished(source)[0]))
    assert result.model is result.source
    assert "left as it is" in result.notes[0]


@rule(exact=True)
def wasteful(op: ops.Neg, m):
    """A rewrite that needs three times the memory."""
    return ops.Slice(
        ops.Concatenation((ops.Mul(op.x, Const(np.float32(-1))),) * 4, 1), ops.vector((0, 0)), ops.vector(op.type.shape)
    )


def test_a_rule_that_would_grow_the_arena_is_left_out():
    y = ops.Neg(ops.Relu(ops.Relu(tensor(1, 4096))))
    result = optimized(
        model_of(y), rules=[Legalize("waste", [wasteful], unwanted=lambda _: True)], only=["wasteful", "merge_clamps"]
    )
    assert applied(result) == {"merge_clamps"}
    assert result.memory.after < result.memory.before
    assert "the arena would grow" in [declined.reason for declined in result.journal.declined]


def test_the_second_try_keeps_a_plan_that_is_as_good_as_its_own():
    source = model_of([gappy_layers(), ops.Neg(tensor(1, 1024))])
    planned = circlefuse.to_bytes(optimized(source, only=["plan_memory"]).model)
    assert circlefuse.load(planned)._offsets
    waste = Legalize("waste", [wasteful], unwanted=lambda _: True)
    result = optimized(planned, rules=[waste], only=["wasteful", "plan_memory"])
    assert not result.journal.changed


def test_the_arena_may_grow_for_a_model_to_run():
    target = target_named("tflm").derive("mine", limits=[without_ops("NEG")])
    source = model_of(ops.Neg(tensor(1, 4096)))
    result = optimized(source, target=target, rules=[Legalize("waste", [wasteful])], only=["wasteful"])
    assert not result.unsupported
    assert result.memory.after > result.memory.before


@pytest.mark.parametrize("options", [{"minimize": "time"}, {"minimize": "memory", "tune": True}])
def test_what_cannot_be_minimized(net, options):
    with pytest.raises(UsageError, match="memory"):
        optimized(net, **options)
