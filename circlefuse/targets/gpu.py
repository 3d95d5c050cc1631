"""LiteRT's GPU back ends as one target. They run one partition, so an op that stays off the GPU is unsupported."""

from dataclasses import replace
from functools import partial

from circlefuse.ir import Op
from circlefuse.ops import Composite, Split, SplitV, Unpack
from circlefuse.rewrite import Tag
from circlefuse.runtimes.accelerators import GPU_IF_PRESENT, Accelerator
from circlefuse.targets.drift_pairs import WIDENING
from circlefuse.targets.gates.drift_pairs import LostOutputGate, PairGate
from circlefuse.targets.gates.portability import RuntimeGate
from circlefuse.targets.gpu_backends import CLASSIC, DRIFT
from circlefuse.targets.portable import GENERIC
from circlefuse.targets.profile import Profile, objection

# Costs count elements moved through memory, as the generic ones do.
_DISPATCH = 4096
_CLASSIC_HANDICAP = 8
_POOLS_WITH_INDICES = ("CUSTOM:MaxPoolingWithArgmax2D", "CUSTOM:MaxUnpooling2D")


def _composites(op: Op) -> str | None:
    """The classic delegate has none. ML Drift crashes on some, and its norms overflow in half precision."""
    return "composites are not safe on a GPU" if isinstance(op, Composite) else None


def _splits(op: Op) -> str | None:
    """Slices are safe whatever reads them, and the classic delegate's OpenGL back end has them too."""
    is_split = isinstance(op, Split | SplitV | Unpack) and op.x.type.is_static
    return "ML Drift may take a join of its parts for the whole" if is_split else None


def _beyond_litert(op: Op) -> str | None:
    """A model must load before a GPU can take its ops. Only MediaPipe's pools with indices have no builtin form."""
    return None if op.kind in _POOLS_WITH_INDICES else objection(GENERIC.limits, op)


def _only_on_drift(op: Op) -> str | None:
    reason = objection(CLASSIC.limits, op)
    return reason and f"on the classic delegate, {reason}"


_DRIFT_ALONE = Profile(
    "gpu",
    (*DRIFT.limits, *CLASSIC.miscomputes, *CLASSIC.fails_on, _beyond_litert, _composites, _splits),
    lambda op: _DISPATCH + GENERIC.price(op),
    avoids=Tag.FITS_KERNELS,
    wants=Tag.HALF_PRECISION | Tag.WIDENS_INT16 | Tag.AVOIDS_GPU_FAULTS,
    runtime=GPU_IF_PRESENT,
    meter=Accelerator("gpu"),
    gates=(
        *GENERIC.gates,
        LostOutputGate,
        partial(PairGate, pairs=[WIDENING]),
        # An op that the GPU lacks may give way to another that it lacks, so the CPU must have a kernel for that one.
        partial(RuntimeGate, target=GENERIC, name="LiteRT"),
    ),
)
# What only the classic delegate lacks is a fallback: it gives way to an equal form, unless that is much slower.
GPU = replace(
    _DRIFT_ALONE.derive("gpu", limits=[_only_on_drift]),
    host=_DRIFT_ALONE.derive("gpu", cost=lambda _, cost: cost * _CLASSIC_HANDICAP),
)
