"""Ending on a signal by unwinding, so that drafts are removed and the worker is stopped."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from circlefuse.errors import CirclefuseError

_STOPPING = [known for known in signal.Signals if known.name in ("SIGHUP", "SIGINT", "SIGTERM")]


class _Stopped(BaseException):
    """Not a KeyboardInterrupt, which the argument parser would swallow."""


@contextmanager
def stoppable() -> Iterator[None]:
    """Say what stopped the block, and exit as a shell expects: with 128 and the signal's number."""
    handlers = {known: signal.getsignal(known) for known in _STOPPING}
    for known, handler in handlers.items():
        if handler is not signal.SIG_IGN:  # as under nohup
            signal.signal(known, _stop)
    try:
        yield
    except _Stopped as stopped:
        cause = signal.Signals(stopped.args[0])
        print(f"circlefuse: interrupted ({cause.name}); no file was left half written", file=sys.stderr)
        sys.exit(128 + cause)
    except MemoryError:
        raise CirclefuseError("the machine ran out of memory; no file was left half written") from None
    finally:
        for known, handler in handlers.items():
            signal.signal(known, handler)


def _stop(number: int, _: object) -> NoReturn:
    for known in _STOPPING:  # a second Ctrl-C must not cut the cleaning short
        signal.signal(known, signal.SIG_IGN)
    raise _Stopped(number)
