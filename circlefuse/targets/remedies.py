"""The change of a model's interface that would rid it of an op which no rewrite can replace."""

import shlex
from collections.abc import Iterable

from circlefuse import ops
from circlefuse.ir import DYNAMIC, INT64, Graph, Op, Tensor
from circlefuse.targets.limits import constant_parameters

_INTERFACE_TYPES = ("FLOAT32", "INT8", "UINT8")


def edit_for(op: Op, reason: str, graph: Graph, main: Graph) -> str | None:
    """The options of `circlefuse edit` that help, as a shell takes them. N stands for a size of the user's choice."""
    options = _pinning(op, main) or (
        graph is main and (_narrowing(op, reason, main) or _retyping(op, main) or _cut(op, main))
    )
    return shlex.join(options) if options else None


def _pinning(op: Op, main: Graph) -> list[str]:
    is_dynamic = not all(tensor.type.is_static for tensor in (*op.input_tensors, *op.outputs))
    follows_sizes = isinstance(op, ops.ShapeOf | ops.Fill | ops.Movement) or op.kind in ("WHILE", "ZEROS_LIKE")
    unpinned = [x for x in main.inputs if DYNAMIC in x.type.shape]
    if not unpinned or not ((is_dynamic and follows_sizes) or constant_parameters(op)):
        return []
    if not any(DYNAMIC in x.type.shape[1:] for x in unpinned):
        return ["--batch", "1"]
    shapes = {x.name: ",".join("N" if size == DYNAMIC else str(size) for size in x.type.shape) for x in unpinned}
    return [word for name, shape in shapes.items() for word in ("--input-shape", f"{name}={shape}")]


def _narrowing(op: Op, reason: str, main: Graph) -> list[str]:
    """For an op that is refused for its int64, and has that from an input or gives it to an output."""
    wide = {t for t in (*op.input_tensors, *op.outputs) if t.type.dtype is INT64 and str(INT64) in reason}
    sides = {"--input-type": main.inputs, "--output-type": main.outputs}
    return [word for option, tensors in sides.items() if not wide.isdisjoint(tensors) for word in (option, "int32")]


def _retyping(op: Op, main: Graph) -> list[str]:
    if not isinstance(op, ops.Quantize | ops.Dequantize):
        return []
    if op.x in main.inputs and op.type.dtype.name in _INTERFACE_TYPES:
        return ["--input-type", str(op.type.dtype)]
    is_last = op.outputs[0] in main.outputs and op.x.type.dtype.name in _INTERFACE_TYPES
    return ["--output-type", str(op.x.type.dtype)] if is_last else []


def _cut(op: Op, main: Graph) -> list[str]:
    """The app then does the work of the model's last or first op."""
    operands = op.computed_tensors
    is_first, is_last = all(x in main.inputs for x in operands), not main.succs(op)
    if is_first == is_last or not (operands and op.outputs) or any(x.is_variable for x in operands):
        return []
    if is_last:
        return _listing("--cut-outputs", [*(y for y in main.outputs if y not in op.outputs), *operands])
    still_read = [x for x in main.inputs if x not in operands or len(main.users(x)) > 1]
    return _listing("--cut-inputs", [*still_read, *op.outputs])


def _listing(option: str, tensors: Iterable[Tensor]) -> list[str]:
    names = list(dict.fromkeys(tensor.name for tensor in tensors))
    return [f"{option}={','.join(names)}"] if all(name and "," not in name for name in names) else []
