"""Comparing the inputs and outputs that two models declare."""

from collections.abc import Iterator

from circlefuse.formats.declarations import declared_type
from circlefuse.ir import Model, Quantization, TensorType


def interface_changes(source: Model, result: Model) -> Iterator[str]:
    before, after = _interface(source), _interface(result)
    for place in before | after:
        if before.get(place) != after.get(place):
            yield f"{place} was {before.get(place, ('absent',))[0]} and is {after.get(place, ('absent',))[0]}"


def described_port(name: str, type: TensorType) -> str:
    quantization = f" at scale {type.quant.scale:.6g}, zero point {type.quant.zero_point}" if type.quant else ""
    return f"{name!r} {type}{quantization}"


def _interface(model: Model) -> dict[str, tuple[str, Quantization | None]]:
    """Each input and output in words, and its quantization parameters, which the words round."""
    main = model.graphs[0]
    ports = {f"input {i}": tensor for i, tensor in enumerate(main.inputs)}
    ports |= {f"output {i}": tensor for i, tensor in enumerate(main.outputs)}
    for signature in model.signatures:
        for side, entries in (("input", signature.inputs), ("output", signature.outputs)):
            ports |= {f"{side} {name!r} of signature {signature.key!r}": tensor for name, tensor in entries}
    return {place: (described_port(t.name, declared_type(t)), t.type.quant) for place, t in ports.items()}
