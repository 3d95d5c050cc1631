"""A dialect maps the IR's names to one format's numbers and slots."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from circlefuse.ir import Format


class Field(NamedTuple):
    slot: int
    name: str
    kind: str
    """scalar, enum, string, bytes, vector, table, tables or union."""
    code: str
    """The `struct` code of what the table itself holds: the scalar, or an offset."""
    target: str
    """The enum, table or union meant, or the `struct` code of a vector's elements."""
    default: Any


@dataclass(frozen=True, eq=False)
class Dialect:
    format: Format
    title: str
    identifier: bytes
    version: int

    @cached_property
    def _layout(self) -> dict[str, Any]:
        layout: dict[str, Any] = json.loads((Path(__file__).parent / "layouts" / f"{self.format}.json").read_bytes())
        return layout

    def has_table(self, table: str) -> bool:
        return table in self._layout["tables"]

    @cache  # noqa: B019 - there are two dialects, and they live as long as the process
    def fields(self, table: str) -> dict[str, Field]:
        return {
            name: self._field(slot, name, kind, default) for slot, name, kind, default in self._layout["tables"][table]
        }

    def numbers(self, enum: str) -> dict[str, int]:
        numbers: dict[str, int] = self._layout["enums"][enum]
        return numbers

    @cache  # noqa: B019
    def names(self, enum: str) -> dict[int, str]:
        return {number: name for name, number in self.numbers(enum).items()}

    def _field(self, slot: int, name: str, spec: str, default: Any) -> Field:
        kind, _, target = spec.partition(":")
        if len(kind) == 1:
            return Field(slot, name, "scalar", kind, "", default)
        if kind == "enum":
            enum, _, code = target.partition(":")
            return Field(slot, name, kind, code, enum, self.names(enum)[default])
        return Field(slot, name, kind, "I", target, None)


TFLITE = Dialect("tflite", "TFLite", b"TFL3", 3)
CIRCLE = Dialect("circle", "Circle", b"CIR0", 0)
DIALECTS: dict[Format, Dialect] = {"tflite": TFLITE, "circle": CIRCLE}
