"""What an op can read."""

from typing import Any, TypeAlias

from circlefuse.ir.blob import Blob
from circlefuse.ir.sealed import Sealed, initialize
from circlefuse.ir.types import TensorType

Wire: TypeAlias = dict[str, Any]
"""A table as the file held it. The IR carries it along, and only `formats` looks inside."""


class Value:
    """A tensor, or an op that stands for its result."""

    __slots__ = ()

    @property
    def type(self) -> TensorType:
        raise NotImplementedError


class Tensor(Value, Sealed):
    """An edge of the graph. Names, quantization and signature entries belong to it."""

    __slots__ = ("__dict__", "_blob", "_wire", "name", "type")  # the rest nearly always keep their defaults

    type: TensorType
    name: str
    is_variable: bool = False
    _wire: Wire | None
    _blob: Blob | None
    _original: "Tensor | None" = None
    """The source's tensor with the same values, if this one has taken its place under another name or type."""
    _companions: "dict[str, Tensor] | None" = None
    """Blockwise quantization keeps its scales in tensors that no op lists."""

    def __init__(self, type: TensorType, name: str = "", wire: Wire | None = None, blob: Blob | None = None) -> None:
        initialize(self, "type", type)
        initialize(self, "name", name)
        initialize(self, "_wire", wire)
        initialize(self, "_blob", blob)

    def _retyped(self, type: TensorType) -> "Tensor":
        """A tensor to take this one's place, of which more is known."""
        return self._replacement(type, self.name, self._wire)

    def _renamed(self, name: str) -> "Tensor":
        return self._replacement(self.type, name, None)

    def _replacement(self, type: TensorType, name: str, wire: Wire | None) -> "Tensor":
        tensor = Tensor(type, name, wire, self._blob if wire else None)
        tensor._original = self._original or self
        return tensor

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.type}>"
