"""Public objects that a user can read and cannot change. A result shares its ops and tensors with its source."""

from typing import TYPE_CHECKING


class Sealed:
    """Attributes without a leading underscore are read-only."""

    __slots__ = ()

    if not TYPE_CHECKING:  # a type checker would take this to mean that any attribute exists

        def __setattr__(self, name: str, value: object) -> None:
            if name[0] != "_":
                raise AttributeError(f"{type(self).__name__}.{name} is read-only; a rule is the way to change a graph")
            initialize(self, name, value)

        def __delattr__(self, name: str) -> None:
            raise AttributeError(f"{type(self).__name__}.{name} is read-only")


initialize = object.__setattr__
"""Set one attribute of an object that is being made."""


def assign(target: object, **attributes: object) -> None:
    """Set public attributes of an object that no user has seen yet."""
    for name, value in attributes.items():
        initialize(target, name, value)
