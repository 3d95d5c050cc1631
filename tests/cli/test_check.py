"""`check`, the gate for a team's CI."""

import json

import pytest

import circlefuse
from circlefuse import ops
from circlefuse.testing import model_of, tensor
from tests.edit.support import validate


def values(found):
    validate(found, "check")
    return {row["budget"]: row["value"] for row in found["budgets"]}


def test_each_failure_gets_a_line_and_the_status_is_1(cli, tmp_path):
    circlefuse.save(model_of(ops.Gelu(ops.Gelu(tensor(1, 256)))), tmp_path / "m.tflite")
    lines = cli("check", "m.tflite", "--target", "tflm", "--max-size", "100", "--max-memory", "1M", status=1).stdout
    assert [line.split(":")[0] for line in lines.splitlines()] == ["Fails", "Fails", "Holds"]
    assert "GELU 'gelu_0' and 1 more" in lines
    assert json.loads(cli("check", "m.tflite", "--max-size", "2K", "--json").stdout)["passed"]


def test_a_budget_holds_up_to_the_figure_itself(testdata):
    model = testdata / "convnet_int8.tflite"
    size = model.stat().st_size
    assert [circlefuse.check(model, max_size=most)["passed"] for most in (size, size - 1)] == [True, False]


def test_memory_and_fallbacks_are_those_of_the_target():
    model = model_of(ops.Tanh(ops.Pow(tensor(1, 1000), tensor(1, 1000))))
    assert values(circlefuse.check(model, max_memory=0, max_fallbacks=0)) == {"memory": 12_000, "fallbacks": 0}
    assert 12_000 < values(circlefuse.check(model, target="tflm", max_memory=0))["memory"] < 14_000
    found = circlefuse.check(model, target="xnnpack", max_fallbacks=0)
    assert (found["passed"], values(found)) == (False, {"fallbacks": 1})
    with pytest.raises(circlefuse.UsageError, match="for an Ethos-U"):
        circlefuse.check(model, target="tflm", max_cycles=1)


@pytest.mark.needs("ethosu")
def test_an_npus_figures_are_velas(testdata):
    model, options = testdata / "convnet_int8.tflite", {"vela_options": {"optimise": "size"}}
    found = circlefuse.check(model, target="ethos-u55-256", max_memory=1, max_cycles=10**9, max_fallbacks=0, **options)
    (measured,) = circlefuse.bench(model, on="ethos-u55-256", **options)["models"]
    assert values(found) == {"memory": measured["memory"], "cycles": measured["cycles"], "fallbacks": 0}
    assert not found["passed"]


def test_an_op_that_the_runtime_lacks_fails(cli, testdata):
    assert "cannot run the MEAN" in cli("check", testdata / "convnet.tflite", "--without-op", "MEAN", status=1).stdout


def test_too_many_fallbacks_are_named(cli, tmp_path):
    circlefuse.save(model_of(ops.Pow(tensor(1, 8), tensor(1, 8))), tmp_path / "m.tflite")
    shown = cli("check", "m.tflite", "--target", "xnnpack", "--max-fallbacks", 0, status=1).stdout
    assert shown.splitlines()[-1].split()[0] == "POW"


@pytest.mark.needs("ethosu")
def test_cycles_say_that_they_leave_out_the_cpu(testdata):
    (row,) = circlefuse.check(testdata / "convnet.tflite", target="ethos-u55", max_cycles=10)["budgets"]
    assert (row["value"], row["unit"]) == (0, "cycles on the NPU, without the ops on the CPU")


def test_a_budget_is_a_number(testdata):
    with pytest.raises(circlefuse.UsageError, match="max_size is a whole number of bytes, not '64K'"):
        circlefuse.check(testdata / "convnet.tflite", max_size="64K")
