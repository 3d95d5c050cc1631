"""Reading and writing files: mapped on the way in, streamed and atomic on the way out."""

import mmap
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from circlefuse.errors import ModelError, WriteError
from circlefuse.ir import Blob, Format, Source

StrPath = str | os.PathLike[str]


def open_source(path: StrPath) -> Source:
    try:
        with open(path, "rb") as file:
            try:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except (ValueError, OSError):  # empty files and pipes cannot be mapped
                return Source(Blob(file.read()))
            return Source(Blob(memory), os.fspath(path))
    except OSError as error:
        raise ModelError(f"cannot read it: {_cause(error)}") from None


def format_of(path: StrPath) -> Format | None:
    """The format that a file name's extension asks for."""
    formats: dict[str, Format] = {".tflite": "tflite", ".lite": "tflite", ".circle": "circle"}
    return formats.get(Path(path).suffix.lower())


def joined(pieces: Iterable[bytes | Blob]) -> bytes:
    return b"".join(piece.view() if isinstance(piece, Blob) else piece for piece in pieces)


def stream(pieces: Iterable[bytes | Blob], file: BinaryIO) -> None:
    for piece in pieces:
        file.writelines(piece.chunks() if isinstance(piece, Blob) else [piece])


def require_writable(path: StrPath) -> None:
    """Fail now, rather than after the work, if `write_file` clearly will."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise WriteError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise WriteError(f"cannot write {path}: the folder {target.parent} does not exist")


def write_file(path: StrPath, pieces: Iterable[bytes | Blob]) -> None:
    """Replace the file at `path` whole, or leave it as it was. A symbolic link is followed."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".circlefuse-{secrets.token_hex(6)}")
    try:
        require_writable(path)
        if target.exists() and not target.is_file():  # a device or a pipe is written to, not replaced
            with target.open("wb") as file:
                return stream(pieces, file)
        try:
            with draft.open("xb") as file:
                stream(pieces, file)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
    except OSError as error:
        raise WriteError(f"cannot write {path}: {_cause(error)}") from None


def _cause(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
