"""From plain data to a flatbuffer, written front to back so that weights can be streamed last."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from circlefuse.errors import ConversionError
from circlefuse.formats.dialect import Dialect, Field
from circlefuse.formats.wire import Foreign, Outside, Union, raw_text
from circlefuse.ir import Blob, Wire

ALIGNMENT = 16
MAX_FLATBUFFER_BYTES = 2**31 - 1

_U32 = struct.Struct("<I")


class _Plan(NamedTuple):
    """How to write the tables that hold one set of fields."""

    vtable: int
    alignment: int
    pack: Callable[..., bytes]
    cells: tuple[tuple[str, Callable[[Any], Any] | None], ...]
    """For each thing that the table itself holds: its field, and how to make a number of it."""
    references: tuple[tuple[Field, int], ...]
    foreign: tuple[str, ...]
    """Fields that the dialect lacks."""


class _Payload(NamedTuple):
    reference: int
    blob: Blob
    entry: int | None
    """Where in the blob the reference points; None for a vector, which gets a length before it."""


class Encoder:
    """`origin` is the dialect that the data was read in. Only there do unknown numbers mean anything."""

    def __init__(self, dialect: Dialect, origin: Dialect) -> None:
        self._dialect = dialect
        self._origin = origin
        self._head = bytearray(4) + dialect.identifier
        self._plans: dict[tuple[str, ...], _Plan] = {}
        self._shared: dict[bytes, list[int]] = {}
        self._inside: list[_Payload] = []
        self._outside: list[tuple[int, Blob]] = []

    def encode(self, model: Wire) -> list[bytes | Blob]:
        """The file's contents, in pieces."""
        head = self._head
        _U32.pack_into(head, 0, self._table(model, "Model"))
        # Per-channel zero points are eight bytes of zero for each channel of each tensor: write them once.
        for elements, references in self._shared.items():
            target = self._vector(elements, len(elements) // 8, is_wide=True)
            for reference in references:
                _U32.pack_into(head, reference, target - reference)
        pieces: list[bytes | Blob] = []
        end = len(head)
        for reference, blob, entry in self._inside:
            length = _U32.pack(blob.size) if entry is None else b""
            gap = bytes(-(end + len(length)) % ALIGNMENT)
            if end + len(gap + length) + blob.size > MAX_FLATBUFFER_BYTES:
                raise ConversionError("the model does not fit the 2 GB of a flatbuffer")
            _U32.pack_into(head, reference, end + len(gap) + (entry or 0) - reference)
            pieces += [gap + length, blob]
            end += len(gap + length) + blob.size
        for reference, blob in self._outside:
            gap = bytes(-end % ALIGNMENT)
            struct.pack_into("<Q", head, reference, end + len(gap))
            pieces += [gap, blob]
            end += len(gap) + blob.size
        return [bytes(head), *pieces]

    def _table(self, fields: Wire, table: str) -> int:
        key = (table, *fields)
        vtable, alignment, pack, cells, references, foreign = self._plans.get(key) or self._compile(key)
        for name in foreign:
            if fields[name] not in (self._origin.fields(table)[name].default, [], ()):
                raise self._cannot_hold(f"the field {table}.{name}")
        head = self._head
        head += bytes(-(len(head) + 4) % alignment)
        position = len(head)
        head += pack(position - vtable, *[fields[n] if number is None else number(fields[n]) for n, number in cells])
        for field, offset in references:
            self._refer(position + offset, field, fields[field.name])
        return position

    def _refer(self, reference: int, field: Field, value: Any) -> None:
        kind = field.kind
        if kind == "vector":
            elements = struct.pack(f"<{len(value)}{field.target}", *value)
            if field.name == "zero_point":
                self._shared.setdefault(elements, []).append(reference)
                return
            target = self._vector(elements, len(value), field.target in "qQd")
        elif kind == "string":
            raw = raw_text(value)
            target = self._vector(raw + b"\0", len(raw))
        elif kind == "table":
            target = self._table(value, field.target)
        elif kind == "tables":
            target = self._vector(bytes(4 * len(value)), len(value))
            for cell, element in zip(range(target + 4, target + 4 + 4 * len(value), 4), value, strict=True):
                _U32.pack_into(self._head, cell, self._table(element, field.target) - cell)
        elif isinstance(value, Union):
            target = self._table(value.fields or {}, value.table)
        else:
            self._defer(reference, value)
            return
        _U32.pack_into(self._head, reference, target - reference)

    def _defer(self, reference: int, value: Blob | Foreign | Outside) -> None:
        if isinstance(value, Outside):
            self._outside.append((reference, value.blob))
        elif isinstance(value, Foreign):
            self._inside.append(_Payload(reference, value.span, value.position - value.span.start))
        else:
            self._inside.append(_Payload(reference, value, None))

    def _vector(self, elements: bytes, length: int, is_wide: bool = False) -> int:
        head = self._head
        head += bytes(-(len(head) + 4) % (8 if is_wide else 4))
        position = len(head)
        head += _U32.pack(length) + elements
        return position

    def _compile(self, key: tuple[str, ...]) -> _Plan:
        table, *names = key
        layout = self._dialect.fields(table)
        fields = [layout[name] for name in names if name in layout]
        fields += [f._replace(slot=f.slot - 1, kind="tag", code="B") for f in fields if f.kind == "union"]
        fields.sort(key=lambda field: (-struct.calcsize(field.code), field.slot))  # widest first needs no padding
        codes = "<i" + "".join(field.code for field in fields)
        offsets = [struct.calcsize(codes[: 2 + i]) for i in range(len(fields))]
        slots = [0] * (1 + max((field.slot for field in fields), default=-1))
        for field, offset in zip(fields, offsets, strict=True):
            slots[field.slot] = offset
        self._head += bytes(len(self._head) % 2)
        vtable = len(self._head)
        self._head += struct.pack(f"<{2 + len(slots)}H", 4 + 2 * len(slots), struct.calcsize(codes), *slots)
        plan = self._plans[key] = _Plan(
            vtable,
            8 if fields and fields[0].code in "qQd" else 4,
            struct.Struct(codes).pack,
            tuple((field.name, self._numbering(table, field)) for field in fields),
            tuple((f, offset) for f, offset in zip(fields, offsets, strict=True) if _is_reference(table, f)),
            tuple(name for name in names if name not in layout),
        )
        return plan

    def _numbering(self, table: str, field: Field) -> Callable[[Any], Any] | None:
        if field.kind == "enum":
            return lambda value: self.number(field.target, value)
        if field.kind == "tag":
            return lambda value: self._tag(field.target, value)
        return (lambda _: 0) if _is_reference(table, field) else None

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
