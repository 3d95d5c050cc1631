"""From plain data to a flatbuffer, written front to back so that weights can be streamed last.

As in the decoder, like tables go a field at a time: each method takes many things, and gives their positions.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, chain, islice, starmap
from operator import itemgetter, sub
from typing import Any, NamedTuple, TypeAlias

from circlefuse.errors import ConversionError
from circlefuse.formats.dialect import Dialect, Field
from circlefuse.formats.wire import TAG, Foreign, Outside, Union, by_group, raw_text, vector_layout
from circlefuse.ir import Blob, Wire

ALIGNMENT = 16
MAX_FLATBUFFER_BYTES = 2**31 - 1

_U32 = struct.Struct("<I")
_TERMINATORS = [bytes(4 - used) for used in range(4)]  # of a string, and up to the next word
_OUTSIDE = (("Buffer", "offset"), ("Operator", "large_custom_options_offset"))


class _Plan(NamedTuple):
    """How to write the tables that hold one set of fields."""

    vtable: int
    alignment: int
    layout: struct.Struct
    """The distance to the vtable, the fields, and padding up to the next table."""
    fields: tuple[tuple[Field, int], ...]
    """Each with its offset in the table."""
    unions: tuple[str, ...]
    foreign: tuple[str, ...]
    """Fields that the dialect lacks."""


_Payload: TypeAlias = tuple[Blob, int | None]
"""A blob, and where in it references point; None for a vector, which gets a length before it."""


class Encoder:
    """`origin` is the dialect that the data was read in. Only there do unknown numbers mean anything."""

    def __init__(self, dialect: Dialect, origin: Dialect) -> None:
        self._dialect = dialect
        self._origin = origin
        self._head = bytearray(4) + dialect.identifier
        self._plans: dict[tuple[str, tuple[str, ...]], _Plan] = {}
        self._shared: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        self._inside: dict[_Payload, list[int]] = {}
        self._outside: dict[Blob, list[int]] = {}

    def encode(self, model: Wire) -> list[bytes | Blob]:
        """The file's contents, in pieces."""
        head = self._head
        _U32.pack_into(head, 0, *self._tables([model], "Model"))
        # Per-channel zero points are eight bytes of zero for each channel of each tensor: write them once.
        for (code, values), references in self._shared.items():
            (target,) = self._numbers(code, [values])
            for reference in references:
                _U32.pack_into(head, reference, target - reference)
        pieces: list[bytes | Blob] = []
        end = len(head)
        for (blob, entry), references in self._inside.items():
            length = _U32.pack(blob.size) if entry is None else b""
            gap = bytes(-(end + len(length)) % ALIGNMENT)
            for reference in references:
                _U32.pack_into(head, reference, end + len(gap) + (entry or 0) - reference)
            pieces += [gap + length, blob]
            end += len(gap) + len(length) + blob.size
            if end > MAX_FLATBUFFER_BYTES:
                raise ConversionError("the model does not fit the 2 GB of a flatbuffer")
        for blob, references in self._outside.items():
            gap = bytes(-end % ALIGNMENT)
            for reference in references:
                struct.pack_into("<Q", head, reference, end + len(gap))
            pieces += [gap, blob]
            end += len(gap) + blob.size
        return [bytes(head), *pieces]

    def _tables(self, tables: Sequence[Wire], table: str) -> list[int]:
        return by_group(
            [*map(tuple, tables)], lambda names, at: self._like_tables([tables[i] for i in at], table, names)
        )

    def _like_tables(self, tables: Sequence[Wire], table: str, names: tuple[str, ...]) -> Iterable[int]:
        plan = self._plans.get((table, names)) or self._compile(table, names)
        if any(_is_bare(fields[name]) for name in plan.unions for fields in tables):
            return self._tables([{TAG + k if _is_bare(v) else k: v for k, v in t.items()} for t in tables], table)
        for name in plan.foreign:
            if any(fields[name] not in (self._origin.fields(table)[name].default, [], ()) for fields in tables):
                raise self._cannot_hold(f"the field {table}.{name}")
        size = plan.layout.size
        start = self._append(bytes(size * len(tables)), plan.alignment)
        end = len(self._head)
        columns = [
            self._column(
                table, field, [*map(itemgetter(field.name), tables)], range(start + offset, end + offset, size)
            )
            for field, offset in plan.fields
        ]
        to_vtable = range(start - plan.vtable, end - plan.vtable, size)
        self._head[start:end] = b"".join(map(plan.layout.pack, to_vtable, *columns))
        return range(start, end, size)

    def _column(self, table: str, field: Field, values: list[Any], cells: Sequence[int]) -> Iterable[Any]:
        """The numbers that the cells at these positions hold. What they refer to is written now, or deferred."""
        _, name, kind, _, member, _ = field
        if kind == "bytes" or (table, name) in _OUTSIDE:
            return self._deferred(values, cells)
        if kind == "scalar":
            return values
        if kind == "enum":
            return map({value: self.number(member, value) for value in dict.fromkeys(values)}.get, values)
        if kind == "tag":
            return [self._tag(member, value) for value in values]
        if kind == "union":
            keys = [value.table if isinstance(value, Union) else None for value in values]
            return by_group(keys, lambda key, at: self._members(key, [values[i] for i in at], [cells[i] for i in at]))
        if name == "zero_point":
            for value, cell in zip(values, cells, strict=True):
                self._shared.setdefault((member, tuple(value)), []).append(cell)
            return [0] * len(cells)
        return map(sub, self._referents(kind, member, values), cells)

    def _members(self, table: str | None, members: Sequence[Any], cells: Sequence[int]) -> Iterable[int]:
        if table is None:
            return self._deferred(members, cells)
        return map(sub, self._tables([member.fields for member in members], table), cells)

    def _referents(self, kind: str, member: str, values: Sequence[Any]) -> list[int]:
        if kind == "vector":
            return self._numbers(member, values)
        if kind == "string":
            return self._strings(values)
        if kind == "table":
            return self._tables(values, member)
        starts = self._numbers("I", [[0] * len(tables) for tables in values])
        positions = iter(self._tables([*chain.from_iterable(values)], member))
        for start, count in zip(starts, map(len, values), strict=True):
            distances = map(sub, islice(positions, count), range(start + 4, start + 4 + 4 * count, 4))
            vector_layout(count, "I").pack_into(self._head, start + 4, *distances)
        return starts

    def _deferred(self, values: Iterable[Blob | Foreign | Outside], cells: Sequence[int]) -> Iterable[int]:
        for value, cell in zip(values, cells, strict=True):
            if isinstance(value, Blob):
                self._inside.setdefault((value, None), []).append(cell)
            elif isinstance(value, Foreign):
                self._inside.setdefault((value.span, value.position - value.span.start), []).append(cell)
            else:
                self._outside.setdefault(value.blob, []).append(cell)
        return [0] * len(cells)

    def _numbers(self, code: str, vectors: Sequence[Sequence[float]]) -> list[int]:
        return by_group([*map(len, vectors)], lambda length, at: self._vectors(code, length, [vectors[i] for i in at]))

    def _vectors(self, code: str, length: int, vectors: Sequence[Sequence[float]]) -> range:
        alignment = max(struct.calcsize(code), 4)
        layout = _padded(f"<I{length}{code}", alignment)
        start = self._append(b"".join(starmap(partial(layout.pack, length), vectors)), alignment)
        return range(start, len(self._head), layout.size)

    def _strings(self, strings: Iterable[str]) -> list[int]:
        records = [_U32.pack(len(raw)) + raw + _TERMINATORS[len(raw) % 4] for raw in map(raw_text, strings)]
        return [*accumulate(map(len, records), initial=self._append(b"".join(records), 4))][:-1]

    def _append(self, data: bytes, alignment: int) -> int:
        """What follows the first four bytes of `data` is aligned."""
        self._head += bytes(-(len(self._head) + 4) % alignment) + data
        return len(self._head) - len(data)

    def _compile(self, table: str, names: tuple[str, ...]) -> _Plan:
        layout = self._dialect.fields(table)
        fields = [layout[name] for name in names if name in layout]
        unions = tuple(field.name for field in fields if field.kind == "union")
        tags = {name: layout[name.removeprefix(TAG)] for name in names if name in unions or name.startswith(TAG)}
        fields += [f._replace(slot=f.slot - 1, name=name, kind="tag", code="B") for name, f in tags.items()]
        fields.sort(key=lambda field: (-struct.calcsize(field.code), field.slot))  # widest first needs no padding
        codes = "<i" + "".join(field.code for field in fields)
        *offsets, size = [struct.calcsize(codes[: 2 + i]) for i in range(len(fields) + 1)]
        slots = [0] * (1 + max((field.slot for field in fields), default=-1))
        for field, offset in zip(fields, offsets, strict=True):
            slots[field.slot] = offset
        alignment = 8 if fields and fields[0].code in "qQd" else 4
        plan = self._plans[table, names] = _Plan(
            self._append(vector_layout(2 + len(slots), "H").pack(4 + 2 * len(slots), size, *slots), 2),
            alignment,
            _padded(codes, alignment),
            tuple(zip(fields, offsets, strict=True)),
            unions,
            tuple(name for name in names if name not in layout and name not in tags),
        )
        return plan

    def _tag(self, union: str, value: Union | Foreign) -> int:
        if isinstance(value, Union):
            return self.number(union, value.table)
        if self._dialect is not self._origin:
            raise self._cannot_hold(f"{value.description}, which is newer than circlefuse")
        return value.tag

    def number(self, enum: str, value: str | int) -> int:
        if isinstance(value, int) and self._dialect is self._origin:
            return value
        number = self._dialect.numbers(enum).get(str(value))
        if number is None:
            raise self._cannot_hold(f"{enum} {value}")
        return number

    def _cannot_hold(self, what: str) -> ConversionError:
        return ConversionError(f"the {self._dialect.title} format cannot hold {what}")


def _padded(codes: str, alignment: int) -> struct.Struct:
    return struct.Struct(f"{codes}{-struct.calcsize(codes) % alignment}x")


def _is_bare(value: object) -> bool:
    """A union's tag without a table. Runtimes then take zeros, and with an empty table the schema's defaults."""
    return isinstance(value, Union) and value.fields is None
