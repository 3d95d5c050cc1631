"""Files as people have them, and systems that lack the fast paths."""

import errno
import mmap
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import circlefuse
from circlefuse import ModelError, WriteError
from circlefuse.formats import files
from circlefuse.ops import Add, FullyConnected, Tanh
from circlefuse.testing import model_of, randn, tensor
from tests.formats import bindings as b

posix = pytest.mark.skipif(os.name != "posix", reason="it needs links, pipes or devices")
ROOT = Path(__file__).parents[2]


def optimized(source):
    return circlefuse.to_bytes(circlefuse.optimize(source, verify=False).model)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A file that is mapped, with weights that are copied from file to file."""
    monkeypatch.setattr(files, "_SMALLEST_MAPPED", 1)
    y = Tanh(FullyConnected(tensor(1, 1024), randn(512, 1024)))
    path = tmp_path / "large.tflite"
    circlefuse.save(model_of(Add(FullyConnected(y, randn(4, 512)), randn(4))), path)
    return path


@pytest.mark.parametrize("name", ["a b.tflite", "modèle 模型.TFLITE", "no extension", "[red]x", "\udcff.tflite"])
def test_any_file_name_is_verified_and_written(model, name):
    try:
        path = model.rename(model.with_name(name))
    except OSError:
        pytest.skip("the file system refuses the name")
    expected, result = optimized(path), circlefuse.optimize(path)
    assert result.verification.status == "passed"
    result.save(path)
    assert path.read_bytes() == expected


@pytest.mark.parametrize("name", [b"", b"\xff\xfe", b"\x1b[2J[bold]\n"])
def test_any_tensor_name_is_kept_and_stays_text(cli, tmp_path, name):
    source = b.small_model()
    for entry in source.subgraphs[0].tensors:
        entry.name = name
    (tmp_path / "in.tflite").write_bytes(b.pack(source))
    done = cli("optimize", "in.tflite", "-o", "out.tflite", "--trace", "trace.json")
    assert "Verified" in done.stdout
    assert "\x1b" not in done.stdout + cli("trace", "trace.json").stdout
    (graph,) = b.unpack((tmp_path / "out.tflite").read_bytes()).subgraphs
    assert [entry.name for entry in graph.tensors] == [name] * 4


@posix
def test_a_link_stays_a_link_and_its_target_keeps_its_mode(model):
    link, expected = model.with_name("link.tflite"), optimized(model)
    link.symlink_to(model.name)
    model.chmod(0o640)
    circlefuse.optimize(link, verify=False).save(link)
    assert link.is_symlink()
    assert (model.read_bytes(), model.stat().st_mode & 0o777) == (expected, 0o640)


@posix
def test_pipes_are_read_and_written(model):
    pipe, received = model.with_name("pipe"), []
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(model.read_bytes(),)).start()
    result = circlefuse.optimize(pipe)
    assert result.verification.status == "passed"
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()))
    reader.start()
    result.save(pipe)
    reader.join()
    assert received == [optimized(model)]


@pytest.mark.parametrize("name", [".", "missing", "x" * 5000, "a\0b", pytest.param("/dev/zero", marks=posix)])
def test_what_cannot_be_read_is_one_error(tmp_path, name):
    with pytest.raises(ModelError, match="cannot read it"):
        circlefuse.load(tmp_path / name)


@pytest.mark.parametrize("name", [".", "missing/out.tflite", "model.tflite/out.tflite", "x" * 5000, "a\0b"])
def test_what_cannot_be_written_is_one_error(model, name):
    with pytest.raises(WriteError, match="cannot write"):
        circlefuse.save(model, model.parent / name)
    assert list(model.parent.iterdir()) == [model]


@posix
def test_a_read_only_folder_is_read_from_and_refused_early_as_a_destination(model, monkeypatch):
    model.parent.chmod(0o555)
    try:
        if os.geteuid() == 0:  # modes do not bind root
            monkeypatch.setattr(os, "access", lambda path, _: Path(path) != model.parent)
        assert circlefuse.optimize(model).verification.status == "passed"
        assert list(model.parent.iterdir()) == [model]
        with pytest.raises(WriteError, match="read-only"):
            files.require_writable(model.with_name("out.tflite"))
    finally:
        model.parent.chmod(0o755)


def test_a_model_whose_file_was_replaced_is_verified_against_what_was_read(model, large):
    loaded = circlefuse.load(large)
    model.replace(large)
    assert circlefuse.optimize(loaded).verification.status == "passed"


def refuse(*_, **__):
    raise OSError(errno.EXDEV, "not on this file system")


class Unmappable(mmap.mmap):
    __new__ = refuse


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (os, "O_TMPFILE", None),
        (os, "link", refuse),
        (mmap, "MADV_DONTNEED", None),
        (mmap, "mmap", Unmappable),
    ],
)
def test_each_fast_path_has_a_fallback(large, monkeypatch, owner, name, replacement):
    expected = optimized(large.read_bytes())
    if replacement is None:
        monkeypatch.delattr(owner, name, raising=False)
    else:
        monkeypatch.setattr(owner, name, replacement, raising=False)
    circlefuse.optimize(large, verify=False).save(large)
    assert large.read_bytes() == expected
    assert list(large.parent.iterdir()) == [large]


def test_an_input_is_replaced_where_an_open_file_cannot_be(large, monkeypatch):
    def replace(draft, target, rename=os.replace):
        if any(Path(file.path) == target for file in psutil.Process().open_files()):
            raise PermissionError(errno.EACCES, "The file is in use")
        rename(draft, target)

    expected = optimized(large.read_bytes())
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(files, "_CAN_REPLACE_MAPPED_FILES", False)
    circlefuse.optimize(large, verify=False).save(large)
    assert large.read_bytes() == expected
    monkeypatch.setattr(files, "_CAN_REPLACE_MAPPED_FILES", True)
    with pytest.raises(WriteError, match="in use"):
        circlefuse.save(large, large)


def test_a_run_needs_neither_fork_nor_the_resource_module(model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nsys.modules['resource'] = None\nvars(os).pop('fork', None)\n"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    command = [sys.executable, "-m", "circlefuse", "optimize", model, "-o", model]
    assert "Verified" in subprocess.run(command, env=environment, capture_output=True, text=True).stdout
