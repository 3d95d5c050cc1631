"""Rewriting the readers of an op, so that the op itself can go."""

from collections.abc import Callable, Mapping

from circlefuse import ops
from circlefuse.ir import Op, Tensor, Value, require
from circlefuse.rewrite import Match
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.common.reshaping import PORTABLE_RANK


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
    m.take(op)
    return results


def broadcast_by_readers(
    op: Op, small: Value, m: Match, gives_shape: Callable[[Tensor], bool] | None = None
) -> dict[Tensor, Value]:
    """Give the readers of `op` the `small` value of which it holds copies, since they broadcast anyway.

    Their results must keep their shapes. If static types cannot tell, `gives_shape` must hold for another operand.
    """
    (copies,) = op.outputs

    def direct(reader: Op) -> Value:
        require(isinstance(reader, ops.Binary | ops.SelectV2) and not isinstance(reader, ops.Prelu))
        require(reader.type.rank <= PORTABLE_RANK)
        narrowed = substituted(reader, {copies: small})
        others = (tensor for tensor in reader.input_tensors if tensor is not copies)
        keeps_shape = any(map(gives_shape, others)) if gives_shape else narrowed.infer().shape == reader.type.shape
        require(keeps_shape, f"{reader.name} would have a smaller result")
        return narrowed

    return bypassing(op, m, direct)


def substituted(op: Op, operands: Mapping[Value, Value]) -> Op:
    """`op` with the same result type, on some other operands."""
    return op.with_inputs([value and operands.get(value, value) for value in op.inputs]).typed(*op.types)
