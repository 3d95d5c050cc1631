"""A child process for the runtimes, any of which can abort, segfault or hang on a bad model."""

import contextlib
import os
import pickle  # only between this process and its own child; nothing from a user is unpickled
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import ParamSpec, Self, TypeVar

from circlefuse.formats.files import write_file
from circlefuse.ir import Blob

_P = ParamSpec("_P")
_T = TypeVar("_T")

DEFAULT_TIMEOUT = 300.0


class RunError(Exception):
    """A runtime refused a model, crashed on it, or took too long."""


class Worker:
    """Starts on first use, and again after a crash."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._folder: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def stage(self, name: str, pieces: Iterable[bytes | Blob]) -> str:
        """Put a file where the child can map it. It lasts until the name is used again."""
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="circlefuse-"))
        write_file(self._folder / name, pieces)
        return str(self._folder / name)

    def call(self, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run an importable function in the child."""
        process = self._process = self._process or _start()
        assert process.stdin is not None
        assert process.stdout is not None
        timer = threading.Timer(self._timeout, process.kill)
        timer.start()
        try:
            pickle.dump((function, args, kwargs), process.stdin)
            process.stdin.flush()
            error, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            timed_out = not timer.is_alive() or timer.finished.is_set()
            status = self._stop()
            raise RunError(f"it took over {self._timeout:g} s" if timed_out else f"it crashed ({status})") from None
        finally:
            timer.cancel()
        if error is not None:
            raise RunError(error)
        value: _T = result
        return value

    def _stop(self) -> str:
        process, self._process = self._process, None
        if process is None:
            return ""
        process.kill()
        with contextlib.suppress(OSError), process:
            pass  # closes the pipes and waits
        return f"signal {-process.wait()}" if process.wait() < 0 else f"status {process.wait()}"


def _start() -> "subprocess.Popen[bytes]":
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "circlefuse.verify.child"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
    )
