"""The facts about a model."""

from collections import Counter
from typing import Any

from circlefuse.formats.declarations import declared_type
from circlefuse.ir import Graph, Model, Tensor


def outline(model: Model) -> dict[str, Any]:
    """The size, ops and interface of a model that was read from a file."""
    assert model.source is not None
    main, kinds = model.graphs[0], Counter(op.kind for op in model.compute_ops())
    return {
        "file_format": model.format,
        "bytes": model.source.blob.size,
        "compute_ops": kinds.total(),
        "ops": dict(sorted(kinds.items())),
        "inputs": [_port(tensor.name, tensor, main) for tensor in main.inputs],
        "outputs": [_port(tensor.name, tensor, main) for tensor in main.outputs],
        "signatures": [
            {
                "key": signature.key,
                "subgraph": signature.subgraph,
                "inputs": [_port(*port, model.graphs[signature.subgraph]) for port in signature.inputs],
                "outputs": [_port(*port, model.graphs[signature.subgraph]) for port in signature.outputs],
            }
            for signature in model.signatures
        ],
    }


def _port(name: str, tensor: Tensor, graph: Graph) -> dict[str, Any]:
    type = declared_type(tensor)
    if not type.shape:  # some files declare nothing, and leave it to the runtime
        type = tensor.type
    quant = type.quant and {"scales": list(type.quant.scales), "zero_points": list(type.quant.zero_points)}
    return {
        "name": name,
        "tensor": graph.declared.index(tensor),
        "type": str(type.dtype),
        "shape": list(type.shape) if type.ranked else None,
        "quantization": quant,
    }
