"""What every command prints through."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

from circlefuse.errors import CirclefuseError, VerificationError
from circlefuse.report.terminal import plain, printable, with_short_names

_LONGEST_PATH = 260  # in an error, a longer word is a name from the model


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means a wrong result


def show(items: Iterable[RenderableType]) -> None:
    console = _Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    with _printing():
        for item in items:
            # In a pipe, lines stay whole for grep. On a terminal they break between words.
            console.print(item, soft_wrap=isinstance(item, str | Text) and not sys.stdout.isatty())


def present(data: object, items: Iterable[RenderableType], is_json: bool) -> None:
    """A command's answer: its data as JSON, or else the items that show it."""
    if is_json:
        with _printing():
            print(as_json(data), end="", flush=True)
    else:
        show(items)


def as_json(data: object) -> str:
    return json.dumps(_finite(data), indent=1) + "\n"


def write_text(path: Path, text: str) -> None:
    from circlefuse.formats.files import write_file

    write_file(path, [text.encode("utf-8", "backslashreplace")])


def leave_stdout_to(paths: Iterable[Path]) -> None:
    """If one of the files to be written is the standard output, print to the standard error from now on."""
    for path in paths:
        with suppress(OSError, ValueError):
            if os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno())) and not path.is_char_device():
                sys.stdout = sys.stderr


@contextmanager
def working(task: str) -> Iterator[Callable[[str], None] | None]:
    """On a terminal, a spinner and a function that says what is being done."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    with console.status(plain(task)) as status:
        yield lambda step: status.update(plain(f"{task}: {step}"[: console.width - 4]))


@contextmanager
def counting(task: str) -> Iterator[Callable[[int, int], None]]:
    """On a terminal, a progress bar. Gives a function that takes how many are done, and of how many."""
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        counter = bar.add_task(task, total=None)
        yield lambda done, total: bar.update(counter, completed=done, total=total)


def complain(error: CirclefuseError) -> int:
    """Print an error as one line, and give its exit status."""
    with suppress(OSError):  # the status must tell even where the line cannot
        print(f"circlefuse: {printable(with_short_names(str(error), _LONGEST_PATH))}", file=sys.stderr)
    return 1 if isinstance(error, VerificationError) else 2


@contextmanager
def _printing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit fails on the same text again
        if not isinstance(error, BrokenPipeError):  # a reader that has seen enough is no fault
            raise CirclefuseError(f"cannot print the result: {(error.strerror or '').lower()}") from None


def _finite(data: object) -> object:
    """JSON has no infinity."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
