"""Working on each model of a bundle, and of the bundles inside it."""

import os
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

from circlefuse.bundles.archive import Archive
from circlefuse.bundles.container import Container, copy
from circlefuse.bundles.litertlm import MAGIC, LiteRtLm
from circlefuse.errors import ModelError, WriteError, about
from circlefuse.formats.files import StrPath, open_source, write_file
from circlefuse.formats.recognize import is_model
from circlefuse.importers.recognition import is_framework_model
from circlefuse.limits import current_limits, exceeded

BUNDLE_VERSION = 1

Work: TypeAlias = Callable[[Path, Path], dict[str, Any]]
"""Gets a model's file, and a path to write its replacement to if it likes. Gives what the listing says of it."""

_HEAD_BYTES = 32
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, TypeError, AttributeError, RuntimeError)


def is_bundle(path: object) -> TypeGuard[StrPath]:
    """By its content. A pipe is none, since looking would use its bytes up."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return _container_type(file.read(_HEAD_BYTES)) is not None and not is_framework_model(path)


def walk_bundle(path: StrPath, work: Work, output: StrPath | None = None) -> dict[str, Any]:
    """The listing, in the format of schema/bundle.schema.json. `output` gets the bundle with the replacements."""
    with tempfile.TemporaryDirectory(prefix="circlefuse-") as folder, about(path):
        result = Path(folder, "result")
        members = _walk(Path(path), result, work, 1)
        if all(member.keys() == {"name", "bytes"} for member in members):
            raise ModelError("not a TFLite or Circle model: it is a zip archive or a bundle that holds none")
        if output is not None:
            write_file(output, [open_source(result if result.exists() else path).blob])
    return {"format": "circlefuse-bundle", "version": BUNDLE_VERSION, "members": members}


def _walk(source: Path, result: Path, work: Work, depth: int) -> list[dict[str, Any]]:
    """`result` is written only if a member was replaced."""
    if depth > current_limits().nesting:
        raise exceeded("nesting", f"bundles lie {depth} deep")
    with source.open("rb") as file, _reading():
        container = (_container_type(file.read(_HEAD_BYTES)) or Archive)(source)
    with closing(container):
        return _walk_members(container, result, work, depth)


def _walk_members(container: Container, result: Path, work: Work, depth: int) -> list[dict[str, Any]]:
    listing: list[dict[str, Any]] = []
    replaced = {}
    for index, (name, size) in enumerate(container.members):
        old, new = (result.with_name(f"{depth}-{index}-{side}") for side in ("old", "new"))
        with about(name):
            head = _head(container, index)
            entry: dict[str, Any] = {"name": name, "bytes": size}
            if is_model(head):
                listing.append(entry | work(_extracted(container, index, old), new))
            elif _container_type(head) is not None:
                inner = _walk(_extracted(container, index, old), new, work, depth + 1)
                listing += [entry, *(member | {"name": f"{name}/{member['name']}"} for member in inner)]
            else:
                listing.append(entry)
        if new.exists():
            replaced[index] = new
    if replaced:
        with _reading():
            container.write(result, replaced)
        for file_written in replaced.values():
            file_written.unlink()
    return listing


def _container_type(head: bytes) -> Callable[[Path], Container] | None:
    """MediaPipe puts a few zeros before its zips, to align the first member."""
    if head.startswith(MAGIC):
        return LiteRtLm
    return Archive if head.lstrip(b"\0").startswith(b"PK\x03\x04") else None


def _head(container: Container, index: int) -> bytes:
    with _reading(), container.open(index) as contents:
        return contents.read(min(_HEAD_BYTES, container.members[index].size))


def _extracted(container: Container, index: int, path: Path) -> Path:
    path.unlink(missing_ok=True)  # an earlier model may still be mapped
    with _reading(), container.open(index) as contents, path.open("wb") as file:
        copy(contents, file, container.members[index].size)
    return path


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ModelError(f"the bundle cannot be read: {error}") from None
    except OSError as error:
        raise WriteError(f"the bundle cannot be unpacked in {tempfile.gettempdir()}: {error.strerror}") from None
