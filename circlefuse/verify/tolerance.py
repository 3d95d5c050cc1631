"""How far two results may differ. Always relative: an untrained network's outputs can be 1e-12."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from circlefuse.ir import FLOAT16, FLOAT32, Array, Const, Model, Op, Quantization, TensorType
from circlefuse.ir.encoding import dequantize

MASKING = 2.0**28
"""A number of this size, such as −1e9, stands for an infinity that masks values."""


class Tolerance(NamedTuple):
    limit: float
    by_rms: bool = False
    """Judge the RMS error against the RMS value, not the peak against the peak."""
    exact_integers: bool = False
    is_strict: bool = False
    """Both sides should do the very same arithmetic, so no noise excuses a difference."""

    def error(
        self,
        wanted: Sequence[Array],
        got: Sequence[Array],
        quant: Quantization | None = None,
        usual: Sequence[Array] = (),
        finite_only: bool = False,
    ) -> float:
        """The error of one output in its worst call, relative to its size over all calls or, if larger, in `usual`.

        Quantized values count as the real numbers that they stand for. Unless they must be exact, one step is
        rounding and no error. Infinities and NaNs must be the same, but `finite_only` skips those that are wanted.
        Ids have no size, so their error is at least the share of them that differ.
        """
        if [(each.shape, each.dtype) for each in wanted] != [(each.shape, each.dtype) for each in got]:
            return math.inf
        worst = wrong_ids = 0.0
        for want, have in zip(wanted, got, strict=True):
            if np.array_equal(want, have, equal_nan=want.dtype.kind in "fc"):
                continue
            if want.dtype.kind not in "bfciu":
                return math.inf
            finite = is_finite(want)
            is_kept = finite_only or np.array_equal(want[~finite], have[~finite], equal_nan=True)
            if not is_kept or not np.isfinite(have[finite]).all():
                return math.inf
            if want.dtype.kind in "iu" and want.dtype.itemsize >= 4 and quant is None:
                wrong_ids = max(wrong_ids, float(np.mean(want != have)))
            steps = np.abs(_wide(want[finite]) - have[finite])
            worst = max(worst, self._size([np.maximum(steps - 1, 0) if quant and not self.exact_integers else steps]))
        if not worst:
            return wrong_ids
        zero = quant.zero_point if quant else 0
        size = self._size(_wide(want[_is_data(want, have)]) - zero for want, have in zip(wanted, got, strict=True))
        usual_size = self._size(_wide(each[_is_data(each, each)]) - zero for each in usual)
        return max(worst / max(size, usual_size, 1e-30), wrong_ids)

    def _size(self, arrays: Iterable[Array]) -> float:
        order = 2 if self.by_rms else np.inf
        norms = [(float(np.linalg.norm(array, order)), array.size) for array in arrays if array.size]
        if not (norms and self.by_rms):
            return max(norms, default=(0.0,))[0]
        return math.hypot(*(norm for norm, _ in norms)) / math.sqrt(sum(size for _, size in norms))


IDENTICAL = Tolerance(0, exact_integers=True, is_strict=True)
# Correct float32 rewrites differ by up to 2e-5 of the peak. Kernels that quantize their input at run
# time turn any change into noise of about 1%.
FLOAT = Tolerance(8e-5)
HALF_WEIGHTS = Tolerance(1e-2, by_rms=True)
INTEGER_WEIGHTS = Tolerance(1.5e-2, by_rms=True)
REQUANTIZED = Tolerance(4e-2, by_rms=True)
# One rewrite by itself has had no chance to be magnified, or to be diluted by the rest of a model.
ONE_REWRITE = {HALF_WEIGHTS: Tolerance(3e-3, by_rms=True), INTEGER_WEIGHTS: Tolerance(4e-2, by_rms=True)}
CAP = 0.1
"""The most that is ever allowed. A comparison that needs more proves nothing."""


def allowed_between(source: Model, result: Model, requantized: bool) -> Tolerance:
    """What a result may differ by. If it is wired as its source is, no weight had a reason to be rounded again."""
    allowed = for_encodings(source, result, requantized)
    if not requantized and _wiring(source) == _wiring(result):
        return FLOAT._replace(exact_integers=allowed.exact_integers, is_strict=True)
    return allowed


def for_encodings(a: Model, b: Model, requantized: bool) -> Tolerance:
    """The tolerance that the way two models store their numbers calls for."""
    if requantized:
        return REQUANTIZED
    ops = [*a.ops(), *b.ops()]
    rounding = rounding_of(ops)
    is_quantized = any(tensor.type.quant for op in ops for tensor in op.outputs)
    return rounding._replace(exact_integers=is_quantized, is_strict=is_quantized and rounding is FLOAT)


def rounding_of(ops: Iterable[Op]) -> Tolerance:
    """The tolerance that the way these ops store their weights calls for."""
    stored = {
        tensor.storage.type
        for op in ops
        if op.outputs and op.type.dtype is FLOAT32
        for tensor in op.inputs
        if isinstance(tensor, Const)
    }
    if any(type.quant is not None or type.dtype.numpy is None for type in stored):
        return INTEGER_WEIGHTS
    return HALF_WEIGHTS if any(type.dtype is FLOAT16 for type in stored) else FLOAT


def _wiring(model: Model) -> list[Hashable]:
    """Which op reads what, leaving out options and the values of constants."""
    return [
        (op.kind, op.name, *(_described(t) if isinstance(t, Const) else t.name for t in op.input_tensors))
        for op in model.compute_ops()
    ]


def _described(const: Const) -> Hashable:
    return const.type.shape, const.type.dtype, const.storage.type.dtype


def is_finite(array: Array) -> Array:
    """Kernels with a fused activation clamp an infinity to the largest float, which is then no number either."""
    return np.asarray(np.abs(array) < np.finfo(array.dtype).max if array.dtype.kind == "f" else np.isfinite(array))


def real_values(array: Array, type: TensorType) -> Array:
    """The numbers that a tensor's elements stand for."""
    return array if type.quant is None else dequantize(array, type.quant).astype(np.float32)


def _is_data(want: Array, have: Array) -> Array:
    """The elements that make an output's size. A mask that both sides hold would dwarf any error beside it."""
    is_mask = want.dtype.kind == "f" and (want == have) & (np.abs(want) >= np.float64(MASKING))
    return np.asarray(is_finite(want) & np.logical_not(is_mask))


def _wide(array: Array) -> Array:
    return array.astype(np.result_type(array, np.float64))
