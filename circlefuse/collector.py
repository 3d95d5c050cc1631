"""Sparing a large graph the work of Python's memory management."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 50_000


def collect_seldom() -> None:
    """For a command, whose modules and graphs live until it ends. The collector still runs, but not at the exit."""
    gc.set_threshold(_YOUNG_OBJECTS)
    atexit.register(gc.freeze)


@contextmanager
def collector_paused() -> Iterator[None]:
    """The cycle collector would walk every object again and again, and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
