"""From flatbuffer bytes to plain data. Every offset and length is checked against the file.

A model is long vectors of like tables, so they are read a field at a time and not a table at a time:
each method takes the positions of many things, and gives their values in the same order.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from circlefuse.errors import ModelError
from circlefuse.formats.dialect import Dialect, Field
from circlefuse.formats.wire import TAG, Foreign, Union, text
from circlefuse.ir import Blob, Wire
from circlefuse.ir.blob import Memory
from circlefuse.limits import current_limits, exceeded

_K = TypeVar("_K", bound=Hashable)
_T = TypeVar("_T")

_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_WIDTHS = {code: struct.calcsize(f"<{code}") for code in "?bBhHiIqQfd"}
_LIMITED = {"Operator": "ops", "Tensor": "tensors"}
_OPTIONS = ("BuiltinOptions", "BuiltinOptions2")


class _Plan(NamedTuple):
    """How to read the tables that share one vtable."""

    unpack: Callable[[Memory, int], tuple[Any, ...]]
    size: int
    fields: tuple[tuple[Field, int], ...]
    """What `unpack` gives, each with its offset in the table."""
    unions: tuple[tuple[Field, int], ...]
    unknown: str | None


class Decoder:
    def __init__(self, memory: Memory, dialect: Dialect) -> None:
        self.extent = 8
        """The end of the last thing read."""
        self.unknown: dict[str, None] = {}
        """Fields newer than the layout that cannot be carried over."""
        self._memory = memory
        self._dialect = dialect
        self._plans: dict[tuple[str, int], _Plan] = {}
        self._blobs: dict[tuple[int, int], Blob] = {}
        self._counts = Counter[str]()
        # Offsets may share their targets, so a small file could unfold without end.
        self._budget = 4 * len(memory) + (1 << 16)

    def model(self) -> Wire:
        try:
            return self._tables(_U32(self._memory, 0), "Model")[0]
        except struct.error:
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

    def _tables(self, positions: Sequence[int], table: str) -> list[Wire]:
        memory = self._memory
        vtables = [position - _I32(memory, position)[0] for position in positions]
        return _by_group(vtables, positions, lambda vtable, group: self._like_tables(group, self._plan(vtable, table)))

    def _like_tables(self, positions: Sequence[int], plan: _Plan) -> list[Wire]:
        if plan.unknown is not None:
            self.unknown[plan.unknown] = None
        self._reach(max(positions) + plan.size, plan.size * len(positions))
        memory, unpack = self._memory, plan.unpack
        tables: list[Wire] = [{} for _ in positions]
        cells = zip(*[unpack(memory, position) for position in positions], strict=True)
        held: dict[str, Sequence[int]] = {}
        for (field, offset), column in zip(plan.fields, cells, strict=True):
            if field.kind in ("union", "tag"):
                held[field.name] = column
                continue
            name = field.name
            for fields, value in zip(tables, self._values(field, positions, offset, column), strict=True):
                fields[name] = value
        for field, offset in plan.unions:
            tags = held.get(TAG + field.name, [0] * len(positions))
            targets = _targets(positions, offset, held[field.name]) if field.name in held else [0] * len(positions)
            for fields, tag, member in zip(tables, tags, self._unions(targets, tags, field.target), strict=True):
                if tag:
                    fields[field.name] = member
        return tables

    def _values(self, field: Field, positions: Sequence[int], offset: int, cells: Sequence[Any]) -> Iterable[Any]:
        if field.kind == "scalar":
            return cells
        if field.kind == "enum":
            return map(self._dialect.names(field.target).get, cells, cells)
        targets, memory = _targets(positions, offset, cells), self._memory
        if field.kind == "table":
            return self._tables(targets, field.target)
        if field.kind == "tables":
            return self._vectors_of_tables(targets, field.target)
        if field.kind == "vector":
            return self._vectors(targets, field.target)
        if field.kind == "bytes":
            return self._shared_blobs(self._spans(targets, 1, cost=0))
        spans = self._spans(targets, 1, cost=1 / 16, terminator=1)
        return [text(memory[start : start + size]) for start, size in spans]

    def _spans(self, positions: Sequence[int], width: int, cost: float, terminator: int = 0) -> list[tuple[int, int]]:
        """The start and the number of elements of vectors. `cost` is that of an element."""
        memory = self._memory
        spans = [(position + 4, _U32(memory, position)[0]) for position in positions]
        end = max([start + length * width for start, length in spans])
        self._reach(end + terminator, int(cost * sum([length for _, length in spans])))
        return spans

    def _vectors(self, positions: Sequence[int], code: str) -> list[tuple[Any, ...]]:
        memory, spans = self._memory, self._spans(positions, _WIDTHS[code], cost=1)
        unpack = {length: _vector_struct(length, code).unpack_from for length in {length for _, length in spans}}
        return [unpack[length](memory, start) for start, length in spans]

    def _vectors_of_tables(self, positions: Sequence[int], table: str) -> list[list[Wire]]:
        vectors = self._vectors(positions, "I")
        if limit := _LIMITED.get(table):
            self._counts[limit] += sum(map(len, vectors))
            if self._counts[limit] > getattr(current_limits(), limit):
                raise exceeded(limit, f"the model has at least {self._counts[limit]:,} {limit}")
        targets = [
            position + 4 * cell + distance
            for position, distances in zip(positions, vectors, strict=True)
            for cell, distance in enumerate(distances, 1)
        ]
        tables = iter(self._tables(targets, table))
        return [list(islice(tables, len(distances))) for distances in vectors]

    def _unions(self, positions: Sequence[int], tags: Sequence[int], union: str) -> list[Union | Foreign | None]:
        """Position 0 stands for a member that has a tag and no table."""
        memory = self._memory
        keys = [(t, p - _I32(memory, p)[0] if t and p else None) for t, p in zip(tags, positions, strict=True)]
        return _by_group(keys, positions, lambda key, group: self._members(group, union, *key))

    def _members(
        self, positions: Sequence[int], union: str, tag: int, vtable: int | None
    ) -> Sequence[Union | Foreign | None]:
        if not tag:
            return [None] * len(positions)
        table, description = self._dialect.names(union).get(tag), f"{union} member {tag}"
        if table is not None:
            if vtable is None:
                return [Union(table, None)] * len(positions)
            plan = self._plan(vtable, table)
            if plan.unknown is None or union not in _OPTIONS:
                return [Union(table, fields) for fields in self._like_tables(positions, plan)]
            description = plan.unknown
        if union in _OPTIONS and vtable is not None:
            return [self._foreign(position, vtable, description, tag) for position in positions]
        self.unknown[description] = None  # it might hold tensor indices, as blockwise quantization does
        return [None] * len(positions)

    def _foreign(self, position: int, vtable: int, description: str, tag: int) -> Foreign:
        size, offsets = self._vtable(vtable)
        end = max(position + size, vtable + 4 + 2 * len(offsets))
        self._reach(end, size)
        # Four bytes may be a number or an offset. If they can be an offset, its target's extent is unknown.
        for offset in offsets:
            if offset and (position + offset) % 4 == 0 and offset + 4 <= size:
                (distance,) = _U32(self._memory, position + offset)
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
    tags = [Field(f.slot - 1, TAG + f.name, "tag", "B", "", 0) for f in layout if f.kind == "union"]
    by_slot = {field.slot: field for field in (*layout, *tags)}
    present = sorted((offset, slot) for slot, offset in enumerate(offsets) if offset)
    codes, cursor, unknown = "<", 0, None
    found: list[tuple[Field, int]] = []
    for (offset, slot), (limit, _) in zip(present, [*present[1:], (size, 0)], strict=False):
        field = by_slot.get(slot)
        if field is None or offset < 4 or offset + _WIDTHS[field.code] > limit:
            unknown = f"field {slot} of {table}"
            continue
        codes += f"{offset - cursor}x{field.code}"
        cursor = offset + _WIDTHS[field.code]
        found.append((field, offset))
    offset_of = {field.name: offset for field, offset in found}
    unions = tuple((field, offset_of.get(field.name, 0)) for field in layout if TAG + field.name in offset_of)
    return _Plan(struct.Struct(codes).unpack_from, size, tuple(found), unions, unknown)


def _targets(positions: Sequence[int], offset: int, distances: Sequence[int]) -> list[int]:
    return [position + offset + distance for position, distance in zip(positions, distances, strict=True)]


def _by_group(
    keys: Sequence[_K], positions: Sequence[int], read: Callable[[_K, Sequence[int]], Iterable[_T]]
) -> list[_T]:
    """Read the positions that have the same key together."""
    groups: defaultdict[_K, list[int]] = defaultdict(list)
    for key, position in zip(keys, positions, strict=True):
        groups[key].append(position)
    values = {key: iter(read(key, group)) for key, group in groups.items()}
    return list(map(next, map(values.__getitem__, keys)))


@lru_cache(maxsize=256)
def _vector_struct(length: int, code: str) -> struct.Struct:
    return struct.Struct(f"<{length}{code}")


def _out_of_bounds() -> ModelError:
    return ModelError("the file is truncated or damaged: it refers to data past its end")
