"""What is written is what was checked and reported."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import circlefuse
from circlefuse.cli import console
from circlefuse.formats import write_model
from circlefuse.ir import Const
from circlefuse.ops import Abs, Add, Mean, Mul, Relu, Rsqrt, Tanh
from circlefuse.targets import TARGETS
from circlefuse.testing import model_of, randn, tensor
from circlefuse.verify import reading_back
from tests.edit.support import validate

needs_a_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="the system has no /dev/full")


@pytest.mark.parametrize("name", ["convnet", "convnet_int8"])
def test_the_other_format_is_run_and_its_size_reported(cli, testdata, tmp_path, name):
    shown = cli("optimize", testdata / f"{name}.tflite", "-o", "m.circle", "--report", "r.json").stdout
    assert "from tflite to circle. Reading the file back gives identical outputs" in shown
    assert json.loads((tmp_path / "r.json").read_text())["after"]["bytes"] == (tmp_path / "m.circle").stat().st_size


def test_ops_that_only_circle_has_never_go_into_a_tflite_file(tmp_path):
    x = tensor(1, 4, 8)
    variance = Mean(Mul(x, x), Const(np.array([-1], np.int32)), keep_dims=True)
    model = model_of(Mul(Mul(x, Rsqrt(Add(variance, Const(np.float32(1e-6))))), randn(8)))
    with pytest.raises(circlefuse.ConversionError, match=r"write it to a \.circle file"):
        circlefuse.optimize(model, target="circle", format="tflite", verify=False)
    result = circlefuse.optimize(model, target="circle", verify=False)
    with pytest.raises(circlefuse.ConversionError, match="RMS_NORM"):
        result.save(tmp_path / "m.tflite")
    result.save(tmp_path / "m")
    assert (result.format, circlefuse.load(tmp_path / "m").format) == ("circle", "circle")
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.skipif(os.name == "nt", reason="it needs a pseudo-terminal")
def test_on_a_terminal_lines_break_between_words(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = os.openpty()
    with open(writer, "w") as terminal, contextlib.redirect_stdout(terminal):
        console.show(["outputs differ by 2.1e-07 of their size"])
        assert os.read(reader, 1000).decode().splitlines()[-1] == "their size"
    os.close(reader)


def test_a_wrong_conversion_is_caught(monkeypatch):
    def lose_abs(_, format):
        return write_model(model_of(Tanh(Relu(tensor(4, 4)))), format)

    monkeypatch.setattr(reading_back, "write_model", lose_abs)
    with pytest.raises(circlefuse.VerificationError, match=r"written as circle, .* outputs differ"):
        circlefuse.optimize(model_of(Tanh(Abs(tensor(4, 4)))), format="circle")


def test_origins_are_embedded_where_nothing_is_gained(cli, testdata):
    shown = cli("optimize", testdata / "convnet_int8.tflite", "-o", "m.tflite", "--embed-origin").stdout
    assert "Origin tables were added. Reading the file back" in shown
    assert "unchanged" not in shown
    assert "0:0 CONV_2D" in cli("trace", "m.tflite").stdout


def test_an_edit_reports_the_file_that_it_wrote(cli, testdata, tmp_path):
    shown = cli("edit", testdata / "resnet.tflite", "-o", "m.circle", "--batch", "1", "--json").stdout
    after = json.loads(shown)["after"]
    assert (after["file_format"], after["bytes"]) == ("circle", (tmp_path / "m.circle").stat().st_size)


@needs_a_full_device
def test_a_report_that_fails_late_leaves_the_destination_alone(cli, testdata, tmp_path):
    cli("optimize", testdata / "convnet.tflite", "-o", "m.tflite", "--report", "/dev/full", "--no-verify", status=2)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        ["-o", "out/", "--report", "missing/r.json"],
        ["-o", "m.tflite", "--report", "r.json", "--trace", "r.json"],
        ["-o", "m.tflite", "--report", "x.npz", "--inputs", "x.npz"],
    ],
)
def test_a_report_that_must_fail_is_refused_before_the_work(cli, testdata, tmp_path, arguments):
    assert cli("optimize", testdata / "convnet.tflite", *arguments, "--no-verify", status=2).stderr.count("\n") == 1
    assert not os.listdir(tmp_path)


@needs_a_full_device
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_full_standard_output_gets_one_line(testdata, flags):
    command = [sys.executable, "-m", "circlefuse", "inspect", testdata / "convnet.tflite", *flags]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, cwd=testdata.parent, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "circlefuse: cannot print the result: no space left on device\n")


def test_json_follows_its_schema(cli, testdata, tmp_path):
    model = testdata / "convnet_int8.tflite"
    validate(json.loads(cli("verify", model, model, "--target", "xnnpack", "--json").stdout), "verification")
    validate(json.loads(cli("explain", model, "--json").stdout), "explanation")
    cli("optimize", model, "missing", "-o", "out", "--report", "out/all.json", "--no-verify", status=2)
    validate(json.loads((tmp_path / "out" / "all.json").read_text()), "batch")


def test_explain_names_each_op_once(cli, testdata):
    lines = cli("explain", testdata / "convnet_int8.tflite").stdout.splitlines()
    ops = [line for line in lines if not line.startswith(" ")]
    assert len(ops) == len(set(ops)) < len(lines) / 2


def test_the_help_names_every_target(cli):
    shown = cli("optimize", "--help").stdout
    assert all(name in shown for name in TARGETS)
