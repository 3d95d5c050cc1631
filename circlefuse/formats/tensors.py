"""Between a file's Tensor tables and the IR's tensors."""

from collections.abc import Iterable
from functools import lru_cache

from circlefuse.errors import ModelError
from circlefuse.formats.wire import Numbered, Union
from circlefuse.ir import DYNAMIC, Blob, Const, DType, Graph, Quantization, Shape, Tensor, TensorType, Wire
from circlefuse.ir.sealed import assign

_COMPANION_FIELDS = ("scales", "zero_points")
"""Fields of blockwise and multi-axis quantization that hold tensor indices."""


def read_tensor(wire: Wire, blob: Blob | None, is_computed: bool) -> Tensor:
    """`is_computed` says that an op or the caller writes the tensor, whatever its buffer holds."""
    name, shape, is_variable = wire.get("name", ""), wire.get("shape", ()), wire.get("is_variable", False)
    is_const = not (is_computed or is_variable) and (blob is not None or 0 in shape)
    type = _plain_type(shape, None if is_const else wire.get("shape_signature"), wire.get("type", "FLOAT32"))
    if type is None or (is_const and not type.is_static):
        raise ModelError(f"the file is damaged: tensor {name!r} has a negative dimension")
    if quantization := wire.get("quantization"):
        type = _with_quantization(type, quantization)
    if not is_const:
        tensor = Tensor(type, name, wire, blob)
        if is_variable:
            assign(tensor, is_variable=True)
        return tensor
    const = Const.in_blob(type, blob, name, wire)
    if "sparsity" in wire or wire.get("compression_type") or (quantization and details_of(wire)):
        assign(const, is_packed=True)
    return const


def details_of(wire: Wire) -> Union | None:
    details = wire["quantization"].get("details") if "quantization" in wire else None
    return details if isinstance(details, Union) else None


def tensor_table(tensor: Tensor) -> Wire:
    """The table for a tensor that a rule has made, but for its name and buffer. A dynamic size is stored as 1."""
    type = tensor.type
    wire: Wire = {"shape": tuple(map(abs, type.shape)), "type": type.dtype.name}
    if type.ranked:
        wire["has_rank"] = True
    if tensor.is_variable:
        wire["is_variable"] = True
    if DYNAMIC in type.shape:
        wire["shape_signature"] = type.shape
    if (quant := type.quant) is not None:
        wire["quantization"] = {
            "scale": quant.scales,
            "zero_point": quant.zero_points,
            "quantized_dimension": quant.axis,
        }
    return wire


@lru_cache(maxsize=4096)
def _plain_type(shape: Shape, signature: Shape | None, dtype: str | int) -> TensorType | None:
    shape = _reconciled(shape, signature) if signature else shape
    return None if shape and min(shape) < DYNAMIC else TensorType._plain(shape, DType.named(str(dtype)))


def _with_quantization(type: TensorType, quantization: Wire) -> TensorType:
    if "INT" not in type.dtype.name or not (scales := quantization.get("scale")):
        return type
    zero_points = quantization.get("zero_point") or (0,)
    if len(zero_points) != len(scales):
        zero_points = zero_points[:1] * len(scales)
    axis = quantization.get("quantized_dimension", 0) if len(scales) > 1 else 0
    return type.with_quant(Quantization(scales, zero_points, axis))


def _reconciled(shape: Shape, signature: Shape) -> Shape:
    """Runtimes go by the shape, so a signature cannot fix a size that the shape, perhaps edited, gives otherwise."""
    if len(shape) != len(signature):
        return (DYNAMIC,) * len(shape) if shape else signature
    return tuple(min(said, DYNAMIC) if size != said else said for size, said in zip(shape, signature, strict=True))


def doubt_scalars(inputs: Iterable[Tensor], tensors: Iterable[Tensor]) -> None:
    """From a converter that writes `has_rank`, an input with no shape and without it is of any rank."""
    shapeless = [t for t in inputs if not t.type.shape and not (t._wire or {}).get("has_rank")]
    if shapeless and any((tensor._wire or {}).get("has_rank") for tensor in tensors):
        for tensor in shapeless:
            assign(tensor, type=tensor.type._unranked())


def link_companions(tensor: Tensor, tensors: Numbered[Tensor]) -> None:
    """Find the tensors that hold the scales of a blockwise one."""
    details = details_of(tensor._wire or {})
    if details is not None and details.table in ("BlockwiseQuantization", "MultiAxisQuantization"):
        indices = {name: (details.fields or {}).get(name, 0) for name in _COMPANION_FIELDS}
        tensor._companions = {name: tensors[i] for name, i in indices.items() if i >= 0}


def find_spare_tensors(graph: Graph) -> None:
    """Note those that the file declares and nothing uses."""
    used = graph.tensors()
    used.update(graph.inputs, graph.exposed)
    for op in graph.nodes():
        if op._wire and "intermediates" in op._wire:
            used.update(op._wire["intermediates"])
    for tensor in graph._declared:
        if tensor._companions:
            used.update(tensor._companions.values())
    graph._spare = set(graph._declared) - used
