"""The right class of each sample."""

import csv
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from circlefuse.errors import ModelError, UsageError
from circlefuse.formats.files import read_text
from circlefuse.ir import Array
from circlefuse.verify.samples import load_samples

Labels: TypeAlias = str | os.PathLike[str] | npt.ArrayLike


def load_labels(labels: Labels, count: int, inputs: Collection[str]) -> tuple[str, Array]:
    """The name of the array used, and a class for each of `count` samples. `inputs` name the inputs' arrays."""
    arrays = label_arrays(labels)
    fitting = {name: found for name, array in arrays.items() if (found := _classes(array, count)) is not None}
    if len(arrays) > 1:
        fitting = {name: classes for name, classes in fitting.items() if name not in inputs}
    if len(fitting) > 1:  # y_test goes with x_test
        fitting = {name: classes for name, classes in fitting.items() if f"x{name[1:]}" in inputs} or fitting
    if len(fitting) != 1:
        shapes = ", ".join(f"{name} has the shape {list(array.shape)}" for name, array in arrays.items())
        raise UsageError(f"the labels must be one array of {count:,} class numbers from 0, or one-hot rows; {shapes}")
    return fitting.popitem()


def label_arrays(labels: Labels) -> dict[str, Array]:
    """The arrays that may hold the labels, by name."""
    if not isinstance(labels, str | os.PathLike):
        return {"labels": np.asarray(labels)}
    if Path(labels).suffix.lower() in (".npy", ".npz"):
        return load_samples(labels)
    try:
        return {Path(labels).name: _numbers_in(read_text(labels))}
    except ModelError as error:
        raise UsageError(f"cannot read the labels {labels}: {str(error).removeprefix('cannot read it: ')}") from None
    except (ValueError, csv.Error) as error:
        raise UsageError(f"the labels {labels} must be text with a class number on each line: {error}") from None


def _numbers_in(text: str) -> Array:
    """A table without its header, its columns of names, and a first column that only numbers the rows."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    if not lines:
        raise ValueError("the file is empty")
    delimiter = next((mark for mark in ",;\t" if mark in lines[-1]), " ")
    rows = [list(map(_number, row)) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    is_number = np.isfinite(rows[-1])
    if not is_number.any():
        raise ValueError(f"there is none in {lines[-1][:40]!r}")
    is_like_the_last = [np.array_equal(np.isfinite(row), is_number) for row in rows]
    start = 0 if is_like_the_last[0] else 1
    if not all(is_like_the_last[start:]):
        raise ValueError(f"{lines[is_like_the_last.index(False, start)][:40]!r} is unlike the last line")
    table = np.array(rows[start:])[:, is_number]
    is_numbered = min(table.shape) > 1 and (np.diff(table[:, 0]) == 1).all() and (table.sum(axis=1) != 1).any()
    return np.squeeze(table[:, 1:] if is_numbered else table) if len(table) > 1 else table


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _classes(array: Array, count: int) -> Array | None:
    if array.dtype.kind not in "biuf" or not array.size or array.size % count:
        return None
    rows = array.reshape(count, -1)
    if not np.array_equal(rows, np.abs(np.rint(rows))) or not (rows < 2**31).all():
        return None
    if rows.shape[1] == 1:
        return rows[:, 0].astype(np.int64)
    return rows.argmax(axis=1) if len(array) == count and (rows.sum(axis=1) == 1).all() else None
