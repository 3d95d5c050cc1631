"""Sizes that a model computes at run time, from the shapes of its tensors."""

from collections.abc import Iterable

import numpy as np

from circlefuse import ops
from circlefuse.ir import INT32, INT64, Array, Const, Op, Tensor, Value, require
from circlefuse.rewrite import Match

_MOST_OPS = 64
_MOST_SIZES = 16
_UNKNOWN_BITS = 128  # the coefficients that `_MOST_OPS` sums can reach stay far below this


def size_arithmetic(values: Iterable[Value | None], m: Match) -> list[Op]:
    """Look through the ops that compute these sizes, so that the rewrite can be run by itself."""
    found: set[Op] = set()
    pending = list(values)
    while pending and len(found) < _MOST_OPS:
        value = pending.pop()
        op = m.peek(value, Op) if value is not None and _holds_sizes(value) else None
        if op is not None and op not in found:
            found.add(m.through(value, Op))
            pending.extend(() if isinstance(op, ops.ShapeOf) else op.inputs)
    return sorted(found, key=m.graph.position)


def fixed_difference(a: Value, b: Value, m: Match) -> Array:
    """a − b, if all that depends on the input cancels.

    Each size that is not a sum of others stands as its own power of 2¹²⁸, so that adding integers adds
    linear forms, and a form is a constant exactly if it is small.
    """
    forms: dict[Value, Array] = {}
    unknowns = 0

    def form(value: Value) -> Array:
        nonlocal unknowns
        require(_holds_sizes(value))
        if isinstance(value, Const):
            return value.raw.astype(object)
        if value not in forms:
            powers = [1 << _UNKNOWN_BITS * (unknowns + i + 1) for i in range(value.type.size)]
            unknowns += len(powers)
            forms[value] = np.array(powers, object).reshape(value.type.shape)
        return forms[value]

    for op in size_arithmetic((a, b), m):
        result: object
        match op:
            case ops.Add() | ops.Sub() if op.activation is ops.Activation.NONE:
                result = form(op.a) + form(op.b) if isinstance(op, ops.Add) else form(op.a) - form(op.b)
            case ops.Pack() | ops.Concatenation():
                join = np.stack if isinstance(op, ops.Pack) else np.concatenate
                result = join([form(part) for part in op.parts], op.axis)
            case ops.Slice() | ops.StridedSlice() if _holds_sizes(op.x):
                result = form(op.x)[op.index]
            case ops.Reshaping():
                result = form(op.x)
            case _:
                continue
        forms[op.outputs[0]] = np.array(result, object).reshape(op.type.shape)
    difference = form(a) - form(b)
    require(all(abs(entry) <= INT32.limits[1] for entry in difference.flat), "the padding depends on the input's size")
    return np.asarray(difference, np.int64)


def _holds_sizes(value: Value) -> bool:
    type = value.type
    return isinstance(value, Tensor) and type.dtype in (INT32, INT64) and type.is_static and type.size <= _MOST_SIZES
