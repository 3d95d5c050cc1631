"""The manual's examples run, and what it says exists."""

import inspect
import re
import runpy
import shlex
import subprocess
import sys

import pytest

import circlefuse.api
from tests.conftest import ROOT

PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
OWN_TESTS = ("writing-a-rule.md", "circle2circle.md")  # their examples build on files that their own tests make

MAKE_KERAS_FILES = """
import keras, numpy
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.BatchNormalization()])
model.save("model.keras")
model.export("saved_model")
numpy.savez("samples.npz", numpy.random.default_rng(0).standard_normal((32, 8), numpy.float32))
"""


def examples(language):
    for name, text in sorted(PAGES.items()):
        for index, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", text, re.S) if name not in OWN_TESTS else ()
        ):
            modules = ("keras", "tensorflow"), ("--tune", "ethosu"), ("--target tflm --layers", "tflite_micro")
            needs = [module for word, module in modules if word in code]
            yield pytest.param(code, id=f"{name}-{index}", marks=pytest.mark.needs(*needs))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "testdata").symlink_to(ROOT / "testdata")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", list(examples("sh")))
def test_a_command_line_example(code, checkout, cli):
    if "keras" in code:
        subprocess.run([sys.executable, "-c", MAKE_KERAS_FILES], check=True, capture_output=True)
    for line in code.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "circlefuse"
        cli(*arguments)


@pytest.mark.parametrize("code", list(examples("python")))
def test_a_python_example(code, checkout):
    exec(code, {"__name__": "example"})


def test_the_rules_page_is_what_the_docstrings_give():
    generated = runpy.run_path(str(ROOT / "docs" / "generate_rules.py"))["render"]()
    assert PAGES["rules.md"] == generated, "run `python docs/generate_rules.py`"


def test_every_public_name_is_in_the_manual():
    assert [name for name in circlefuse.api.__all__ if f"`{name}" not in PAGES["python.md"]] == []


def test_the_manual_gives_each_functions_parameters():
    for name in circlefuse.api.__all__:
        if inspect.isfunction(function := getattr(circlefuse, name)):
            documented = re.search(rf"`{name}\((.*?)\)`", PAGES["python.md"])[1].replace("=None", "")
            assert set(re.findall(r"\w+", documented)) == set(inspect.signature(function).parameters), name


@pytest.mark.parametrize("name", ["Model", "Graph", "Tensor", "TensorType", "Origin"])
def test_every_member_without_an_underscore_is_in_the_manual(name):
    model = circlefuse.load(ROOT / "testdata" / "convnet.tflite")
    graph = model.graphs[0]
    examples = model, graph, graph.inputs[0], graph.inputs[0].type, graph.nodes()[0].origin
    (example,) = (each for each in examples if type(each) is getattr(circlefuse, name))
    section = PAGES["graph.md"].partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    assert [m for m in dir(example) if not m.startswith("_") and not re.search(rf"`{m}\b", section)] == []


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", re.sub(r"`[^`]*`", "", text)):
            assert (folder / (path or name)).exists(), f"{name} links to {path}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(path.rpartition("/")[2] or name, ""), re.M)
            assert not anchor or anchor in [h.lower().replace(" ", "-").replace("`", "") for h in headings], (
                f"{name}: #{anchor}"
            )
