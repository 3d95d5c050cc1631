import pytest

from tests.formats import bindings as b


@pytest.fixture
def model(tmp_path):
    """A file with one thing to fuse."""
    path = tmp_path / "model.tflite"
    path.write_bytes(b.pack(b.small_model()))
    return path


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """Where this process and its children keep temporary files."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder
