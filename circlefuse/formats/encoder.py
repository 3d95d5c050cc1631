"""From plain data to a flatbuffer, written front to back so that weights can be streamed last."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from circlefuse.errors import ConversionError
from circlefuse.formats.dialect import Dialect, Field
from circlefuse.formats.wire import TAG, Foreign, Outside, Union, raw_text
from circlefuse.ir import Blob, Wire

ALIGNMENT = 16
MAX_FLATBUFFER_BYTES = 2**31 - 1

_U32 = struct.Struct("<I")
_PADDING = [bytes(size) for size in range(8)]


class _Plan(NamedTuple):
    """How to write the tables that hold one set of fields."""

    vtable: int
    alignment: int
    pack: Callable[..., bytes]
    """Takes the distance to the vtable and the cells, and leaves room for the references."""
    cells: tuple[tuple[str, Callable[[Any], Any] | None], ...]
    """For each number that the table itself holds: its field, and how to make a number of it."""
    references: tuple[tuple[Field, int], ...]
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
        self._plans: dict[tuple[str, ...], _Plan] = {}
        self._shared: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        self._inside: dict[_Payload, list[int]] = {}
        self._outside: dict[Blob, list[int]] = {}

    def encode(self, model: Wire) -> list[bytes | Blob]:
        """The file's contents, in pieces."""
        head = self._head
        _U32.pack_into(head, 0, self._table(model, "Model"))
        # Per-channel zero points are eight bytes of zero for each channel of each tensor: write them once.
        for (code, values), references in self._shared.items():
            target = self._numbers(code, values)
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

    def _table(self, fields: Wire, table: str) -> int:
        key = (table, *fields)
        vtable, alignment, pack, cells, references, unions, foreign = self._plans.get(key) or self._compile(key)
        for name in unions:  # without a table runtimes take zeros, and with an empty one the schema's defaults
            if isinstance(fields[name], Union) and fields[name].fields is None:
                return self._table({TAG + k if k == name else k: value for k, value in fields.items()}, table)
        for name in foreign:
            if fields[name] not in (self._origin.fields(table)[name].default, [], ()):
                raise self._cannot_hold(f"the field {table}.{name}")
        head = self._head
        head += _PADDING[-(len(head) + 4) % alignment]
        position = len(head)
        head += pack(position - vtable, *[fields[n] if number is None else number(fields[n]) for n, number in cells])
        for (_, name, kind, _, member, _), offset in references:
            value, reference = fields[name], position + offset
            if name == "zero_point":
                self._shared.setdefault((member, tuple(value)), []).append(reference)
            elif (target := self._referent(kind, member, value)) is None:
                self._defer(reference, value)
            else:
                _U32.pack_into(head, reference, target - reference)
        return position

    def _referent(self, kind: str, member: str, value: Any) -> int | None:
        """Write what a field refers to, and give its position; None if it must wait for the end."""
        if kind == "vector":
            return self._numbers(member, value)
        if kind == "string":
            raw = raw_text(value)
            return self._vector(_U32.pack(len(raw)) + raw + b"\0")
        if kind == "table":
            return self._table(value, member)
        if kind == "tables":
            start = self._numbers("I", [0] * len(value))
            distances = [self._table(fields, member) - start - 4 * cell for cell, fields in enumerate(value, 1)]
            struct.pack_into(f"<{len(value)}I", self._head, start + 4, *distances)
            return start
        return self._table(value.fields or {}, value.table) if isinstance(value, Union) else None

    def _defer(self, reference: int, value: Blob | Foreign | Outside) -> None:
        if isinstance(value, Outside):
            self._outside.setdefault(value.blob, []).append(reference)
        elif isinstance(value, Foreign):
            self._inside.setdefault((value.span, value.position - value.span.start), []).append(reference)
        else:
            self._inside.setdefault((value, None), []).append(reference)

    def _numbers(self, code: str, values: Sequence[float]) -> int:
        return self._vector(struct.pack(f"<I{len(values)}{code}", len(values), *values), 8 if code in "qQd" else 4)

    def _vector(self, data: bytes, alignment: int = 4) -> int:
        """`data` begins with the length, and what follows that is aligned."""
        head = self._head
        head += _PADDING[-(len(head) + 4) % alignment]
        head += data
        return len(head) - len(data)

    def _compile(self, key: tuple[str, ...]) -> _Plan:
        table, *names = key
        layout = self._dialect.fields(table)
        fields = [layout[name] for name in names if name in layout]
        unions = tuple(field.name for field in fields if field.kind == "union")
        tags = {name: layout[name.removeprefix(TAG)] for name in names if name in unions or name.startswith(TAG)}
        fields += [f._replace(slot=f.slot - 1, name=name, kind="tag", code="B") for name, f in tags.items()]
        fields.sort(key=lambda field: (-struct.calcsize(field.code), field.slot))  # widest first needs no padding
        codes = "<i" + "".join(field.code for field in fields)
        offsets = [struct.calcsize(codes[: 2 + i]) for i in range(len(fields))]
        slots = [0] * (1 + max((field.slot for field in fields), default=-1))
        for field, offset in zip(fields, offsets, strict=True):
            slots[field.slot] = offset
        self._head += bytes(len(self._head) % 2)
        vtable = len(self._head)
        self._head += struct.pack(f"<{2 + len(slots)}H", 4 + 2 * len(slots), struct.calcsize(codes), *slots)
        packed = "<i" + "".join(f"{struct.calcsize(f.code)}x" if _is_reference(table, f) else f.code for f in fields)
        plan = self._plans[key] = _Plan(
            vtable,
            8 if fields and fields[0].code in "qQd" else 4,
            struct.Struct(packed).pack,
            tuple((field.name, self._numbering(field)) for field in fields if not _is_reference(table, field)),
            tuple((f, offset) for f, offset in zip(fields, offsets, strict=True) if _is_reference(table, f)),
            unions,
            tuple(name for name in names if name not in layout and name not in tags),
        )
        return plan

    def _numbering(self, field: Field) -> Callable[[Any], Any] | None:
        if field.kind == "enum":
            return cache(partial(self.number, field.target))
        return partial(self._tag, field.target) if field.kind == "tag" else None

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


def _is_reference(table: str, field: Field) -> bool:
    is_outside = (table, field.name) in (("Buffer", "offset"), ("Operator", "large_custom_options_offset"))
    return is_outside or field.kind not in ("scalar", "enum", "tag")
