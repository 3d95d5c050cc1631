"""TFLite Micro and onert, which a target or a format calls for, and what happens without an extra."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from circlefuse import Accelerator, UsageError, bench, compare, load, optimize, to_bytes
from circlefuse.cli import runtime_options
from circlefuse.ir import Const, Opaque, Value
from circlefuse.ir.sealed import assign
from circlefuse.ops import Add, Conv2D, FullyConnected, HardSwish, Mul, Pow, Relu6, Tanh
from circlefuse.rewrite import Match, rule
from circlefuse.runtimes import extras
from circlefuse.runtimes.litert import BuiltinKernels
from circlefuse.targets import target_named
from circlefuse.testing import model_of, randn, tensor


def checks_on(runtime, verification):
    return [(check.status, check.detail) for check in verification.model if check.runtime == runtime]


def scaled_conv():
    return Mul(Conv2D(tensor(1, 8, 8, 3), randn(4, 3, 3, 3), randn(4)), randn(4))


@pytest.mark.needs("tflite_micro")
@pytest.mark.parametrize("name", ["convnet", "convnet_int8"])
def test_the_tflm_target_is_checked_on_tflite_micro(testdata, name):
    result = optimize(testdata / f"{name}.tflite", target="tflm", requantize=True)
    assert [status for status, _ in checks_on("TFLite Micro", result.verification)] == ["passed"]


@pytest.mark.needs("tflite_micro")
def test_an_op_that_tflite_micro_lacks_leaves_its_rule_out():
    @rule
    def square_by_pow(mul: Mul, m: Match) -> Value:
        return Opaque((mul.inputs[0], Const(2.0)), "POW").typed(mul.type)

    class Careless:
        name = "tflm"

        def supports(self, op):
            return True

        def cost(self, op):
            return isinstance(op, Mul)

    x = tensor(1, 8)
    result = optimize(model_of(Mul(x, x)), target=Careless(), rules=[square_by_pow], only=["square_by_pow"])
    assert result.model is result.source
    [(_, detail)] = checks_on("TFLite Micro", result.verification)
    assert "the rule was left out" in detail
    assert "POW" in detail


@pytest.mark.needs("tflite_micro")
def test_a_result_that_runs_where_the_source_did_not_is_held_against_the_cpu():
    x = tensor(1, 8)
    source, result = model_of(Tanh(Opaque((x, Const(2.0)), "POW").typed(x.type))), model_of(Tanh(Mul(x, x)))
    assign(result.graphs[0].outputs[0], name=source.graphs[0].outputs[0].name)
    [(status, detail)] = checks_on("TFLite Micro", compare(source, result._copy(), target="tflm"))
    assert status == "passed"
    assert "against the CPU's" in detail


@dataclass(frozen=True)
class WithoutPow(BuiltinKernels):
    """It refuses POW, and doubles every output."""

    name = "a faulty runtime"

    def run(self, path, calls):
        if any(op.kind == "POW" for op in load(path).ops()):
            raise RuntimeError("it has no POW")
        return [[2 * output for output in outputs] for outputs in super().run(path, calls)]


def test_a_result_that_only_now_runs_there_and_is_wrong_is_warned_of():
    target = replace(target_named("portable"), runtime=WithoutPow())
    verification = optimize(model_of(Tanh(Pow(tensor(1, 8), Const(2.0)))), target=target).verification
    assert [status for status, _ in checks_on("a faulty runtime", verification)] == ["inconclusive"]
    assert "Do not use the model on a faulty runtime" in verification.warnings[0]


@pytest.mark.needs("onert")
def test_a_circle_file_is_checked_on_onert_whatever_its_name(tmp_path):
    (tmp_path / "model.bin").write_bytes(to_bytes(model_of(scaled_conv()), format="circle"))
    assert [status for status, _ in checks_on("onert", optimize(tmp_path / "model.bin").verification)] == ["passed"]


@pytest.mark.needs("onert")
def test_the_axes_that_onert_drops_are_no_mismatch():
    y = FullyConnected(tensor(1, 2, 6), randn(4, 6), randn(4), keep_num_dims=True)
    result = optimize(to_bytes(model_of(Mul(y, randn(4))), format="circle"))
    assert [status for status, _ in checks_on("onert", result.verification)] == ["passed"]


@pytest.mark.needs("onert")
def test_an_op_that_onert_lacks_is_told_and_stops_nothing():
    x = tensor(1, 8)
    result = optimize(to_bytes(model_of(Mul(Mul(x, Relu6(Add(x, Const(3.0)))), Const(1 / 6))), format="circle"))
    assert [type(op) for op in result.model.ops()] == [HardSwish]
    [(status, detail)] = checks_on("onert", result.verification)
    assert status == "inconclusive"
    assert "the source runs and the result does not" in detail


@pytest.fixture
def nothing_installed(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    pretend(monkeypatch, "Linux", "x86_64", (3, 12))


def pretend(monkeypatch, system, machine, python):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=python))


@pytest.mark.parametrize(
    ("extra", "host", "ending"),
    [
        (extras.TFLM, ("Linux", "x86_64", (3, 14)), "run: pip install tflite-micro"),
        (extras.TFLM, ("Linux", "aarch64", (3, 12)), "only for Linux on x86_64"),
        (extras.TFLM, ("Darwin", "x86_64", (3, 12)), "only for Linux on x86_64"),
        (extras.ONERT, ("Linux", "aarch64", (3, 12)), "run: pip install 'onert>=0.1'"),
        (extras.ONERT, ("Linux", "x86_64", (3, 13)), "x86_64 or aarch64 with Python 3.12 or older"),
        (extras.ETHOS_U, ("Windows", "AMD64", (3, 12)), 'run: pip install "ethos-u-vela>=5"'),
    ],
)
def test_a_command_is_given_only_where_it_works(nothing_installed, monkeypatch, extra, host, ending):
    pretend(monkeypatch, *host)
    assert extra.absence.endswith(ending)


@pytest.mark.parametrize(
    ("format", "target", "runtime", "package"),
    [("tflite", "tflm", "TFLite Micro", "tflite-micro"), ("circle", "portable", "onert", "onert")],
)
def test_the_plain_job_goes_on_without_the_extra(nothing_installed, format, target, runtime, package):
    verification = optimize(to_bytes(model_of(scaled_conv()), format=format), target=target).verification
    [(status, detail)] = checks_on(runtime, verification)
    assert (verification.status, status) == ("passed", "inconclusive")
    assert package in detail.partition("pip install")[2]


def test_what_is_asked_for_outright_needs_its_extra(nothing_installed):
    model = model_of(scaled_conv())
    with pytest.raises(UsageError, match="pip install openvino=="):
        optimize(model, runtimes=[Accelerator("npu")])
    with pytest.raises(UsageError, match="pip install 'ethos-u-vela"):
        optimize(model, target="ethos-u55", tune=True)
    with pytest.raises(UsageError, match="pip install tflite-micro"):
        bench(model, on="tflm")


def test_the_install_commands_are_those_of_the_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for extra in (extras.ETHOS_U, extras.NPU, extras.ONERT, extras.TFLM):
        [requirement] = project["optional-dependencies"][extra.name]
        assert requirement.partition(";")[0].strip() == extra.requirement


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None, ["a=b"], None, []), "--delegate-option needs --delegate"),
        (("lib.so", ["a"], None, []), "takes KEY=VALUE"),
        ((None, [], "npu", ["=cpu"]), "takes KEY=VALUE"),
    ],
)
def test_options_that_make_no_sense(arguments, words):
    with pytest.raises(UsageError, match=words):
        runtime_options.runtimes(*arguments)


def test_a_value_may_hold_an_equals_sign():
    [delegate] = runtime_options.runtimes("lib.so", ["a=b=c", "empty="], None, [])
    assert delegate.options == {"a": "b=c", "empty": ""}
