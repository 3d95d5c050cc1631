"""From flatbuffer bytes to plain data. Every offset and length is checked against the file."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from circlefuse.errors import ModelError
from circlefuse.formats.dialect import Dialect, Field
from circlefuse.formats.wire import Foreign, Union, text
from circlefuse.ir import Blob, Wire
from circlefuse.ir.blob import Memory
from circlefuse.limits import current_limits, exceeded

_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_TAG = "tag of "
_LIMITED = {"Operator": "ops", "Tensor": "tensors"}
_OPTIONS = ("BuiltinOptions", "BuiltinOptions2")


class _Plan(NamedTuple):
    """How to read the tables that share one vtable."""

    unpack: Callable[[Memory, int], tuple[Any, ...]]
    size: int
    names: tuple[str, ...]
    enums: tuple[tuple[str, dict[int, str]], ...]
    references: tuple[tuple[str, int, Callable[[int, str], Any], str], ...]
    unions: tuple[tuple[str, int, str], ...]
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
        self._counts = dict.fromkeys(_LIMITED, 0)
        # Offsets may share their targets, so a small file could unfold without end.
        self._budget = 4 * len(memory) + (1 << 16)

    def model(self) -> Wire:
        try:
            return self._table(_U32(self._memory, 0)[0], "Model")
        except struct.error:
            raise _out_of_bounds() from None

    def blob(self, start: int, size: int) -> Blob:
        self._reach(start + size, 0)
        return Blob(self._memory, start, size)

    def _reach(self, end: int, cost: int) -> None:
        if end > self.extent:
            if end > len(self._memory):
                raise _out_of_bounds()
            self.extent = end
        self._budget -= cost
        if self._budget < 0:
            raise ModelError("the file is damaged: it refers to far more data than it holds")

    def _table(self, position: int, table: str) -> Wire:
        unpack, size, names, enums, references, unions, unknown = self._plan(position, table)
        if unknown is not None:
            self.unknown[unknown] = None
        self._reach(position + size, size)
        fields = dict(zip(names, unpack(self._memory, position)))  # noqa: B905 - one plan makes both
        for name, by_number in enums:
            fields[name] = by_number.get(fields[name], fields[name])
        for name, offset, follow, target in references:
            fields[name] = follow(position + offset + fields[name], target)
        for name, offset, union in unions:
            tag, distance = fields.pop(_TAG + name, 0), fields.pop(name, None)
            if tag:
                fields[name] = self._union(None if distance is None else position + offset + distance, union, tag)
        return fields

    def _tables(self, position: int, table: str) -> list[Wire]:
        first, distances = position + 4, self._vector(position, "I")
        if limit := _LIMITED.get(table):
            self._counts[table] += len(distances)
            if self._counts[table] > getattr(current_limits(), limit):
                raise exceeded(limit, f"the model has at least {self._counts[table]:,} {limit}")
        return [self._table(first + 4 * i + distance, table) for i, distance in enumerate(distances)]

    def _vector(self, position: int, code: str) -> tuple[Any, ...]:
        (length,) = _U32(self._memory, position)
        self._reach(position + 4 + length * _WIDTHS[code], length)
        return _vector_struct(length, code).unpack_from(self._memory, position + 4)

    def _bytes(self, position: int, _: str) -> Blob:
        return self.blob(position + 4, _U32(self._memory, position)[0])

    def _string(self, position: int, _: str) -> str:
        (length,) = _U32(self._memory, position)
        self._reach(position + 5 + length, length // 16)
        return text(self._memory[position + 4 : position + 4 + length])

    def _union(self, position: int | None, union: str, tag: int) -> Union | Foreign | None:
        table = self._dialect.names(union).get(tag)
        if table is not None and (position is None or union not in _OPTIONS or not self._plan(position, table).unknown):
            return Union(table, None if position is None else self._table(position, table))
        description = (
            f"{union} member {tag}" if table is None or position is None else self._plan(position, table).unknown
        )
        assert description is not None
        if union in _OPTIONS and position is not None:
            return self._foreign(position, description, tag)
        self.unknown[description] = None  # it might hold tensor indices, as blockwise quantization does
        return None

    def _foreign(self, position: int, description: str, tag: int) -> Foreign:
        vtable, size, offsets = self._vtable(position)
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

    def _vtable(self, position: int) -> tuple[int, int, tuple[int, ...]]:
        vtable = position - _I32(self._memory, position)[0]
        if vtable < 0:
            raise _out_of_bounds()
        length, size = struct.unpack_from("<HH", self._memory, vtable)
        if length < 4 or size < 4:
            raise ModelError("the file is damaged: a table has an impossible size")
        self._reach(vtable + length, length)
        return vtable, size, struct.unpack_from(f"<{length // 2 - 2}H", self._memory, vtable + 4)

    def _plan(self, position: int, table: str) -> _Plan:
        key = table, position - _I32(self._memory, position)[0]
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._compile(position, table)
        return plan

    def _compile(self, position: int, table: str) -> _Plan:
        _, size, offsets = self._vtable(position)
        layout = self._dialect.fields(table).values()
        tags = [Field(f.slot - 1, _TAG + f.name, "scalar", "B", "", 0) for f in layout if f.kind == "union"]
        by_slot = {field.slot: field for field in (*layout, *tags)}
        present = sorted((offset, slot) for slot, offset in enumerate(offsets) if offset)
        codes, cursor, unknown = "<", 0, None
        found: list[tuple[int, Field]] = []
        for (offset, slot), (limit, _) in zip(present, [*present[1:], (size, 0)], strict=False):
            field = by_slot.get(slot)
            if field is None or offset < 4 or offset + _WIDTHS[field.code] > limit:
                unknown = f"field {slot} of {table}"
                continue
            codes += f"{offset - cursor}x{field.code}"
            cursor = offset + _WIDTHS[field.code]
            found.append((offset, field))
        follow: dict[str, Callable[[int, str], Any]] = {
            "string": self._string, "bytes": self._bytes, "vector": self._vector,
            "table": self._table, "tables": self._tables,
        }  # fmt: skip
        offset_of = {field.name: offset for offset, field in found}
        return _Plan(
            struct.Struct(codes).unpack_from,
            size,
            tuple(offset_of),
            tuple((f.name, self._dialect.names(f.target)) for _, f in found if f.kind == "enum"),
            tuple((f.name, offset, follow[f.kind], f.target) for offset, f in found if f.kind in follow),
            tuple(
                (f.name, offset_of.get(f.name, 0), f.target)
                for f in layout
                if f.kind == "union" and (f.name in offset_of or _TAG + f.name in offset_of)
            ),
            unknown,
        )


_WIDTHS = {code: struct.calcsize(f"<{code}") for code in "?bBhHiIqQfd"}


@lru_cache(maxsize=256)
def _vector_struct(length: int, code: str) -> struct.Struct:
    return struct.Struct(f"<{length}{code}")


def _out_of_bounds() -> ModelError:
    return ModelError("the file is truncated or damaged: it refers to data past its end")
