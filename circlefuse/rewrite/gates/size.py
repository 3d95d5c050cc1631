"""Keeping the file from growing."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from circlefuse.ir import Blob, Const, Decline, Model, Op
from circlefuse.rewrite.gates.gate import Gate
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.rule import Tag

_LEAST_ROOM = 16 << 10
_GROWTH_SHARE = 0.03
_COPIES_SHARE = 0.01


class SizeGate(Gate):
    """Bounds what all rewrites together add to the weights, and more tightly their copies of weights still in use."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._readers = dict(Counter(_blobs(model.ops())))
        size = sum(blob.size for blob in self._readers)
        self._change = lru_cache(maxsize=1)(_change)  # a commit follows its check
        self._room = max(_LEAST_ROOM, _GROWTH_SHARE * size)
        self._room_for_copies = max(_LEAST_ROOM, _COPIES_SHARE * size)

    def check(self, patch: Patch) -> None:
        growth, copied = self._growth(patch, self._change(patch))
        if growth > self._room or copied > self._room_for_copies:
            raise Decline(f"the file would grow by {growth:,} bytes")

    def commit(self, patch: Patch) -> None:
        change = self._change(patch)
        self._charge(patch, change, 1)
        self._count(change, 1)

    def revert(self, patch: Patch) -> None:
        change = self._change(patch)
        self._count(change, -1)
        self._charge(patch, change, -1)

    def _count(self, change: Mapping[Blob, int], sign: int) -> None:
        for blob, more in change.items():
            self._readers[blob] = self._readers.get(blob, 0) + sign * more

    def _charge(self, patch: Patch, change: Mapping[Blob, int], sign: int) -> None:
        growth, copied = self._growth(patch, change)
        self._room -= sign * growth
        self._room_for_copies -= sign * copied

    def _growth(self, patch: Patch, change: Mapping[Blob, int]) -> tuple[int, int]:
        """The bytes added, and how many of them are due to old weights that stay for other readers."""
        if patch.forced or Tag.GROWS_FILE in patch.tags:
            return 0, 0
        growth = left_behind = 0
        for blob, more in change.items():
            if not (readers := self._readers.get(blob)):
                growth += blob.size if more else 0
            elif readers == -more:
                growth -= blob.size
            elif more < 0:
                left_behind += blob.size
        return growth, max(min(growth, left_behind), 0)


def _change(patch: Patch) -> dict[Blob, int]:
    """How many more readers each buffer has after the patch."""
    change: dict[Blob, int] = {}
    for ops, step in ((patch.entering, 1), (patch.leaving, -1)):
        for blob in _blobs(ops):
            change[blob] = change.get(blob, 0) + step
    return change


def _blobs(ops: Iterable[Op]) -> list[Blob]:
    return [t._blob for op in ops for t in op.input_tensors if t._blob is not None and isinstance(t, Const)]
