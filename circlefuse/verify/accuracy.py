"""How often two models agree on the user's samples, and how often each is right."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlefuse.errors import UsageError
from circlefuse.ir import Array, Model
from circlefuse.runtimes.litert import XNNPACK
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify.labels import Labels, label_arrays, load_labels
from circlefuse.verify.outcome import Accuracy, Agreement, Check, Verification
from circlefuse.verify.samples import Samples, samples_of
from circlefuse.verify.tolerance import real_values


def require_measurable(samples: Samples | None, labels: Labels | None, max_drop: float | None) -> None:
    if labels is not None and samples is None:
        raise UsageError("--labels needs --inputs, the samples that they belong to")
    if max_drop is not None and labels is None:
        raise UsageError("--max-accuracy-drop needs --labels")
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise UsageError(f"--max-accuracy-drop is in percentage points, from 0 to 100, not {max_drop}")
    if labels is not None:
        label_arrays(labels)  # a bad file should not wait for the end of a long run


def with_accuracy(
    verification: Verification, models: Sequence[Model], samples: Samples, labels: Labels | None, max_drop: float | None
) -> Verification:
    """`models` are the source and the result. The accuracy may fall by `max_drop` percentage points."""
    if any(check.subject == "the interface" for check in verification.model):
        return verification
    try:
        accuracy = _measure(models, samples, labels)
    except RunError as error:
        if labels is None or verification.failure:
            return verification  # its checks say what does not run
        raise UsageError(f"the accuracy cannot be measured, since a model does not run: {error}") from None
    checks = () if max_drop is None else _checks_of_drop(accuracy, max_drop)
    return replace(verification, model=(*verification.model, *checks), accuracy=accuracy)


def _checks_of_drop(accuracy: Accuracy, max_drop: float) -> Iterator[Check]:
    """There is none for a drop that is within the limit, and could have been past it."""
    assert accuracy.before is not None
    assert accuracy.after is not None
    drop = round(100 * (accuracy.before - accuracy.after), 9)
    if drop > max_drop:
        detail = f"it changes by {-drop:+.2f} points; a drop of {max_drop:g} is allowed"
        yield Check("the accuracy", XNNPACK.name, "failed", detail)
    elif 100 * accuracy.before <= max_drop:
        detail = f"the source gets only {accuracy.before:.2%} right, so no result could drop by more than {max_drop:g}"
        yield Check("the accuracy", XNNPACK.name, "inconclusive", f"{detail} points; do the labels fit the samples?")


class _Scores(NamedTuple):
    """An output of the source and of the result, with a row for each sample."""

    name: str
    before: Array
    after: Array


def _measure(models: Sequence[Model], samples: Samples, labels: Labels | None) -> Accuracy:
    arrays, calls = samples_of(models[0], samples)
    with Worker() as worker:
        runs = [Runnable(model, f"scored-{i}", worker).run(XNNPACK, calls) for i, model in enumerate(models)]
    agreements, scored = [], []
    for index, tensor in enumerate(models[0].graphs[0].outputs):
        before, after = ([real_values(outputs[index], tensor.type) for outputs in run] for run in runs)
        if before[0].dtype.kind in "biuf" and [a.shape for a in before] == [a.shape for a in after]:
            top_1 = None
            if (ours := _rows(before)) is not None and (theirs := _rows(after)) is not None:
                scored.append(_Scores(tensor.name, ours, theirs))
                top_1 = float(np.mean(_top(ours) == _top(theirs))) if ours.shape[1] > 1 else None
            agreements.append(Agreement(tensor.name, top_1, float(np.mean(list(map(_cosine, before, after))))))
    accuracy = Accuracy(len(calls), tuple(arrays), tuple(agreements))
    return accuracy if labels is None else _by_best_output(accuracy, scored, labels)


def _by_best_output(accuracy: Accuracy, scored: Sequence[_Scores], labels: Labels) -> Accuracy:
    """An embedding or a box looks like scores too. The labels belong to the output that gets most of them right."""
    fitting, misfits = [], []
    for scores in scored:
        try:
            fitting.append(_with_labels(accuracy, scores, labels))
        except UsageError as error:
            misfits.append(error)
    if fitting:
        return max(fitting, key=lambda each: each.before or 0)
    raise next(iter(misfits), UsageError("--labels needs an output with a score for each class, or the class itself"))


def _with_labels(accuracy: Accuracy, scores: _Scores, labels: Labels) -> Accuracy:
    name, classes = load_labels(labels, len(scores.before), accuracy.arrays)
    before, after, count = _decisions(scores)
    if classes.max() >= count:
        raise UsageError(f"a label is {classes.max()}, and the model has {count} classes, counted from 0")
    was, now = float(np.mean(before == classes)), float(np.mean(after == classes))
    return replace(accuracy, samples=len(classes), labels=name, before=was, after=now, output=scores.name)


def _rows(values: Sequence[Array]) -> Array | None:
    """A row for each sample, if an output has only a batch axis and a class axis."""
    if any(sum(size > 1 for size in value.shape[1:]) > 1 or value.size != values[0].size for value in values):
        return None
    is_batched = values[0].ndim > 1 or values[0].dtype.kind != "f"
    rows = len(values[0]) if values[0].ndim and is_batched else 1
    return np.reshape(values, (len(values) * rows, -1)) if values[0].size else None


def _decisions(scores: _Scores) -> tuple[Array, Array, float]:
    """The class that each model gives each sample, and how many classes there are.

    A single number is the class itself if it is always whole, and else a probability or a logit for class 1.
    """
    _, before, after = scores
    if before.shape[1] > 1:
        return _top(before), _top(after), before.shape[1]
    before, after = before[:, 0].astype(np.float64), after[:, 0].astype(np.float64)
    if np.array_equal(before, np.abs(np.rint(before))) and (scores.before.dtype.kind != "f" or before.max() > 1):
        return before, after, math.inf
    threshold = 0.0 if ((before < 0) | (before > 1)).any() else 0.5
    return np.heaviside(before - threshold, 0), np.heaviside(after - threshold, 0), 2


def _top(scores: Array) -> Array:
    """The class with the highest score. It is NaN, which equals no class, where a score is."""
    return np.where(np.isnan(scores).any(axis=1), np.nan, scores.argmax(axis=1))


def _cosine(a: Array, b: Array) -> float:
    """Where either is no number, equal values count for nothing and unequal ones make it 0. So does nothing but NaN."""
    is_finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True) or (a.size and np.isnan(a).all()):
        return 0.0
    x, y = a[is_finite].astype(np.float64), b[is_finite].astype(np.float64)
    size = float(np.linalg.norm(x) * np.linalg.norm(y))
    return float(x @ y) / size if size else float(np.array_equal(x, y))
