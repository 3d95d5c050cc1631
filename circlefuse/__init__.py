"""A verifying optimizer for TFLite and Circle models. docs/python.md lists the public names."""

from importlib import import_module
from typing import TYPE_CHECKING

from circlefuse.errors import (
    CirclefuseError,
    ConversionError,
    LimitError,
    ModelError,
    RuleError,
    UsageError,
    VerificationError,
    WriteError,
)

if TYPE_CHECKING:
    from circlefuse.api import Check, Model, Result, Verification, compare, load, optimize, save, to_bytes

__version__ = "0.1.0"

__all__ = [
    "Check",
    "CirclefuseError",
    "ConversionError",
    "LimitError",
    "Model",
    "ModelError",
    "Result",
    "RuleError",
    "UsageError",
    "Verification",
    "VerificationError",
    "WriteError",
    "compare",
    "load",
    "optimize",
    "save",
    "to_bytes",
]  # fmt: skip


def __getattr__(name: str) -> object:
    # The API needs numpy, which `circlefuse --help` should not wait for.
    if name in __all__:
        return getattr(import_module("circlefuse.api"), name)
    raise AttributeError(f"module 'circlefuse' has no attribute {name!r}")
