"""Every command's answer: as JSON it follows its schema, and on the terminal a model's names stay text."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import circlefuse
from circlefuse.cli.main import app
from circlefuse.formats.declarations import declare_name
from circlefuse.ops import Conv2D, Gelu, Mul, Pow, Relu
from circlefuse.testing import model_of, randn, tensor
from tests.conftest import ROOT
from tests.edit.support import validate

ODD = "[red]:smile:[/b]\x1b[2J\x07\r\n\u202e/"
SHOWN = ODD[:-1].encode("unicode_escape").decode()

COMMANDS = [
    ("inspection", "inspect m.tflite --target tflm --ops"),
    ("bundle", "inspect m.task"),
    ("explanation", "explain m.tflite"),
    ("check", "check m.tflite --target xnnpack --without-op GELU --max-fallbacks 0 --max-size 1M"),
    ("trace", "trace fused.tflite"),
    ("edit", "edit m.tflite -o e.tflite --no-verify --cut-outputs #3"),
    ("diff", "diff m.tflite fused.tflite --layers"),
    ("verification", "verify m.tflite fused.tflite --target xnnpack --inputs x.npy"),
    ("bench", "bench m.tflite fused.tflite --seconds 0.01"),
    ("profile", "profile m.tflite fused.tflite --seconds 0.01"),
    ("report", "optimize m.tflite -o o.tflite --target xnnpack --without-op GELU,TANH,LOGISTIC,EXP"),
    ("bundle", "optimize m.task -o o.task --no-verify"),
    ("batch", "optimize m.task m.tflite -o o/ --no-verify -j 1"),
]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    y = Relu(Mul(Conv2D(tensor(1, 8, 8, 4), randn(4, 1, 1, 4), randn(4)), randn(4)))
    z = Conv2D(y, randn(4, 1, 1, 4), randn(4))
    model = model_of(Gelu(Pow(Mul(z, randn(4)), z)))._copy()
    for index, named in enumerate([*model.graphs[0].inputs, *(op.outputs[0] for op in model.ops())]):
        declare_name(named, f"{ODD}{index}")
    circlefuse.save(model, "m.tflite")
    circlefuse.optimize("m.tflite", verify=False, embed_origin=True).save("fused.tflite")
    with zipfile.ZipFile("m.task", "w") as bundle:
        bundle.write("m.tflite", ODD)
    np.save("x.npy", randn(2, 8, 8, 4).values)

    def run(command):
        with pytest.raises(SystemExit):
            app(command.split())
        return capsys.readouterr().out

    return run


def keys_in(data):
    """But the kinds of op, which are keys of the op counts."""
    if isinstance(data, dict):
        return {key for key in data if key.islower()} | keys_in(list(data.values()))
    return set().union(*map(keys_in, data)) if isinstance(data, list) else set()


def words_in(schema, seen=()):
    text = (ROOT / "schema" / f"{schema}.schema.json").read_text()
    others = set(re.findall(r'"\$ref": "(\w+)\.schema', text)) - {schema, *seen}
    return set(re.findall(r'"(\w+)"', text)).union(*(words_in(other, (schema, *seen)) for other in others))


@pytest.mark.parametrize(("schema", "command"), COMMANDS, ids=[command for _, command in COMMANDS])
def test_an_answer(run, schema, command):
    if command.startswith("optimize"):
        shown, data = run(f"{command} --report r.json"), json.loads(Path("r.json").read_text())
    else:
        shown, data = run(command), json.loads(run(f"{command} --json"))
    assert shown.replace("\n", "").isprintable()
    assert SHOWN in shown
    validate(data, schema)
    assert data["format"] == f"circlefuse-{schema}"
    assert keys_in(data) - words_in(schema) == set()
