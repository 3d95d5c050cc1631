"""Bytes that stay where they are until someone reads them."""

import mmap
from collections.abc import Iterator
from typing import TypeAlias

Memory: TypeAlias = bytes | mmap.mmap

_CHUNK = 2 << 20  # writing a mapped file in such pieces beats the kernel's copy to another offset


class Blob:
    """A span of a mapped file or of bytes in memory. Tensors that share a buffer share a blob."""

    __slots__ = ("memory", "size", "start")

    def __init__(self, memory: Memory, start: int = 0, size: int | None = None) -> None:
        self.memory = memory
        self.start = start
        self.size = len(memory) - start if size is None else size

    def __bytes__(self) -> bytes:
        return self.memory[self.start : self.start + self.size]

    def view(self) -> memoryview:
        return memoryview(self.memory)[self.start : self.start + self.size]

    def chunks(self) -> Iterator[memoryview]:
        """The contents piece by piece, without leaving a mapped file resident."""
        end = self.start + self.size
        for start in range(self.start, end, _CHUNK):
            stop = min(start + _CHUNK, end)
            yield memoryview(self.memory)[start:stop]
            self._release(start, stop)

    def _release(self, start: int, stop: int) -> None:
        if stop - start >= mmap.PAGESIZE and isinstance(self.memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            start -= start % _CHUNK  # reading a page maps its neighbours again
            self.memory.madvise(mmap.MADV_DONTNEED, start, stop - start)
