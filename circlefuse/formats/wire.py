"""Flatbuffers as plain data.

A table is a dict of the fields that it holds. Enums are names, vectors are tuples, vectors of
bytes are `Blob`s, and vectors of tables are lists. An enum value newer than the layout stays a number.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from struct import Struct
from typing import NamedTuple, NoReturn, TypeVar

from circlefuse.errors import ModelError
from circlefuse.ir import Blob, Wire

_K = TypeVar("_K", bound=Hashable)
_T = TypeVar("_T")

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


class Numbered(dict[int, _T]):
    """Things that a file refers to by index. Any other index is damage."""

    def __init__(self, things: Iterable[_T], what: str) -> None:
        super().__init__(enumerate(things))
        self._what = what

    def __missing__(self, index: int) -> NoReturn:
        raise ModelError(f"the file is damaged: it refers to {self._what} {index}, and has {len(self)}")

    def at(self, indices: Iterable[int]) -> tuple[_T, ...]:
        return tuple(map(self.__getitem__, indices))


def by_group(keys: Sequence[_K], work: Callable[[_K, list[int]], Iterable[_T]]) -> list[_T]:
    """Work on the indices that have the same key together, and give the results in the order of the keys."""
    if len(set(keys)) == 1:
        return list(work(keys[0], list(range(len(keys)))))
    groups: defaultdict[_K, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    results = {key: iter(work(key, indices)) for key, indices in groups.items()}
    return list(map(next, map(results.__getitem__, keys)))


@lru_cache(maxsize=256)
def vector_layout(length: int, code: str) -> Struct:
    """That of a vector's elements, which follow its length."""
    return Struct(f"<{length}{code}")


def text(raw: bytes) -> str:
    """Names need not be UTF-8, and must come back byte for byte."""
    return raw.decode("utf-8", "surrogateescape")


def raw_text(string: str) -> bytes:
    return string.encode("utf-8", "surrogateescape")
