"""Reading and writing files: mapped on the way in, streamed and atomic on the way out."""

import contextlib
import json
import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from circlefuse.errors import ModelError, WriteError
from circlefuse.ir import Blob, Format, Source

StrPath = str | os.PathLike[str]

_SMALLEST_MAPPED = 16 << 20  # a smaller file is read, and is then safe from whatever happens to it
_CAN_REPLACE_MAPPED_FILES = os.name != "nt"
_OPEN_FILES = "/proc/self/fd"


def open_source(path: StrPath) -> Source:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode):  # it may never end
                raise ModelError("cannot read it: it is a device")
            memory = _mapped(file) if status.st_size >= _SMALLEST_MAPPED else file.read()
            return Source.of_file(Blob(memory), os.path.realpath(path), status)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read it: {_cause(error)}") from None


def read_text(path: StrPath, errors: str = "replace") -> str:
    """UTF-8, or the UTF-16 that Windows' shells write, with or without a byte order mark."""
    data = bytes(open_source(path).blob)
    return data.decode(json.detect_encoding(data), errors)


def _mapped(file: BinaryIO) -> bytes | mmap.mmap:
    with contextlib.suppress(OSError):  # some file systems cannot map
        if _CAN_REPLACE_MAPPED_FILES:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with tempfile.TemporaryFile() as copy:  # so that the result can be saved over its source
            shutil.copyfileobj(file, copy)
            copy.flush()
            return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    file.seek(0)
    return file.read()


def format_of(path: StrPath) -> Format | None:
    """The format that a file name's extension asks for."""
    formats: dict[str, Format] = {".tflite": "tflite", ".lite": "tflite", ".circle": "circle"}
    return formats.get(Path(path).suffix.lower())


def joined(pieces: Iterable[bytes | Blob]) -> bytes:
    return b"".join(piece.view() if isinstance(piece, Blob) else piece for piece in pieces)


def require_writable(path: StrPath) -> None:
    """Fail now, rather than after the work, if `write_file` clearly will."""
    if os.path.isdir(path):
        raise WriteError(f"cannot write {path}: it is a folder")
    if _is_stream(path):
        return
    if _is_descriptor(path):
        raise WriteError(f"cannot write {path}: it is closed")
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise WriteError(f"cannot write {path}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise WriteError(f"cannot write {path}: the folder {folder} is read-only")


def write_file(path: StrPath, pieces: Iterable[bytes | Blob]) -> None:
    """Replace the file at `path` whole, or leave it as it was. A symbolic link is followed."""
    try:
        require_writable(path)
        if _is_stream(path):
            with open(path, "ab" if os.path.isfile(path) else "wb") as file:  # a file may be redirected to with >>
                _stream(pieces, file)
        else:
            _replace(Path(os.path.realpath(path)), list(pieces))
    except (OSError, ValueError) as error:
        raise WriteError(f"cannot write {path}: {_cause(error)}") from None


def _is_stream(path: StrPath) -> bool:
    """A device, a pipe or a file that the caller holds open is written to, not replaced."""
    return os.path.exists(path) and (not os.path.isfile(path) or _is_descriptor(path))


def _is_descriptor(path: StrPath) -> bool:
    whole = os.path.abspath(path)
    return whole in ("/dev/stdout", "/dev/stderr") or os.path.dirname(whole) in ("/dev/fd", _OPEN_FILES)


def _replace(target: Path, pieces: Sequence[bytes | Blob]) -> None:
    draft = target.with_name(f".circlefuse-{os.urandom(6).hex()}")
    try:
        if not _write_unnamed(draft, pieces):
            with draft.open("xb") as file:
                _stream(pieces, file)
        with contextlib.suppress(OSError):  # there may be no old file, or no modes on this file system
            shutil.copymode(target, draft)
        draft.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _write_unnamed(draft: Path, pieces: Sequence[bytes | Blob]) -> bool:
    """Name the file only once it is whole, so that not even SIGKILL leaves a part. False where that cannot be done."""
    with contextlib.ExitStack() as stack:
        try:
            open_files = os.open(_OPEN_FILES, os.O_RDONLY)
            stack.callback(os.close, open_files)
            file = stack.enter_context(open(os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb"))
        except (AttributeError, OSError):
            return False
        _stream(pieces, file)
        file.flush()
        try:
            os.link(str(file.fileno()), draft, src_dir_fd=open_files)
        except OSError:
            return False
        return True


def _stream(pieces: Iterable[bytes | Blob], file: BinaryIO) -> None:
    for piece in pieces:
        if isinstance(piece, Blob):
            file.writelines(piece.chunks())
        else:
            file.write(piece)


def _cause(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).lower()
