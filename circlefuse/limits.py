"""How much a model may ask for. The defaults lie above any real model, and stop a small file that asks for more."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import NamedTuple

from circlefuse.errors import LimitError, UsageError

GIB = 1 << 30


class Limits(NamedTuple):
    ops: float = 1_000_000
    """In all subgraphs, with each composite counted as its decomposition too."""
    tensors: float = 4_000_000
    rank: float = 16
    nesting: float = 32
    """How deep control flow and composites may call subgraphs."""
    memory: float = 8
    """GiB that running a model may take, its mapped file apart."""
    time: float = 120
    """Seconds that one run of a model on one runtime may take."""


_CURRENT = ContextVar("limits", default=Limits())  # noqa: B039 - it is immutable


def current_limits() -> Limits:
    return _CURRENT.get()


@contextmanager
def limited(**limits: float) -> Iterator[None]:
    """Raise or lower some limits for a block: `with limited(ops=5_000_000, time=600): ...`"""
    for name, value in limits.items():
        if name not in Limits._fields:
            choices = get_close_matches(name, Limits._fields, 1) or Limits._fields
            raise UsageError(f"there is no limit named {name!r}; try {', '.join(choices)}")
        if not isinstance(value, int | float) or not value > 0:
            raise UsageError(f"the limit {name} must be a positive number, not {value!r}")
    token = _CURRENT.set(current_limits()._replace(**limits))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def exceeded(name: str, what: str) -> LimitError:
    """The error for a limit that `what` went past."""
    unit, placeholder = {"memory": (" GiB", "GIB"), "time": (" s", "SECONDS")}.get(name, ("", "N"))
    limit = getattr(current_limits(), name)
    return LimitError(f"{what}, and the limit is {limit:,.12g}{unit}; --limit {name}={placeholder} raises it")
