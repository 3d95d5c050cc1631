"""A back end's kernels: their speed from benchmarks/calibrate.py, their types from benchmarks/coverage.py."""

import json
import operator
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from circlefuse.ir import Op
from circlefuse.ops import TransposeConvBias
from circlefuse.ops.versions import required_version
from circlefuse.targets.work import Work, kernel_of, precision_of, signature_of, work_of

FORMAT_VERSION = 1

# Kinds that do the same work share a row, so that noise does not choose between them.
_PRICED_AS = {"SQUEEZE": "RESHAPE", "EXPAND_DIMS": "RESHAPE", "GATHER_ND": "GATHER", "PADV2": "PAD"}
_ANY_OTHER = "TRANSPOSE"  # one pass over the data, an element at a time


class Row(NamedTuple):
    lanes: int
    depth: int
    rates: Work
    """The time that one unit of each part of the work takes."""

    def price(self, op: Op) -> float:
        return float(sum(map(operator.mul, self.rates, work_of(op, self.lanes, self.depth))))


def _row(lanes: int, depth: int, *rates: float) -> Row:
    return Row(lanes, depth, Work(*rates))


@dataclass(frozen=True)
class _Stored:
    name: str
    cpu: str | None = None
    """Names a further CPU that the same back end was measured on."""
    suffix: ClassVar[str | None] = None

    @property
    def path(self) -> Path:
        return Path(__file__).parent / "tables" / f"{'-'.join(filter(None, (self.name, self.cpu, self.suffix)))}.json"

    @cached_property
    def _content(self) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(self.path.read_bytes())
        assert content["version"] == FORMAT_VERSION
        return content


class Coverage(_Stored):
    """Has, for each kind of op, the element types in which the runtime ran it."""

    suffix = "types"

    def __contains__(self, kind: str) -> bool:
        return kind in self._content["kernels"]

    def lacks(self, op: Op, untried: Collection[str]) -> str | None:
        """`untried` are the runtime's other kinds of op, which cannot run alone. Any type passes for them."""
        if op.kind in untried:
            return None
        if op.kind not in (kernels := self._content["kernels"]):
            return "there is no kernel for it"
        signature = signature_of(op)
        return f"there is no kernel for {signature}" if signature and signature not in kernels[op.kind] else None


class Table(_Stored):
    """Has a row for each kernel in each precision that the back end ran it in."""

    def price(self, op: Op) -> float:
        """By the nearest row, for an op that has none of its own."""
        if isinstance(op, TransposeConvBias):
            op = op.as_builtin()
        precision, kernel = precision_of(op), kernel_of(op)
        nearest = (_PRICED_AS.get(name, name) for name in (kernel, kernel.rpartition("/")[0]))
        kernels = (*nearest, op.kind, _ANY_OTHER)
        table = self._content["kernels"]
        rows = (table.get(kernel, {}).get(p) for kernel in kernels for p in (precision, "float32", "int8"))
        return _row(*next(filter(None, rows))).price(op)

    @property
    def rows(self) -> dict[str, dict[str, Row]]:
        """By kernel and precision."""
        return {kernel: {p: _row(*row) for p, row in rows.items()} for kernel, rows in self._content["kernels"].items()}

    def lacks_kind(self, op: Op, unmeasured: Collection[str]) -> str | None:
        """`unmeasured` are the back end's other kinds of op."""
        return None if op.kind in self._precisions or op.kind in unmeasured else "there is no kernel for it"

    def lacks_precision(self, op: Op) -> str | None:
        precision, known = precision_of(op), self._precisions.get(op.kind)
        return f"there is no {precision} kernel for it" if known and precision and precision not in known else None

    def lacks_version(self, op: Op) -> str | None:
        newest = self._content["op_versions"].get(op.kind)
        if newest is not None and (version := max(op.version, required_version(op))) > newest:
            return f"it has version {version}, and the newest known is {newest}"
        return None

    @cached_property
    def _precisions(self) -> dict[str, set[str]]:
        """By kind, whatever the variant."""
        precisions: dict[str, set[str]] = {}
        for kernel, rows in self._content["kernels"].items():
            precisions.setdefault(kernel.partition("/")[0], set()).update(rows)
        return precisions
