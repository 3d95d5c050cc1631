"""The check on a rewrite that drops or moves a quantization step.

Its error would drown in a whole model's rounding noise. So it is run by itself, on the activations
that the source really has, against the real-valued result of the ops that it replaces.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from circlefuse.ir import INT16, Array, Decline, Tensor, TensorType
from circlefuse.ir.encoding import quantize
from circlefuse.rewrite import Patch
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.runtime import Call
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify import probes
from circlefuse.verify.definition import in_real_numbers
from circlefuse.verify.outcome import Check
from circlefuse.verify.patches import run_side, sides_of, subject_of
from circlefuse.verify.tolerance import is_finite, real_values
from circlefuse.verify.trials import CONSTANT, varies

# In steps of 8-bit quantization over the output's range.
_WORST_STEPS = 3.0
_DRIFT_RMS_STEPS = 4.0


def has_quantized_data(patch: Patch) -> bool:
    """A patch of float ops requantizes too, if there is a quantization further on."""
    return any(tensor.type.quant for op in patch.matched for tensor in (*op.outputs, *op.input_tensors[:1]))


def check_in_steps(patch: Patch, activations: Sequence[Mapping[Tensor, Array]], worker: Worker) -> Check:
    """`activations` are the source's, in some calls. A rewrite keeps the tensors at its edges, so they stay valid."""
    before, after = sides_of(patch)
    inputs, subject = before.graphs[0].inputs, subject_of(patch)
    try:
        fed = _input_values(inputs, activations)
        real_fed = [[real_values(value, t.type) for value, t in zip(values, inputs, strict=True)] for values in fed]
        real = run_side(in_real_numbers(before.graphs[0]), list(map(Call.of, real_fed)), worker)
        old = run_side(before, calls := list(map(Call.of, fed)), worker)
    except (Decline, RunError) as error:
        return Check(subject, BUILTIN.name, "inconclusive", f"the old ops do not run: {error}")
    try:
        new = run_side(after, calls, worker)
    except RunError as error:
        return Check(subject, BUILTIN.name, "failed", f"the old ops run and the new do not: {error}")
    if [array.shape for run in old for array in run] != [array.shape for run in new for array in run]:
        return Check(subject, BUILTIN.name, "failed", "the result's shape differs")
    columns = [[np.concatenate(outputs, axis=None) for outputs in zip(*side, strict=True)] for side in (real, old, new)]
    checks = [_judged(subject, t.type, *arrays) for t, *arrays in zip(patch.results, *columns, strict=True)]
    return max(checks, key=lambda check: (check.status == "failed", check.status == "passed", check.error or 0))


def _input_values(inputs: Sequence[Tensor], activations: Sequence[Mapping[Tensor, Array]]) -> list[list[Array]]:
    """For each call. Where the source's are not known or do not vary, they are made up."""
    in_source = [tensor._original or tensor for tensor in inputs]
    is_known = all(tensor in values for values in activations for tensor in in_source)
    if is_known and any(varies([values[tensor] for values in activations]) for tensor in in_source):
        return [[values[tensor] for tensor in in_source] for values in activations]
    rng = np.random.default_rng(0)
    return [[_plausible(tensor, rng) for tensor in inputs] for _ in range(2)]


def _plausible(tensor: Tensor, rng: "np.random.Generator") -> Array:
    """Calibrated ranges hold the rare extremes; ordinary values lie near zero."""
    value, type = probes.probe(tensor, probes.Style(), rng), tensor.type
    if type.quant is None:
        return value
    return quantize(rng.standard_normal(value.shape) * max(map(abs, type.real_range)) / 4, type.quant, type.dtype)


def _judged(subject: str, type: TensorType, real: Array, old: Array, new: Array) -> Check:
    # A quantized result saturates where the real one is infinite. NaN has no right value.
    counted = is_finite(old) & (is_finite(real) if type.quant is None else ~np.isnan(real))
    real, old, new = (array[counted].astype(np.float64) for array in (real, old, new))
    if not real.size:
        return Check(subject, BUILTIN.name, "inconclusive", "the outputs hold no number")
    if not np.isfinite(new).all():
        return Check(subject, BUILTIN.name, "failed", "it gives NaN or infinity where the old ops give a number")
    if type.quant is None:  # a float result, judged in the steps that would suit it
        step, coarseness = float(np.ptp(real) / 255) or 1.0, 1
        real, old, new = real / step, old / step, new / step
    else:
        real = np.clip(real / type.quant.scale + type.quant.zero_point, *type.dtype.limits)
        coarseness = 256 if type.dtype is INT16 else 1
    was, error = (float(np.abs(array - real).max()) for array in (old, new))
    drift = float(np.sqrt(np.mean((old - new) ** 2)))
    most_drift = _DRIFT_RMS_STEPS * coarseness
    allowed = max(_WORST_STEPS * coarseness, min(was, most_drift))
    detail = f"{error:.1f} steps from the real-valued result, and {allowed:.1f} are allowed; the old ops were {was:.1f}"
    if error > allowed and (apart := float(np.abs(old - new).max())) <= coarseness:
        error, allowed, detail = apart, coarseness, f"{apart:.1f} steps from the old ops, which saturate on the way"
    if error > allowed:
        return Check(subject, BUILTIN.name, "failed", detail, error, in_steps=True, allowed=allowed)
    if drift > most_drift:
        detail = f"{drift:.1f} steps RMS from the old ops, which saturate or round coarsely"
        return Check(subject, BUILTIN.name, "failed", detail, drift, in_steps=True, allowed=most_drift)
    if np.ptp(old) == 0:
        return Check(subject, BUILTIN.name, "inconclusive", CONSTANT)
    return Check(subject, BUILTIN.name, "passed", detail, error, in_steps=True, allowed=allowed)
