"""Residual blocks as one op, for back ends that have such a kernel. schema/composites.md specifies the ops."""

from collections.abc import Mapping, Sequence

from flatbuffers import flexbuffers

from circlefuse.ir import Const, Decode, Graph, Op, Tensor, Value, require
from circlefuse.ir.build import build_graph
from circlefuse.ops import Add, Composite, Conv2D
from circlefuse.ops.composite import OWN_PREFIX
from circlefuse.rewrite import Match, Replacement, rule

COMPOSITE_VERSION = 1

Attributes = Mapping[str, bool | int | str]


@rule(exact=True, activation=True, opt_in=True)
def fuse_residual_conv(add: Add, m: Match) -> Value:
    """act(W∗x + r)  ⇒  circlefuse.residual_conv(x, r)

    With a convolution on both sides, the later one takes the other's result as its residual.
    """
    require(not m.graph.decomposes)
    convs = {conv: value for value in (add.a, add.b) if (conv := m.peek(value, Conv2D))}
    require(convs and add.a is not add.b and not isinstance(add.a, Const) and not isinstance(add.b, Const))
    result = convs[max(convs, key=m.graph.position)]
    conv, residual = m.absorb(result, Conv2D), add.b if result is add.a else add.a
    require(conv.type.shape == residual.type.shape, "the sum broadcasts")
    attributes = {**geometry(conv), "activation": add.activation.name}
    return outlined("residual_conv", attributes, [conv.x, residual], m)


@rule(exact=True)
def inline_composites(op: Composite, m: Match) -> Replacement:
    """composite(x)  ⇒  its decomposition

    Applies where the target refuses composites, or when asked for by name.
    """
    require(all(operand.type == port.type for operand, port in zip(op.operands, op.body.inputs, strict=True)))
    require(not op.body.undefined, "the decomposition has external weights")
    values = _cloned(op.body.nodes(), dict(zip(op.body.inputs, op.operands, strict=True)))
    return {output: values.get(tensor, tensor) for output, tensor in zip(op.outputs, op.body.outputs, strict=True)}


def geometry(conv: Conv2D, prefix: str = "") -> Attributes:
    attributes: Attributes = {
        "stride_h": conv.stride[0],
        "stride_w": conv.stride[1],
        "dilation_h": conv.dilation[0],
        "dilation_w": conv.dilation[1],
        "padding": conv.padding.name,
        "groups": conv.groups,
    }
    return {prefix + name: value for name, value in attributes.items()}


def outlined(name: str, attributes: Attributes, operands: Sequence[Value], m: Match) -> Composite:
    """The root and all that the rule absorbed, unchanged, as the decomposition of a new composite.

    Weights stay inside it: passed as operands, they would keep XNNPACK from taking the convolution.
    """
    ops = [*sorted(m.absorbed, key=m.graph.position), m.root]
    inputs = [Tensor(operand.type, f"{m.root.name}/input") for operand in operands]
    bound = dict(zip(operands, inputs, strict=True))
    values = _cloned(ops, bound)
    body = build_graph([values[m.root.outputs[0]]])
    require(set(body.inputs) <= set(inputs), "the weights are computed at run time")
    graph = Graph(inputs, body.outputs, body.nodes(), OWN_PREFIX + name)
    graph.decomposes = OWN_PREFIX + name
    encoded = bytes(flexbuffers.Dumps(dict(attributes)))
    return Composite(tuple(operands), OWN_PREFIX + name, graph, encoded, COMPOSITE_VERSION)


def _cloned(ops: Sequence[Op], bound: Mapping[Value, Value]) -> dict[Value, Value]:
    """Expressions for the results of `ops`, with other values in place of those in `bound`."""
    values = dict(bound)
    for op in ops:
        if not isinstance(op, Decode):  # its constant brings it along
            clone = op.with_inputs([value and values.get(value, value) for value in op.inputs]).typed(*op.types)
            values.update({tensor: clone.result(index) for index, tensor in enumerate(op.outputs)})
    return values
