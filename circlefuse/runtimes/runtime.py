"""What a runtime is. Its methods are called in the worker."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from circlefuse.runtimes.placement import Placement

if TYPE_CHECKING:
    from circlefuse.ir import Array, Format
    from circlefuse.runtimes.extras import Extra


class Call(NamedTuple):
    """One invocation: of a signature with its inputs by name, or of the main graph with them in order."""

    signature: str | None
    inputs: "dict[str, Array]"

    @classmethod
    def of(cls, values: "Iterable[Array]") -> "Call":
        """A call of the main graph."""
        return cls(None, {str(position): value for position, value in enumerate(values)})


class Session(Protocol):
    """A model that a runtime has loaded."""

    def run(self, call: Call) -> "list[Array]": ...

    def repeat(self) -> None:
        """Compute the last call of the main graph again, and as little else as can be. This is what is timed."""


class Runtime(ABC):
    format: "ClassVar[Format]" = "tflite"
    """The format that it must be given."""
    is_requested: ClassVar[bool] = False
    """The user names it, so it is an error if it validates nothing. It may compute on another device."""
    is_optional_device: ClassVar[bool] = False
    """A target implies it. It may be missing, or wrong on the source, so results are held against the CPU's outputs."""
    is_static: ClassVar[bool] = False
    """It runs only the main graph, and only at the stored shapes."""
    lacks_ops: ClassVar[bool] = False
    """No target keeps to its ops, so a result that it refuses is not wrong."""
    has_arena: ClassVar[bool] = False
    """It plans all its memory ahead, and `arena_bytes` says how much."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def extra(self) -> "Extra | None":
        return None

    @property
    def absence(self) -> str | None:
        """Why it cannot be used, if its extra is not installed."""
        return self.extra and self.extra.absence

    @abstractmethod
    def open(self, path: str) -> Session: ...

    def run(self, path: str, calls: Sequence[Call]) -> "list[list[Array]]":
        """Make the calls on one instance, so that state carries over. Returns the outputs of each."""
        session = self.open(path)
        return [session.run(call) for call in calls]

    def place(self, path: str, call: Call) -> Placement | None:
        """None if the runtime delegates nothing."""
        return None

    def arena_bytes(self, path: str) -> int:
        raise NotImplementedError
