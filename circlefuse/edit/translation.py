"""The matching change of inputs and outputs, done on arrays. It knows the plan, and nothing of how it was applied."""

from collections.abc import Iterator

import numpy as np

from circlefuse.edit.plan import SIDES, Entry, Plan, PlannedPort, entry_graphs, ports_of, signature_ports
from circlefuse.formats.declarations import declared_type
from circlefuse.ir import Array, Graph, Model, TensorType
from circlefuse.ir.encoding import dequantize, quantize
from circlefuse.verify.interface import described_port

_HALF_A_STEP = 0.501


def to_result(value: Array, source: TensorType, port: PlannedPort) -> Array:
    """A value of the source's, as the result takes it."""
    if port.dtype is not source.dtype:
        value = _in_type(_real(value, source), TensorType((), port.dtype, port.quant))
    return np.array(np.moveaxis(value, 1, -1) if port.to_nhwc else value, order="C")


def to_source(value: Array, port: PlannedPort, source: TensorType, wanted: Array | None = None) -> Array:
    """A value of the result's, as the source has it. One that lies midway between two steps rounds to `wanted`."""
    value = np.moveaxis(value, -1, 1) if port.to_nhwc and value.ndim > 1 else value
    if port.dtype is source.dtype:
        return value
    real = _real(value, TensorType((), port.dtype, port.quant))
    converted = _in_type(real, source)
    if source.quant is None or wanted is None or wanted.shape != real.shape:
        return converted
    return np.where(np.abs(real - _real(wanted, source)) <= _HALF_A_STEP * source.quant.scale, wanted, converted)


def interface_faults(source: Model, result: Model, plan: Plan) -> Iterator[str]:
    """Where the result's inputs, outputs and signatures are not those planned."""
    signatures = {signature.key: signature for signature in result.signatures}
    if gone := [signature.key for signature in source.signatures if signature.key not in signatures]:
        yield f"the signature {gone[0]!r} is gone"
        return
    results = entry_graphs(result)
    for key, graph in entry_graphs(source).items():
        yield from _port_faults(graph, results[key], plan.entries[source.graphs.index(graph)])
    for old in source.signatures:
        for side in SIDES:
            planned = plan.entries[old.subgraph].ports[side]
            for port, tensor in zip(planned, ports_of(results[old.key], side), strict=False):
                origin = source.graphs[old.subgraph]._declared[port.source]
                names = {port.new_name or name for name, t in signature_ports(old, side) if t is origin}
                if not names <= {name for name, t in signature_ports(signatures[old.key], side) if t is tensor}:
                    yield f"the signature {old.key!r} does not lead to the {side} {tensor.name!r} as it should"


def _port_faults(source: Graph, result: Graph, entry: Entry) -> Iterator[str]:
    for side in SIDES:
        planned, found = entry.ports[side], ports_of(result, side)
        if len(planned) != len(found):
            yield f"there are {len(found)} {side}s instead of {len(planned)}"
        for position, (port, tensor) in enumerate(zip(planned, found, strict=False)):
            origin, got = source._declared[port.source], declared_type(tensor)
            name, shape = port.new_name or origin.name, got.shape
            if side == "input" and origin in source.inputs:  # the others follow from these, and running shows them
                shape = entry.shapes.get(port.source, origin.type.shape)
                shape = (shape[0], *shape[2:], shape[1]) if port.to_nhwc else shape
            wanted = TensorType(shape, port.dtype, port.quant)
            if (tensor.name, got) != (name, wanted):
                is_now, should_be = described_port(tensor.name, got), described_port(name, wanted)
                yield f"{side} {position} is {is_now}, and should be {should_be}"


def _real(value: Array, type: TensorType) -> Array:
    return value if type.quant is None else dequantize(value, type.quant)


def _in_type(real: Array, type: TensorType) -> Array:
    return real.astype(type.dtype.numpy) if type.quant is None else quantize(real, type.quant, type.dtype)
