"""Between a file's Tensor tables and the IR's tensors."""

from collections.abc import Iterable
from functools import lru_cache

from circlefuse.errors import ModelError
from circlefuse.formats.wire import Union
from circlefuse.ir import DYNAMIC, Blob, Const, DType, Quantization, Shape, Tensor, TensorType, Wire

COMPANION_FIELDS = ("scales", "zero_points")
"""Fields of blockwise and multi-axis quantization that hold tensor indices."""


def read_tensor(wire: Wire, blob: Blob | None, is_computed: bool) -> Tensor:
    """`is_computed` says that an op or the caller writes the tensor, whatever its buffer holds."""
    name, is_variable = wire.get("name", ""), wire.get("is_variable", False)
    if (blob is None and 0 not in wire.get("shape", ())) or is_computed or is_variable:
        tensor = Tensor(_read_type(wire, wire.get("shape_signature")), name, wire, blob)
        tensor.is_variable = is_variable
        return tensor
    const = Const.in_blob(_read_type(wire, None), blob, name, wire)
    const.is_packed = "sparsity" in wire or details_of(wire) is not None or bool(wire.get("compression_type"))
    if not const.type.is_static:
        raise ModelError(f"the file is damaged: constant {name!r} has a negative dimension")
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
    if DYNAMIC in type.shape:
        wire["shape_signature"] = type.shape
    if (quant := type.quant) is not None:
        wire["quantization"] = {
            "scale": quant.scales,
            "zero_point": quant.zero_points,
            "quantized_dimension": quant.axis,
        }
    return wire


def _read_type(wire: Wire, signature: tuple[int, ...] | None) -> TensorType:
    shape = wire.get("shape", ())
    type = _plain_type(_reconciled(shape, signature) if signature else shape, wire.get("type", "FLOAT32"))
    if type is None:
        raise ModelError(f"the file is damaged: tensor {wire.get('name', '')!r} has a negative dimension")
    quantization = wire.get("quantization")
    if not quantization or "INT" not in type.dtype.name or not (scales := quantization.get("scale")):
        return type
    zero_points = quantization.get("zero_point") or (0,)
    if len(zero_points) != len(scales):
        zero_points = zero_points[:1] * len(scales)
    axis = quantization.get("quantized_dimension", 0) if len(scales) > 1 else 0
    return type.with_quant(Quantization(scales, zero_points, axis))


@lru_cache(maxsize=1024)
def _reconciled(shape: Shape, signature: Shape) -> Shape:
    """Runtimes go by the shape, so a signature cannot fix a size that the shape, perhaps edited, gives otherwise."""
    if len(shape) != len(signature):
        return (DYNAMIC,) * len(shape) if shape else signature
    return tuple(min(said, DYNAMIC) if size != said else said for size, said in zip(shape, signature, strict=True))


def doubt_scalars(inputs: Iterable[Tensor], tensors: Iterable[Tensor]) -> None:
    """From a converter that writes `has_rank`, an input with no shape and without it is of any rank."""
    shapeless = [t for t in inputs if not t.type.shape and not (t.wire or {}).get("has_rank")]
    if shapeless and any((tensor.wire or {}).get("has_rank") for tensor in tensors):
        for tensor in shapeless:
            tensor.type = tensor.type.unranked()


@lru_cache(maxsize=4096)
def _plain_type(shape: Shape, dtype: str | int) -> TensorType | None:
    return None if shape and min(shape) < DYNAMIC else TensorType.plain(shape, DType.named(str(dtype)))
