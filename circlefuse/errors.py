"""Everything circlefuse raises on purpose. Each message is one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager

__all__ = [
    "CirclefuseError", "ConversionError", "LimitError", "ModelError", "RuleError", "UsageError", "VerificationError",
    "WriteError",
]  # fmt: skip


class CirclefuseError(Exception):
    """The base of every error below."""


class ModelError(CirclefuseError):
    """The input is missing, damaged, or not a TFLite or Circle model."""


class ConversionError(CirclefuseError):
    """The model holds something that the output format cannot."""


class WriteError(CirclefuseError):
    """The destination could not be written. It is as it was."""


class UsageError(CirclefuseError):
    """An argument is wrong: an unknown rule, samples that do not fit, a missing extra."""


class LimitError(CirclefuseError):
    """The model is past a stated limit. The message names the way to raise it."""


class VerificationError(CirclefuseError):
    """A result does not compute what its source does."""


class RuleError(CirclefuseError):
    """A rule raised, or left a malformed graph. This is a bug in the rule."""


@contextmanager
def about(place: object) -> Iterator[None]:
    """An error from the block starts with the file or member that it is about, once."""
    try:
        yield
    except CirclefuseError as error:
        if not str(error).startswith(f"{place}: "):
            error.args = (f"{place}: {error}",)
        raise
