"""What every kind of bundle is."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol


class Member(NamedTuple):
    name: str
    """Only ever shown. A member goes by its index, so that no name becomes a path."""
    size: int


class Container(Protocol):
    members: Sequence[Member]

    @abstractmethod
    def open(self, index: int) -> IO[bytes]:
        """A stream that starts with a member's contents, and may go on past them."""

    @abstractmethod
    def write(self, destination: Path, replaced: Mapping[int, Path]) -> None:
        """The same bundle, with these files in the place of some members."""

    def close(self) -> None:
        """For one that holds its file open."""


def copy(source: IO[bytes], destination: IO[bytes], size: int) -> None:
    while size:
        if not (chunk := source.read(min(size, 1 << 23))):
            raise EOFError("it is truncated")
        size -= destination.write(chunk)
