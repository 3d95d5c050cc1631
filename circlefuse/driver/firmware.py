"""What a C header says of a model for TFLite Micro: the kernels to register, and the size of the arena."""

from circlefuse.analysis.arena import arena_of
from circlefuse.formats.c_source import Firmware
from circlefuse.ir import Model
from circlefuse.targets.fit import fit_of
from circlefuse.targets.tflm import TFLM, has_kernel

_PLANNING_BYTES_PER_TENSOR = 80  # while it plans, the runtime keeps its notes where the tensors will be
_KIB = 1 << 10


def firmware_of(model: Model) -> Firmware:
    kinds = sorted({op.kind for op in model.ops()})
    has_own_memory = any(kind.startswith("CUSTOM:") and kind != "CUSTOM:ethos-u" for kind in kinds)
    arena = None if has_own_memory or fit_of(model, TFLM)["unsupported"] else _arena_size(model)
    return Firmware([k for k in kinds if has_kernel(k)], [k for k in kinds if not has_kernel(k)], arena)


def _arena_size(model: Model) -> int:
    """Rounded up past the next KiB, for the error of the estimate."""
    arena = arena_of(model)
    planning = _PLANNING_BYTES_PER_TENSOR * sum(len(graph.tensors()) for graph in model.graphs)
    return ((arena.persistent + max(arena.head, planning)) // _KIB + 2) * _KIB
