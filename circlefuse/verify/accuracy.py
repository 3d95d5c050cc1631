"""How often two models agree on the user's samples, and how often each is right."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlefuse.errors import UsageError
from circlefuse.ir import Array, Model, Tensor
from circlefuse.ir.encoding import dequantize
from circlefuse.runtimes.litert import XNNPACK
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify.labels import Labels, label_arrays, load_labels
from circlefuse.verify.outcome import Accuracy, Agreement, Check, Verification
from circlefuse.verify.samples import Samples, samples_of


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
    checks = verification.model
    if max_drop is not None and accuracy.before is not None and accuracy.after is not None:
        drop = round(100 * (accuracy.before - accuracy.after), 9)
        detail = f"it changes by {-drop or 0:+.2f} points; a drop of {max_drop:g} is allowed"
        checks = (*checks, Check("the accuracy", XNNPACK.name, "failed", detail)) if drop > max_drop else checks
    return replace(verification, model=checks, accuracy=accuracy)


def _measure(models: Sequence[Model], samples: Samples, labels: Labels | None) -> Accuracy:
    arrays, calls = samples_of(models[0], samples)
    with Worker() as worker:
        runs = [Runnable(model, f"scored-{i}", worker).run(XNNPACK, calls) for i, model in enumerate(models)]
    agreements, decisions, count = [], [], len(calls)
    for index, tensor in enumerate(models[0].graphs[0].outputs):
        before, after = ([_real(outputs[index], tensor) for outputs in run] for run in runs)
        if before[0].dtype.kind in "biuf" and [a.shape for a in before] == [a.shape for a in after]:
            top_1 = None
            if (scores := _scores(before)) is not None and (others := _scores(after)) is not None:
                decisions.append((scores, others))
                top_1 = float(np.mean(scores.argmax(axis=1) == others.argmax(axis=1))) if scores.shape[1] > 1 else None
            agreements.append(Agreement(tensor.name, top_1, float(np.mean(list(map(_cosine, before, after))))))
    accuracy = Accuracy(count, tuple(arrays), tuple(agreements))
    if labels is None:
        return accuracy
    if not decisions:
        raise UsageError("--labels needs an output with a score for each class, or with the class itself")
    scores, others = decisions[0]
    name, classes = load_labels(labels, len(scores), arrays)
    if scores.shape[1] > 1 and classes.max() >= scores.shape[1]:
        raise UsageError(f"a label is {classes.max()}, and the model has {scores.shape[1]} classes, counted from 0")
    is_probability = bool(((scores >= 0) & (scores <= 1)).all())
    was, now = (float(np.mean(_decided(rows, is_probability) == classes)) for rows in (scores, others))
    return replace(accuracy, samples=len(scores), labels=name, before=was, after=now)


def _real(value: Array, tensor: Tensor) -> Array:
    return value if tensor.type.quant is None else dequantize(value, tensor.type.quant)


def _scores(values: Sequence[Array]) -> Array | None:
    """A row for each sample, if an output has only a batch axis and a class axis."""
    if any(sum(size > 1 for size in value.shape[1:]) > 1 or value.size != values[0].size for value in values):
        return None
    is_batched = values[0].ndim > 1 or values[0].dtype.kind != "f"
    rows = len(values[0]) if values[0].ndim and is_batched else 1
    return np.reshape(values, (len(values) * rows, -1)) if values[0].size else None


def _decided(scores: Array, is_probability: bool) -> Array:
    """A single number is the class itself, or a probability or a logit for class 1."""
    if scores.shape[1] > 1:
        return np.asarray(scores.argmax(axis=1))
    return scores[:, 0] if scores.dtype.kind != "f" else scores[:, 0] > (0.5 if is_probability else 0)


def _cosine(a: Array, b: Array) -> float:
    """Where either is no number, equal values count for nothing and unequal ones make it 0."""
    is_finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=a.dtype.kind == "f"):
        return 0.0
    x, y = a[is_finite].astype(np.float64), b[is_finite].astype(np.float64)
    size = float(np.linalg.norm(x) * np.linalg.norm(y))
    return float(x @ y) / size if size else float(np.array_equal(x, y))
