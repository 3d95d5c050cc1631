"""From flatbuffer bytes to plain data. Every offset and length is checked against the file.

A model is long vectors of like tables, so they are read a field at a time and not a table at a time:
each method takes the positions of many things, and gives their values in the same order.
"""

import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, repeat
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from circlefuse.errors import ModelError
from circlefuse.formats.dialect import Dialect, Field
from circlefuse.formats.wire import TAG, Foreign, Union, by_group, text, vector_layout
from circlefuse.ir import Array, Blob, Wire
from circlefuse.ir.blob import Memory
from circlefuse.limits import current_limits, exceeded

_Positions: TypeAlias = npt.NDArray[np.int64]

_WIDTHS = {code: struct.calcsize(f"<{code}") for code in "?bBhHiIqQfd"}
_LIMITED = {"Operator": "ops", "Tensor": "tensors"}
_OPTIONS = ("BuiltinOptions", "BuiltinOptions2")


@dataclass(frozen=True, eq=False)
class _Plan:
    """How to read the tables whose vtables are alike."""

    size: int
    fields: tuple[tuple[Field, int], ...]
    """Each with its offset in the table."""
    unions: tuple[tuple[Field, int, int], ...]
    """Each with the offset of its tag, and its own or 0."""
    unknown: str | None


class Decoder:
    def __init__(self, memory: Memory, dialect: Dialect) -> None:
        self.extent = 8
        """The end of the last thing read."""
        self.unknown: dict[str, None] = {}
        """Fields newer than the layout that cannot be carried over."""
        self._memory = memory
        self._dialect = dialect
        self._numbers: dict[str, Array] = {
            code: np.ndarray(max(len(memory) - width + 1, 0), f"<{code}", memory, strides=(1,))
            for code, width in _WIDTHS.items()
        }
        """For each type, the number that starts at each byte of the file."""
        self._plans: dict[tuple[str, int], _Plan] = {}
        self._blobs: dict[tuple[int, int], Blob] = {}
        self._counts = Counter[str]()
        # Offsets may share their targets, so a small file could unfold without end.
        self._budget = 4 * len(memory) + (1 << 16)

    def model(self) -> Wire:
        try:
            return self._tables(self._targets(np.zeros(1, np.int64)), "Model")[0]
        except (IndexError, struct.error):  # numpy and struct check every position that they are given
            raise _out_of_bounds() from None

    def blob(self, start: int, size: int) -> Blob:
        return self._shared_blobs([(start, size)])[0]

    def _shared_blobs(self, spans: Sequence[tuple[int, int]]) -> list[Blob]:
        """What the file holds once is one blob, so that it is written once."""
        memory, blobs = self._memory, self._blobs
        new = {span: Blob(memory, *span) for span in spans if span not in blobs}
        self._reach(max(map(sum, new), default=0), sum([size for _, size in new]))
        blobs.update(new)
        return list(map(blobs.__getitem__, spans))

    def _reach(self, end: int, cost: int) -> None:
        if end > len(self._memory):
            raise _out_of_bounds()
        self.extent = max(self.extent, end)
        self._budget -= cost
        if self._budget < 0:
            raise ModelError("the file is damaged: it refers to far more data than it holds")

    def _targets(self, offsets: _Positions) -> _Positions:
        """Where the offsets at these positions point."""
        targets: _Positions = offsets + self._numbers["I"][offsets]
        return targets

    def _vtables(self, tables: _Positions) -> list[int]:
        vtables: list[int] = (tables - self._numbers["i"][tables]).tolist()
        return vtables

    def _tables(self, positions: _Positions, table: str) -> list[Wire]:
        vtables = self._vtables(positions)
        plans = {vtable: self._plan(vtable, table) for vtable in dict.fromkeys(vtables)}
        return by_group([*map(plans.__getitem__, vtables)], lambda plan, at: self._like_tables(plan, positions[at]))

    def _like_tables(self, plan: _Plan, positions: _Positions) -> list[Wire]:
        if plan.unknown is not None:
            self.unknown[plan.unknown] = None
        self._reach(int(positions.max()) + plan.size, plan.size * len(positions))
        tables: list[Wire] = [{} for _ in range(len(positions))]
        for field, offset in plan.fields:
            name = field.name
            for fields, value in zip(tables, self._values(field, positions + offset), strict=True):
                fields[name] = value
        for field, tag_offset, offset in plan.unions:
            name, tags = field.name, self._numbers["B"][positions + tag_offset]
            targets = self._targets(positions + offset) * (tags != 0) if offset else np.zeros_like(positions)
            members = self._unions(targets, tags.tolist(), field.target)
            for fields, tag, member in zip(tables, tags.tolist(), members, strict=True):
                if tag:
                    fields[name] = member
        return tables

    def _values(self, field: Field, cells: _Positions) -> Iterable[Any]:
        if field.kind in ("scalar", "enum"):
            numbers: list[Any] = self._numbers[field.code][cells].tolist()
            return map(self._dialect.names(field.target).get, numbers, numbers) if field.kind == "enum" else numbers
        targets, memory = self._targets(cells), self._memory
        if field.kind == "table":
            return self._tables(targets, field.target)
        if field.kind == "tables":
            return self._vectors_of_tables(targets, field.target)
        if field.kind == "vector":
            return self._vectors(targets, field.target)
        if field.kind == "bytes":
            return self._shared_blobs(list(zip(*self._spans(targets, 1, cost=0), strict=True)))
        starts, sizes = self._spans(targets, 1, cost=1 / 16, terminator=1)
        return [text(memory[start : start + size]) for start, size in zip(starts, sizes, strict=True)]

    def _spans(
        self, positions: _Positions, width: int, cost: float, terminator: int = 0
    ) -> tuple[list[int], list[int]]:
        """The starts and the lengths of vectors. `cost` is that of an element."""
        starts, lengths = positions + 4, self._numbers["I"][positions].astype(np.int64)
        self._reach(int((starts + lengths * width).max()) + terminator, int(cost * lengths.sum()))
        return starts.tolist(), lengths.tolist()

    def _vectors(self, positions: _Positions, code: str) -> list[tuple[Any, ...]]:
        memory, (starts, lengths) = self._memory, self._spans(positions, _WIDTHS[code], cost=1)
        layouts = {length: vector_layout(length, code) for length in set(lengths)}
        return list(map(struct.Struct.unpack_from, map(layouts.__getitem__, lengths), repeat(memory), starts))

    def _vectors_of_tables(self, positions: _Positions, table: str) -> list[list[Wire]]:
        starts, lengths = self._spans(positions, 4, cost=1)
        if limit := _LIMITED.get(table):
            self._counts[limit] += sum(lengths)
            if self._counts[limit] > getattr(current_limits(), limit):
                raise exceeded(limit, f"the model has at least {self._counts[limit]:,} {limit}")
        cells = [start + 4 * np.arange(length, dtype=np.int64) for start, length in zip(starts, lengths, strict=True)]
        tables = iter(self._tables(self._targets(np.concatenate(cells)), table))
        return [list(islice(tables, length)) for length in lengths]

    def _unions(self, positions: _Positions, tags: Sequence[int], union: str) -> list[Union | Foreign | None]:
        """Position 0 stands for a member that has no table."""
        vtables = self._vtables(positions)
        keys = [(t, v if p else None) for t, p, v in zip(tags, positions.tolist(), vtables, strict=True)]
        return by_group(keys, lambda key, at: self._members(positions[at], union, *key))

    def _members(
        self, positions: _Positions, union: str, tag: int, vtable: int | None
    ) -> Sequence[Union | Foreign | None]:
        if not tag:
            return [None] * len(positions)
        table, description = self._dialect.names(union).get(tag), f"{union} member {tag}"
        if table is not None:
            if vtable is None:
                return [Union(table, None)] * len(positions)
            plan = self._plan(vtable, table)
            if plan.unknown is None or union not in _OPTIONS:
                return [Union(table, fields) for fields in self._like_tables(plan, positions)]
            description = plan.unknown
        if union in _OPTIONS and vtable is not None:
            return [self._foreign(position, vtable, description, tag) for position in positions.tolist()]
        self.unknown[description] = None  # it might hold tensor indices, as blockwise quantization does
        return [None] * len(positions)

    def _foreign(self, position: int, vtable: int, description: str, tag: int) -> Foreign:
        size, offsets = self._vtable(vtable)
        end = max(position + size, vtable + 4 + 2 * len(offsets))
        self._reach(end, size)
        # Four bytes may be a number or an offset. If they can be an offset, its target's extent is unknown.
        for offset in offsets:
            if offset and (position + offset) % 4 == 0 and offset + 4 <= size:
                distance = int(self._numbers["I"][position + offset])
                if distance and distance % 4 == 0 and position + offset + distance < len(self._memory):
                    self.unknown[description] = None
        start = min(position, vtable) // 16 * 16
        return Foreign(description, tag, Blob(self._memory, start, end - start), position)

    def _vtable(self, vtable: int) -> tuple[int, tuple[int, ...]]:
        """The size of its tables, and the offset of each slot in them."""
        if vtable < 0:
            raise _out_of_bounds()
        length, size = struct.unpack_from("<HH", self._memory, vtable)
        if length < 4 or size < 4:
            raise ModelError("the file is damaged: a table has an impossible size")
        self._reach(vtable + length, length)
        return size, struct.unpack_from(f"<{length // 2 - 2}H", self._memory, vtable + 4)

    def _plan(self, vtable: int, table: str) -> _Plan:
        if (table, vtable) not in self._plans:
            self._plans[table, vtable] = _compile(self._dialect, table, *self._vtable(vtable))
        return self._plans[table, vtable]


@lru_cache(maxsize=1024)  # some builders give each table a vtable of its own
def _compile(dialect: Dialect, table: str, size: int, offsets: tuple[int, ...]) -> _Plan:
    layout = dialect.fields(table).values()
    tags = {f: Field(f.slot - 1, TAG + f.name, "tag", "B", "", 0) for f in layout if f.kind == "union"}
    by_slot = {field.slot: field for field in (*layout, *tags.values())}
    present = sorted((offset, slot) for slot, offset in enumerate(offsets) if offset)
    found: dict[Field, int] = {}
    unknown = None
    for (offset, slot), (limit, _) in zip(present, [*present[1:], (size, 0)], strict=False):
        field = by_slot.get(slot)
        if field is None or offset < 4 or offset + _WIDTHS[field.code] > limit:
            unknown = f"field {slot} of {table}"
        else:
            found[field] = offset
    fields = tuple((field, offset) for field, offset in found.items() if field.kind not in ("union", "tag"))
    unions = tuple((field, found[tag], found.get(field, 0)) for field, tag in tags.items() if tag in found)
    return _Plan(size, fields, unions, unknown)


def _out_of_bounds() -> ModelError:
    return ModelError("the file is truncated or damaged: it refers to data past its end")
