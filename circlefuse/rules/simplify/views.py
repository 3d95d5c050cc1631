"""Small helpers that the rules of this package share."""

from collections.abc import Callable

from circlefuse.ir import DYNAMIC, Const, Op, Shape, Tensor, Value, require
from circlefuse.ops import reshape
from circlefuse.rewrite import Match
from circlefuse.rewrite.match import is_rewritable


def in_shape(x: Value, shape: Shape) -> Value:
    """`x` in a shape that holds as many elements, with no op if none is needed.

    Dynamic dimensions must keep their order.
    """
    if x.type.shape == shape:
        return x
    require(0 not in shape)
    return reshaped_constant(x, shape) if isinstance(x, Const) else reshape(x, shape)


def reshaped_constant(const: Const, shape: Shape) -> Const:
    """The same bytes where that is possible, so that weights which others read are not copied."""
    require(DYNAMIC not in shape)
    type, blob = const.type, const.blob
    if blob is None or blob.size != type.nbytes or const.is_packed or (type.quant and type.quant.per_channel):
        return const.reshaped(shape)
    return Const.in_blob(type.with_shape(shape), blob)


def bypassing(op: Op, m: Match, without: Callable[[Op], Value]) -> dict[Tensor, Value]:
    """Replace all readers of `op` at once, since it goes only if none is left.

    `without` gives the value of a reader that does not need `op`, or declines.
    """
    (result,) = op.outputs
    require(result not in m.graph.exposed)
    results = {}
    for reader in m.readers(result):
        require(len(reader.outputs) == 1 and is_rewritable(reader))
        results[reader.outputs[0]] = without(reader)
    require(results)
    m.absorbed.append(op)
    return results


def replacing(op: Op, old: Value, new: Value) -> Op:
    """`op` with the same result type, reading `new` wherever it read `old`."""
    return op.with_inputs([new if value is old else value for value in op.inputs]).typed(*op.types)
