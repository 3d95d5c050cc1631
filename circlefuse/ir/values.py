"""What an op can read."""

from typing import Any, TypeAlias

from circlefuse.ir.blob import Blob
from circlefuse.ir.types import TensorType

Wire: TypeAlias = dict[str, Any]
"""A table as the file held it. The IR carries it along, and only `formats` looks inside."""


class Value:
    """A tensor, or an op that stands for its result."""

    __slots__ = ()

    @property
    def type(self) -> TensorType:
        raise NotImplementedError


class Tensor(Value):
    """An edge of the graph. Names, quantization and signature entries belong to it."""

    __slots__ = ("blob", "companions", "is_variable", "name", "type", "wire")

    type: TensorType

    def __init__(self, type: TensorType, name: str = "", wire: Wire | None = None, blob: Blob | None = None) -> None:
        self.type = type
        self.name = name
        self.wire = wire
        self.blob = blob
        self.is_variable = False
        # Blockwise quantization keeps its scales in tensors that no op lists.
        self.companions: dict[str, Tensor] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.type}>"
