"""What a model's first ops say about the values that an input is meant to hold."""

import contextlib
from collections.abc import Iterator

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import constant_range
from circlefuse.ir import Array, Const, Decline, Graph, Op, Shape, Tensor, constant, integers
from circlefuse.verify.tolerance import MASKING

_KEEP_VALUES = (ops.Movement, ops.Concatenation, ops.Pack, ops.Cast, ops.Round, ops.Floor)


def table_size(graph: Graph, ids: Tensor) -> int | None:
    """The number of rows in the smallest table that an input indexes; None if it indexes none."""
    return min((size for size in _table_sizes(graph, ids) if size > 0), default=None)


def _table_sizes(graph: Graph, ids: Tensor) -> Iterator[int]:
    pending, seen = [ids], {ids}
    while pending:
        tensor = pending.pop()
        for op in graph.users(tensor):
            if (rows := _rows_indexed(op, tensor)) is not None:
                yield rows
            elif isinstance(op, ops.Composite):
                yield from _table_sizes(op.body, op.body.inputs[op.inputs.index(tensor)])
            elif isinstance(op, _KEEP_VALUES) or (isinstance(op, ops.Elementwise | ops.Select) and not op.type.is_real):
                pending += set(op.outputs) - seen
                seen.update(op.outputs)


def _rows_indexed(op: Op, ids: Tensor) -> int | None:
    with contextlib.suppress(Decline, IndexError, ValueError):  # the table's size may be unknown
        if isinstance(op, ops.Gather) and op.indices is ids:
            return op.x.type.shape[op.axis]
        if isinstance(op, ops.GatherNd) and op.indices is ids:
            return min(op.x.type.shape[: ids.type.shape[-1]])
        if isinstance(op, ops.OneHot) and op.indices is ids:
            return integers(op.depth)[0]
        if op.kind == "EMBEDDING_LOOKUP" and op.inputs[0] is ids:
            return op.input_tensors[1].type.shape[0]
    return None


def is_attention_mask(graph: Graph, x: Tensor) -> bool:
    """Whether `x` is multiplied by a constant such as −1e9, in a graph with a softmax. It then holds zeros and ones."""
    factors = (
        v for op in _affine_steps(graph, x) if isinstance(op, ops.Mul) for v in op.inputs if isinstance(v, Const)
    )
    is_huge = any(MASKING <= constant_range(factor).peak < np.inf for factor in factors)
    return is_huge and any(isinstance(op, ops.Softmax) for op in graph.nodes())


def is_standardized(graph: Graph, x: Tensor) -> bool:
    """Whether the model begins by scaling or shifting `x`."""
    return any(isinstance(op, ops.Arithmetic) for op in _affine_steps(graph, x))


def standardization(graph: Graph, x: Tensor, shape: Shape) -> tuple[Array, Array]:
    """The mean and the deviation of each element of `x` that the model's first ops turn into 0 and 1."""
    size = int(np.prod(shape))
    mean, deviation = np.zeros(size), np.ones(size)
    places = np.arange(size).reshape(shape)  # for each element further on, the element of x that it comes from
    with contextlib.suppress(Decline, IndexError, ValueError), np.errstate(all="ignore"):
        for op in _affine_steps(graph, x):
            if isinstance(op, ops.Transpose):
                places = places.transpose(op.permutation)
            elif isinstance(op, ops.Reshaping):
                places = places.reshape(op.type.shape)
            elif isinstance(op, ops.Arithmetic):
                is_swapped = isinstance(op.inputs[0], Const)
                values = np.broadcast_to(constant(op.inputs[0 if is_swapped else 1]).values, places.shape)
                if isinstance(op, ops.Mul | ops.Div):
                    deviation[places] *= values if isinstance(op, ops.Div) else 1 / values
                else:
                    mean[places] += deviation[places] * (values if isinstance(op, ops.Sub) else -values)
                    deviation[places] *= -1 if is_swapped and isinstance(op, ops.Sub) else 1
    is_known = np.isfinite([mean, deviation]).all(0) & (np.abs(mean) / MASKING < np.abs(deviation))
    return np.where(is_known, mean, 0).reshape(shape), np.where(is_known, np.abs(deviation), 1).reshape(shape)


def _affine_steps(graph: Graph, x: Tensor) -> Iterator[Op]:
    while op := next((user for user in graph.users(x) if _is_affine(user, x)), None):
        yield op
        x = op.outputs[0]


def _is_affine(op: Op, x: Tensor) -> bool:
    if isinstance(op, ops.Arithmetic):
        return isinstance(op.inputs[1], Const) or (isinstance(op.inputs[0], Const) and not isinstance(op, ops.Div))
    return isinstance(op, ops.Transpose | ops.Reshaping | ops.Conversion | ops.Dequantize) and op.inputs[0] is x
