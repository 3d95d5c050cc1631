"""A derived target keeps its parent's runtime, meter and gates."""

from dataclasses import replace

import pytest

from circlefuse import UsageError, bench, compare, explain, optimize
from circlefuse.ir import Decline
from circlefuse.ops import Conv2D, Mul
from circlefuse.rewrite.gates import gate_of
from circlefuse.targets import TARGETS, as_profile, target_named, without_ops
from circlefuse.testing import model_of, randn, tensor


class Plain:
    name = "plain"

    def supports(self, op):
        return True

    def cost(self, op):
        return 1


@pytest.fixture
def model():
    return model_of(Mul(Conv2D(tensor(1, 8, 8, 4), randn(4, 3, 3, 4), randn(4)), randn(4)))


@pytest.mark.needs("tflite_micro")
def test_it_is_checked_measured_and_tuned_on_its_parents_runtime(model, monkeypatch):
    monkeypatch.setattr("circlefuse.driver.runs._TUNING_SECONDS", 0.01)
    board = target_named("tflm").derive("board", limits=[without_ops("TANH")])
    result = optimize(model, target=board)
    for verification in (result.verification, compare(model, result.model, target=board)):
        assert {check.status for check in verification.model if check.runtime == "TFLite Micro"} == {"passed"}
    assert bench(model, on=board, seconds=0.01)["measured_on"] == "TFLite Micro"
    assert optimize(model, target=board, tune=True).report()["tuning"]["measured_on"] == "TFLite Micro"


def test_it_keeps_its_parents_gates(model):
    def refuse(patch):
        raise Decline("the firmware is certified as it is")

    child = replace(target_named("portable"), gates=(gate_of(refuse),)).derive("child")
    assert "the firmware is certified as it is" in {declined.reason for declined in explain(model, target=child)}


def test_a_plain_target_has_the_gates_that_all_others_have_and_no_meter(model):
    assert set(as_profile(Plain()).gates) == set.intersection(*(set(target.gates) for target in TARGETS.values()))
    assert optimize(model, target=Plain(), verify=False).journal.changed
    with pytest.raises(UsageError, match="no way to measure on 'plain'"):
        bench(model, on=Plain())
