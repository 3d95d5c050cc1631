import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import circlefuse
from circlefuse.ir import FLOAT32, INT32
from circlefuse.ops import Abs, Mul, Neg, Relu, Slice, Tanh, vector
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.testing import model_of, tensor

ROOT = Path(__file__).parents[2]
CONVNET = ROOT / "testdata" / "convnet.tflite"

WRONG_RULE = """
from circlefuse.authoring import Match, rule
from circlefuse.ops import Abs

@rule
def lose_abs(op: Abs, m: Match):
    return op.x
"""


def kinds(path):
    return [op.kind for op in circlefuse.load(path).ops()]


def test_the_main_job(cli, tmp_path):
    output = cli("optimize", CONVNET, "-o", "fused.tflite", "--report", "report.json").stdout
    report = json.loads((tmp_path / "report.json").read_text())
    jsonschema.validate(report, json.loads((ROOT / "schema" / "report.schema.json").read_text()))
    assert (report["before"]["compute_ops"], report["verification"]["status"]) == (15, "passed")
    assert report["after"]["compute_ops"] == len(kinds(tmp_path / "fused.tflite")) <= 7
    assert report["after"]["bytes"] == (tmp_path / "fused.tflite").stat().st_size
    assert "Verified: the model on XNNPACK" in output


def test_a_second_run_in_place_changes_nothing(cli, tmp_path):
    shutil.copy(CONVNET, tmp_path / "m.tflite")
    assert "Not verified" in cli("optimize", "m.tflite", "-o", "m.tflite", "--no-verify").stdout
    first = (tmp_path / "m.tflite").read_bytes()
    assert "Nothing to gain" in cli("optimize", "m.tflite", "-o", "m.tflite").stdout
    assert (tmp_path / "m.tflite").read_bytes() == first != CONVNET.read_bytes()
    assert os.listdir(tmp_path) == ["m.tflite"]


def test_the_extension_picks_the_format_and_the_content_tells_it(cli, tmp_path):
    cli("convert", CONVNET, "-o", "m.circle")
    assert (tmp_path / "m.circle").read_bytes()[4:8] == b"CIR0"
    (tmp_path / "m.circle").rename(tmp_path / "misnamed.tflite")
    cli("convert", "misnamed.tflite", "-o", "back.tflite")
    assert (tmp_path / "back.tflite").read_bytes()[4:8] == b"TFL3"
    assert kinds(tmp_path / "back.tflite") == kinds(CONVNET)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (CONVNET.read_bytes()[:3000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "HTML"),
        (b"\x08\x08\x12\x07pytorch\x1a\x032.1", "ONNX"),
        (b"\x89HDF\r\n\x1a\n" + bytes(20), "Keras"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(cli, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "m.tflite").write_bytes(content)
    (tmp_path / "out.tflite").write_bytes(b"earlier")
    (line,) = cli("optimize", "m.tflite", "-o", "out.tflite", status=2).stderr.splitlines()
    assert "m.tflite" in line
    assert cause in line
    assert (tmp_path / "out.tflite").read_bytes() == b"earlier"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-o", "missing/out.tflite"], "does not exist"),
        (["-o", "."], "is a folder"),
        (["-o", "out.tflite", "--skip", "fold_afine"], "did you mean fold_affine"),
        (["-o", "out.tflite", "--target", "tpu"], "portable"),
        (["-o", "out.tflite", "--report", "out.tflite"], "overwritten"),
    ],
)
def test_a_wrong_argument_gets_one_line(cli, tmp_path, arguments, cause):
    (line,) = cli("optimize", CONVNET, *arguments, status=2).stderr.splitlines()
    assert cause in line
    assert not os.listdir(tmp_path)


def test_a_mismatch_writes_nothing_and_names_the_rewrite(cli, tmp_path):
    (tmp_path / "mine.py").write_text(WRONG_RULE)
    circlefuse.save(model_of(Tanh(Abs(Tanh(tensor(4, 4))))), tmp_path / "m.tflite")
    assert "lose_abs" in cli("optimize", "m.tflite", "-o", "out.tflite", "--rules", "mine.py", status=1).stderr
    assert not (tmp_path / "out.tflite").exists()


def test_verify_tells_the_three_outcomes_apart(cli, tmp_path):
    x = tensor(4, 4)
    for name, y in {"a": Tanh(Abs(x)), "b": Tanh(Relu(x)), "dead": Relu(Neg(Abs(x)))}.items():
        circlefuse.save(model_of(y), tmp_path / name)
    assert "Verified" in cli("verify", "a", "a").stdout
    assert "Mismatch" in cli("verify", "a", "b", status=1).stdout
    assert "Not verified" in cli("verify", "dead", "dead", status=3).stdout


def test_rules_lists_every_formula(cli):
    lines = cli("rules").stdout.splitlines()
    assert len(lines) == len(PIPELINE.rules)
    assert all("⇒" in line for line in lines)


def test_only_runs_one_rule(cli, tmp_path):
    cli("optimize", CONVNET, "-o", "out.tflite", "--only", "mul_add_to_depthwise", "--no-verify")
    assert kinds(tmp_path / "out.tflite").count("DEPTHWISE_CONV_2D") >= 3


def test_explain_names_the_flag(cli):
    assert "[--requantize]" in cli("explain", ROOT / "testdata" / "convnet_int8.tflite").stdout
    entries = json.loads(cli("explain", ROOT / "testdata" / "resnet.tflite", "--json").stdout)["declined"]
    assert "--enable fuse_residual_conv" in {entry["flag"] for entry in entries}


def test_trace_answers_both_questions_from_a_dump_or_a_model(cli):
    cli("optimize", CONVNET, "-o", "out.tflite", "--trace", "trace.json", "--embed-origin", "--no-verify")
    mul = kinds(CONVNET).index("MUL")
    (heir,) = json.loads(cli("trace", "trace.json", "--source", mul, "--json").stdout)["ops"]
    made = cli("trace", "out.tflite", "--op", heir["index"]).stdout
    assert f"0:{mul} MUL" in made
    assert "made by fold_affine" in made
    assert "no origin tables" in cli("trace", CONVNET, status=2).stderr
    assert "has no op" in cli("trace", "trace.json", "--op", "99", status=2).stderr


def test_many_models_and_a_bad_one(cli, tmp_path):
    (tmp_path / "models" / "deep").mkdir(parents=True)
    shutil.copy(CONVNET, tmp_path / "models" / "deep" / "no extension")
    (tmp_path / "models" / "bad.tflite").write_bytes(b"<html>")
    (tmp_path / "models" / "notes.txt").write_text("not a model")
    done = cli("optimize", "models", CONVNET, "-o", "out", "--report", "all.json", status=2)
    assert "2 of 3 models written" in done.stdout
    assert "bad.tflite" in done.stderr
    written = sorted(str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*"))
    assert written == ["convnet.tflite", "deep", os.path.join("deep", "no extension")]
    assert [bool(entry["error"]) for entry in json.loads((tmp_path / "all.json").read_text())["models"]] == [1, 0, 0]


def test_two_models_may_not_share_an_output(cli, tmp_path):
    shutil.copy(CONVNET, tmp_path)
    assert "both be written" in cli("optimize", CONVNET, "convnet.tflite", "-o", "out", status=2).stderr


def test_version_and_help_import_no_numpy(cli):
    assert cli("--version").stdout == f"circlefuse {circlefuse.__version__}\n"
    command = [sys.executable, "-X", "importtime", "-m", "circlefuse", "--help"]
    imported = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    assert "circlefuse.cli.optimize" in imported
    assert "numpy" not in imported
    assert "ai_edge_litert" not in imported


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("opt", ["optimize"]),
        ("optimize m --verify-e", ["--verify-each"]),
        ("inspect m --limit time --target xn", ["xnnpack"]),
        ("optimize m --max-memory 3x --skip fold_affine_f", ["fold_affine_forward"]),
    ],
)
def test_the_shell_completes_commands_options_targets_and_rules(cli, monkeypatch, line, offered):
    monkeypatch.setenv("_CIRCLEFUSE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"circlefuse {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    assert cli().stdout.split() == offered


def test_the_api_takes_paths_or_bytes_and_leaves_its_input_unchanged(tmp_path):
    data = CONVNET.read_bytes()
    model = circlefuse.load(data)
    results = [circlefuse.optimize(source, verify=False) for source in (CONVNET, str(CONVNET), data, model, model)]
    assert len({circlefuse.to_bytes(result.model) for result in results}) == 1
    assert circlefuse.to_bytes(model) == data
    assert len(list(model.ops())) == 15
    circlefuse.save(data, tmp_path / "copy.circle")
    assert circlefuse.compare(data, tmp_path / "copy.circle").status == "passed"
    with pytest.raises(circlefuse.UsageError):
        circlefuse.load(42)


def test_explain_offers_no_target_that_would_leave_the_model_to_the_cpu():
    def flags(dtype):
        x = tensor(2, 8, dtype=dtype)
        halves = (Slice(x, vector((0, start)), vector((2, 4))) for start in (0, 4))
        return {declined.flag for declined in circlefuse.explain(model_of([Mul(h, h) for h in halves]))}

    assert "--target xnnpack" in flags(FLOAT32) - flags(INT32)


def test_verify_names_the_flag_that_a_requantized_result_needs(cli, testdata, tmp_path):
    source = testdata / "convnet_int8.tflite"
    circlefuse.optimize(source, requantize=True, verify=False).save(tmp_path / "b.tflite")
    assert "If B was made with --requantize" in cli("verify", source, "b.tflite", status=1).stdout
