"""Flatbuffers as plain data.

A table is a dict of the fields that it holds. Enums are names, vectors are tuples, vectors of
bytes are `Blob`s, and vectors of tables are lists. An enum value newer than the layout stays a number.
"""

from typing import NamedTuple

from circlefuse.ir import Blob, Wire

TAG = "tag of "
"""Before the name of a union, it names the cell that says which member that holds."""


class Union(NamedTuple):
    table: str
    fields: Wire | None
    """None if the file has the tag alone."""


class Foreign(NamedTuple):
    """A union member newer than the layout. It survives as the old bytes, pointed at from outside."""

    description: str
    tag: int
    span: Blob
    position: int
    """Where the table starts in the memory that `span` is a part of."""


class Outside(NamedTuple):
    """Stands for the absolute offset of bytes that are stored after the flatbuffer."""

    blob: Blob


def text(raw: bytes) -> str:
    """Names need not be UTF-8, and must come back byte for byte."""
    return raw.decode("utf-8", "surrogateescape")


def raw_text(string: str) -> bytes:
    return string.encode("utf-8", "surrogateescape")
