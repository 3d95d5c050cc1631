"""Which models a batch holds, and where each result goes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from circlefuse.errors import UsageError
from circlefuse.formats.files import format_of
from circlefuse.formats.recognize import is_model
from circlefuse.importers.recognition import is_framework_model


class Job(NamedTuple):
    source: Path
    output: Path

    @property
    def identity(self) -> tuple[str, str, str | None]:
        """Equal for jobs that only links or spelling tell apart. One run serves them all."""
        return os.path.realpath(self.source), os.path.realpath(self.output), format_of(self.output)


class Plan(NamedTuple):
    folder: Path
    jobs: list[Job]
    notes: list[str]
    """One for each folder that was not searched."""

    @property
    def distinct_jobs(self) -> list[Job]:
        return list({job.identity: job for job in self.jobs}.values())


def is_model_folder(path: Path) -> bool:
    """Whether it is a folder to search for models, which a SavedModel is not."""
    return os.path.isdir(path) and not is_framework_model(path)


def plan_batch(models: Iterable[Path], folder: Path) -> Plan:
    """A job for each model, and for each one in a folder. The layout of a folder is kept."""
    models = list(models)
    jobs: dict[Path, Job] = {}
    notes: list[str] = []
    for model in models:
        is_folder = is_model_folder(model)
        for source in _models_in(model, folder, notes) if is_folder else [model]:
            output = folder / (source.relative_to(model) if is_folder else Path(os.path.abspath(source)).name)
            if is_framework_model(source):
                output = output.with_name(f"{output.name.removesuffix('.keras')}.tflite")
            job = Job(source, output)
            if jobs.setdefault(output, job).identity != job.identity:
                raise UsageError(f"{jobs[output].source} and {source} would both be written to {output}")
    if not jobs:
        raise UsageError(" ".join([f"there is no model in {', '.join(map(str, models))}.", *notes]).removesuffix("."))
    return Plan(folder, list(jobs.values()), notes)


def _models_in(folder: Path, destination: Path, notes: list[str]) -> Iterator[Path]:
    """Hidden entries and the destination are left out. Links to folders are not followed, since they may loop."""

    def note_unreadable(error: OSError) -> None:
        notes.append(f"Skipped the folder {error.filename}: {(error.strerror or '').lower()}.")

    for parent, folders, files in os.walk(folder, onerror=note_unreadable):
        inside = _visible(parent, folders)
        folders.clear()
        for path in inside:
            if is_framework_model(path):
                yield path
            elif path.is_symlink():
                notes.append(f"Skipped the linked folder {path}; name it as a model to include it.")
            elif os.path.realpath(path) != os.path.realpath(destination):
                folders.append(path.name)
        yield from filter(_counts_as_model, _visible(parent, files))


def _visible(parent: str, names: Iterable[str]) -> list[Path]:
    return [Path(parent, name) for name in sorted(names) if not name.startswith(".")]


def _counts_as_model(path: Path) -> bool:
    """By its content, or by its name, so that a damaged one is reported."""
    if format_of(path) is not None or is_framework_model(path):
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return is_model(file.read(8))
    return False
