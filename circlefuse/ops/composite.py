"""One op for back ends that know it by name, with a decomposition for all the others."""

from circlefuse.ir import Graph, Op, TensorType, Value, record, require

OWN_PREFIX = "circlefuse."


@record("STABLEHLO_COMPOSITE", "StableHLOCompositeOptions")
class Composite(Op):
    """A composite whose decomposition has an effect stays opaque."""

    operands: tuple[Value, ...]
    composite_name: str
    body: Graph
    attributes: bytes = b""
    """A FlexBuffers map."""
    composite_version: int = 0

    def infer_all(self) -> tuple[TensorType, ...]:
        ports = zip(self.operands, self.body.inputs, strict=True)
        require(all(operand.type.shape == port.type.shape for operand, port in ports))
        require(all(tensor.type.ranked for tensor in self.body.outputs))
        return tuple(tensor.type for tensor in self.body.outputs)
