"""Ops whose operands are all constant."""

from collections.abc import Callable

import numpy as np

from circlefuse import ops
from circlefuse.ir import FLOAT32, Array, Const, Op, Value, constant, require
from circlefuse.rewrite import Match, rule

_FUNCTIONS: dict[type[Op], Callable[..., Array]] = {
    ops.Add: np.add,
    ops.Sub: np.subtract,
    ops.Mul: np.multiply,
    ops.Div: np.divide,
    ops.Neg: np.negative,
    ops.Square: np.square,
    ops.Sqrt: np.sqrt,
    ops.Rsqrt: lambda x: 1 / np.sqrt(x),
}


@rule
def fold_constants(op: ops.Elementwise, m: Match) -> Value:
    """f(constants)  ⇒  a constant"""
    operands = [constant(value) for value in op.inputs]
    require(type(op) in _FUNCTIONS and op.type.dtype is FLOAT32)
    require(op.type.size <= max(operand.type.size for operand in operands), "the result is larger than its operands")
    require(all(operand.storage.type.quant is None for operand in operands), "the weights would be widened")
    with np.errstate(all="ignore"):
        return Const(_FUNCTIONS[type(op)](*(operand.values for operand in operands)))
