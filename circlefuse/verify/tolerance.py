"""How far two results may differ. Always relative: an untrained network's outputs can be 1e-12."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from circlefuse.ir import FLOAT16, FLOAT32, Array, Const, Op

_NOISE_MULTIPLE = 3


class Tolerance(NamedTuple):
    limit: float
    by_rms: bool = False
    """Judge the RMS error against the RMS value, not the peak against the peak."""
    exact_integers: bool = False

    def above(self, noise: float) -> "Tolerance":
        """Allow for a model that magnifies rounding, as two kernel sets running it have shown."""
        return self._replace(limit=max(self.limit, _NOISE_MULTIPLE * noise)) if math.isfinite(noise) else self

    def error(self, wanted: Sequence[Array], got: Sequence[Array]) -> float:
        """That of the worst output."""
        if len(wanted) != len(got):
            return math.inf
        return max(map(self._error, wanted, got), default=0.0)

    def allows(self, wanted: Sequence[Array], got: Sequence[Array]) -> bool:
        pairs = zip(wanted, got, strict=False)
        if self.exact_integers and not all(np.array_equal(w, g) for w, g in pairs if w.dtype.kind in "iu"):
            return False
        return self.error(wanted, got) <= self.limit

    def _error(self, wanted: Array, got: Array) -> float:
        if wanted.shape != got.shape or wanted.dtype != got.dtype:
            return math.inf
        if np.array_equal(wanted, got, equal_nan=wanted.dtype.kind in "fc"):
            return 0.0
        if wanted.dtype.kind not in "fciu":
            return math.inf
        finite = np.isfinite(wanted)
        if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
            return math.inf
        want, have = (array[finite].astype(np.result_type(array, np.float64)) for array in (wanted, got))
        order = 2 if self.by_rms else np.inf
        return float(np.linalg.norm(want - have, order) / max(float(np.linalg.norm(want, order)), 1e-30))


# Correct float32 rewrites differ by up to 2e-5 of the peak. Kernels that quantize their input at run
# time turn any change into noise of about 1%.
FLOAT = Tolerance(8e-5)
HALF_WEIGHTS = Tolerance(1e-2, by_rms=True)
INTEGER_WEIGHTS = Tolerance(1.5e-2, by_rms=True)
REQUANTIZED = Tolerance(4e-2, by_rms=True)
# One rewrite by itself has had no chance to be magnified, or to be diluted by the rest of a model.
ONE_REWRITE = {HALF_WEIGHTS: Tolerance(3e-3, by_rms=True), INTEGER_WEIGHTS: Tolerance(4e-2, by_rms=True)}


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


def varies(calls: Sequence[Sequence[Array]]) -> bool:
    """Whether some output differs between calls. Agreeing with constant outputs proves nothing."""
    return any(Tolerance(0).error(calls[0], outputs) > 0 for outputs in calls[1:])
