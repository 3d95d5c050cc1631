"""One set of calls, and the verdict on two sets of outputs for it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from circlefuse.ir import Array, Model, Tensor
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.runtime import Call, Runtime
from circlefuse.verify.outcome import Check, Status
from circlefuse.verify.tolerance import CAP, Tolerance, is_finite

Outputs: TypeAlias = dict[Tensor, list[Array]]
"""For each output of the source, its value in every call."""

CONSTANT = "the outputs are the same for every input"

_SEVERITY: tuple[Status, ...] = ("passed", "inconclusive", "failed")
_NOISE_MULTIPLE = 3
_DELEGATED_INTEGERS = 1e-2  # a rewrite may move an op into or out of a delegate, whose integer rounding is its own
_MOSTLY_ROUNDING = 0.5  # single steps that add up to this share of an output may be all that it holds
_FLOAT_NUDGE = 2e-6  # the rounding that a few float32 ops add up to


@dataclass(frozen=True, eq=False)
class Trial:
    """Calls that are made on one instance of a model, so that state carries over."""

    subject: str
    calls: Sequence[Call]
    inputs: str = ""
    """What they hold, in words."""
    usual: "Trial | None" = None
    """The first trial, if this is a further one, whose inputs may be unlike any that the model is meant for."""
    is_one_sample: bool = False
    """All its calls repeat the only sample that the user gave."""

    def tells(self, values: Sequence[Array]) -> bool:
        """Whether agreeing on an output with these values proves anything. One sample can vary only within itself."""
        return varies(values) or (self.is_one_sample and np.unique(_numbers(values[0])).size > 1)

    def nudged(self, allowed: Tolerance) -> "Trial":
        """The trial with its inputs moved by as much as rounding moves the values in a model.

        If that upsets the source's outputs, the source is ill-conditioned here. Only float32's own
        rounding counts on usual inputs: there, a model that magnifies coarser rounding must be spared it.
        """
        rng = np.random.default_rng(0)
        is_coarse = self.usual is not None and allowed.by_rms

        def nudge(value: Array) -> Array:
            if value.dtype.kind == "f" and value.size:
                amount = _FLOAT_NUDGE * (np.abs(value) + (self.usual is not None))
                amount = amount + is_coarse * allowed.limit / _NOISE_MULTIPLE * max(float(value.std()), 1)
                return np.asarray(value + amount * rng.standard_normal(value.shape), value.dtype)
            if is_coarse and value.dtype.kind in "iu" and value.dtype.itemsize <= 2:
                return np.asarray(value ^ rng.integers(0, 2, value.shape, value.dtype))
            return value

        calls = [Call(key, {name: nudge(value) for name, value in inputs.items()}) for key, inputs in self.calls]
        return replace(self, calls=calls)


def outputs_of(model: Model, call: Call) -> Sequence[Tensor]:
    """In the order in which runtimes return them."""
    for signature in model.signatures:
        if signature.key == call.signature:
            return [tensor for _, tensor in sorted(dict(signature.outputs).items())]
    return model.graphs[0].outputs


def by_output(tensors: Iterable[Sequence[Tensor]], runs: Iterable[Sequence[Array]]) -> Outputs:
    """Both have an entry for each call."""
    outputs: Outputs = {}
    for names, values in zip(tensors, runs, strict=True):
        for tensor, value in zip(names, values, strict=False):
            outputs.setdefault(tensor, []).append(value)
    return outputs


def distance(
    wanted: Outputs, got: Outputs, allowed: Tolerance, usual: Outputs | None = None, finite_only: bool = False
) -> float:
    """The error of the worst output."""
    return max(_errors(wanted, got, allowed, usual, finite_only), default=0.0)


def _errors(wanted: Outputs, got: Outputs, allowed: Tolerance, usual: Outputs | None, finite_only: bool) -> list[float]:
    return [
        allowed.error(values, got.get(tensor, ()), tensor.type.quant, (usual or {}).get(tensor, ()), finite_only)
        for tensor, values in wanted.items()
    ]


def varies(values: Sequence[Array]) -> bool:
    """Whether an output's numbers differ between calls. Agreeing with a constant, or on NaN, proves nothing."""
    return not all(np.array_equal(a, b) for a, b in pairwise(map(_numbers, values)))


def _numbers(value: Array) -> Array:
    return np.where(is_finite(value), value, 0) if value.dtype.kind == "f" else value


def judge(
    trial: Trial,
    runtime: Runtime,
    wanted: Outputs,
    got: Outputs,
    allowed: Tolerance,
    alternatives: Callable[[], Iterable[Outputs]] = tuple,
    usual: Outputs | None = None,
) -> Check:
    """Whether `got` is within what is allowed of `wanted`.

    `alternatives` are outputs that the source might as well have given. How far an output strays in them is its own
    noise, and widens its limit up to the cap. `usual` are the outputs in the first trial, if this is a further one.
    """
    if runtime is not BUILTIN:
        limit = max(allowed.limit, _DELEGATED_INTEGERS) if allowed.exact_integers else allowed.limit
        allowed = Tolerance(limit, allowed.by_rms)
    is_further = usual is not None
    differences = [
        _Difference(error, allowed, allowed.exact_integers and values[0].dtype.kind in "biu", is_further)
        for error, values in zip(_errors(wanted, got, allowed, usual, is_further), wanted.values(), strict=True)
    ]
    others = iter(() if allowed.is_strict else alternatives())
    while not all(each.is_allowed for each in differences) and (other := next(others, None)):  # each costs a run
        noises = _errors(wanted, _where_finite(other, wanted), allowed, usual, finite_only=True)
        differences = [d._replace(noise=max(d.noise, noise)) for d, noise in zip(differences, noises, strict=True)]

    worst = max(differences, key=lambda d: (_SEVERITY.index(d.status), d.error), default=_Difference(0.0, allowed))
    error = worst.error if worst.error < math.inf else None
    check = Check(trial.subject, runtime.name, worst.status, worst.detail, error, allowed=worst.limit)
    if check.status != "passed":
        return check
    if not any(trial.tells([*(usual or {}).get(tensor, ())[:1], *values]) for tensor, values in wanted.items()):
        return replace(check, status="inconclusive", detail=CONSTANT)
    with_rounding = distance(wanted, got, allowed._replace(exact_integers=True), usual, finite_only=True)
    if with_rounding > _MOSTLY_ROUNDING:
        detail = "the outputs span so few steps that a fault would look like rounding"
        return replace(check, status="inconclusive", detail=detail)
    return replace(check, detail="outputs differ by one step at most") if with_rounding and not error else check


class _Difference(NamedTuple):
    """How far one output is from the source's, and what that means."""

    error: float
    allowed: Tolerance
    must_be_equal: bool = False
    is_on_further_probe: bool = False
    noise: float = 0.0

    @property
    def limit(self) -> float:
        return 0.0 if self.must_be_equal else max(self.allowed.limit, min(_NOISE_MULTIPLE * self.noise, CAP))

    @property
    def is_allowed(self) -> bool:
        return self.error <= self.limit

    @property
    def status(self) -> Status:
        if self.is_allowed:
            return "passed"
        needed = _NOISE_MULTIPLE * self.noise
        is_explained = self.is_on_further_probe or (self.error <= needed and not self.must_be_equal)
        return "inconclusive" if needed > CAP and is_explained and math.isfinite(self.error) else "failed"

    @property
    def detail(self) -> str:
        if not self.error:
            return "outputs are identical"
        if math.isinf(self.error):
            return "outputs differ in shape or text, or in where they are finite"
        difference = f"outputs differ by {self.error:.2g} of their {'RMS' if self.allowed.by_rms else 'peak'}"
        own_noise = f"the source's own differ by {self.noise:.2g} with rounding alone"
        if self.status == "inconclusive":
            return f"{difference}; {own_noise}, and no more than {CAP:g} is allowed"
        widened = f", since {own_noise}" if self.is_allowed and self.limit > self.allowed.limit else ""
        return f"{difference}; {'no step' if self.must_be_equal else f'{self.limit:.2g}'} is allowed{widened}"


def _where_finite(outputs: Outputs, otherwise: Outputs) -> Outputs:
    """Kernels disagree on NaN, and that is no measure of how they round."""

    def mended(value: Array, other: Array) -> Array:
        is_alike = value.dtype.kind == "f" and value.shape == other.shape
        return np.where(is_finite(value), value, other) if is_alike else value

    return {tensor: list(map(mended, outputs.get(tensor, ()), values)) for tensor, values in otherwise.items()}
