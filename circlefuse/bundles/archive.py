"""MediaPipe's .task: a zip whose members are used where they lie, and so must be stored as they were, and aligned."""

import struct
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from circlefuse.bundles.container import Container, Member, copy
from circlefuse.limits import GIB, current_limits, exceeded

_ALIGNMENT = 16
_LOCAL_HEADER_BYTES, _ZIP64_BYTES = 30, 20
_PADDING_FIELD = struct.Struct("<HHH")  # Android's zipalign has the same: an id, a length and the alignment
_PADDING_ID = 0xD935
_UTF8_NAME = 1 << 11


class Archive(Container):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._archive = zipfile.ZipFile(path)
        self._entries = self._archive.infolist()
        self.members = [Member(entry.filename, entry.file_size) for entry in self._entries]
        if sum(entry.file_size for entry in self._entries) - path.stat().st_size > current_limits().memory * GIB:
            raise exceeded("memory", "its members unpack to too much")

    def open(self, index: int) -> IO[bytes]:
        return self._archive.open(self._entries[index])

    def close(self) -> None:
        self._archive.close()

    def write(self, destination: Path, replaced: Mapping[int, Path]) -> None:
        with destination.open("wb") as file, self._path.open("rb") as old:
            copy(old, file, min(entry.header_offset for entry in self._entries))
            with zipfile.ZipFile(file, "w") as archive, warnings.catch_warnings(action="ignore"):  # of equal names
                archive.comment = self._archive.comment
                for index, entry in enumerate(self._entries):
                    size = replaced[index].stat().st_size if index in replaced else entry.file_size
                    is_large = size > zipfile.ZIP64_LIMIT // 2
                    contents = replaced[index].open("rb") if index in replaced else self.open(index)
                    aligned = _AlignedEntry(entry, file.tell() + _ZIP64_BYTES * is_large)
                    with contents, archive.open(aligned, "w", force_zip64=is_large) as member:
                        copy(contents, member, size)


class _AlignedEntry(zipfile.ZipInfo):
    """An entry like an old one, whose data is aligned if its header lies at `start`."""

    def __init__(self, old: zipfile.ZipInfo, start: int) -> None:
        super().__init__(old.filename, old.date_time)
        self.compress_type, self.comment = old.compress_type, old.comment
        self.create_system, self.external_attr = old.create_system, old.external_attr
        self._name_flag = old.flag_bits & _UTF8_NAME
        self._name = old.orig_filename.encode("utf-8" if self._name_flag else "cp437")
        padding = -(start + _LOCAL_HEADER_BYTES + len(self._name) + _PADDING_FIELD.size) % _ALIGNMENT
        self.extra = _PADDING_FIELD.pack(_PADDING_ID, 2 + padding, _ALIGNMENT) + bytes(padding)

    def _encodeFilenameFlags(self) -> tuple[bytes, int]:  # noqa: N802 - it is zipfile's
        """Loaders compare a name's bytes, and zipfile would recode those that are not marked as UTF-8."""
        return self._name, self.flag_bits | self._name_flag
