"""Loading and saving."""

import os
from typing import TypeAlias, get_args

from circlefuse.errors import UsageError, about
from circlefuse.formats import Pieces, pieces_of, read_model
from circlefuse.formats.files import StrPath, format_of, joined, open_source, write_file
from circlefuse.formats.stripping import stripped
from circlefuse.ir import Blob, Format, Model, Source

ModelLike: TypeAlias = StrPath | bytes | bytearray | memoryview | Model


def load(model: ModelLike) -> Model:
    """Read a model from a path or from bytes. The format is told by content."""
    if isinstance(model, Model):
        return read_model(model._source or Source(Blob(to_bytes(model))))
    if isinstance(model, bytes | bytearray | memoryview):
        return read_model(Source(Blob(bytes(model))))
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"a model is a path, bytes or a Model, not {type(model).__name__}")
    with about(model):
        return read_model(open_source(model))


def save(model: ModelLike, path: StrPath, *, format: Format | None = None, strip_names: bool = False) -> None:
    """Replace the file at `path` atomically. Unless `format` is given, the extension picks it."""
    write_file(path, _contents(model, format or format_of(path), strip_names))


def to_bytes(model: ModelLike, *, format: Format | None = None, strip_names: bool = False) -> bytes:
    """The file that `save` would write, in the model's own format unless another is given."""
    return joined(_contents(model, format, strip_names))


def _contents(model: ModelLike, format: Format | None, strip_names: bool) -> Pieces:
    require_format(format)
    loaded = model if isinstance(model, Model) else load(model)
    return pieces_of(stripped(loaded) if strip_names else loaded, format)


def require_format(format: Format | None) -> None:
    if format not in (None, *get_args(Format)):
        raise UsageError(f"there is no format {format!r}; choose tflite or circle")
