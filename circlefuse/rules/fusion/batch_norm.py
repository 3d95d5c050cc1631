"""Batch norm, or any chain of constant scales and shifts, folded into the linear op before it."""

from dataclasses import replace

import numpy as np

from circlefuse.analysis.ranges import effective_activation
from circlefuse.ir import Array, Const, Op, TensorType, Value, require
from circlefuse.ops import (
    Activation,
    Add,
    AveragePool2D,
    Concatenation,
    DepthwiseConv2D,
    Linear,
    Mean,
    Mul,
    Quantize,
    Relu,
    Resize,
    Sub,
    activation_of,
)
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.affine import Affine, AffineOp, affine_chain, folded
from circlefuse.rules.fusion.commuting import Commuting, require_commutes

_DEEPEST = 8
_FEWEST_TO_REQUANTIZE = 64  # with fewer values, only the call of one kernel is saved


@rule
def fold_affine(op: AffineOp, m: Match) -> Value:
    """(W∗x + b)·s + t  ⇒  (W·s)∗x + (b·s + t)

    Batch-norm folding, conv + add and conv + mul, for CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV
    and FULLY_CONNECTED.
    """
    chain = affine_chain(op, m)
    return folded(m.absorb(chain.x, Linear), chain)


@rule(activation=True)
def fold_affine_backward(op: AffineOp, m: Match) -> Value:
    """g(W∗x + b)·s + t  ⇒  g((W·s)∗x + (b·s + t))

    Where g is any mix of reshapes, transposes, means, pools, resizes and concatenations. A maximum
    needs s > 0, and a RELU also t = 0.
    """
    chain = affine_chain(op, m)
    f = m.peek(chain.x, Linear)
    require(f is None or effective_activation(f, m.graph) is not Activation.NONE)  # else it is `fold_affine`
    require(_reaches_linear(chain.x, m, _DEEPEST))
    return _pushed(chain, activation_of(op), op.type, m)


@rule(tags=Tag.TRADE_OFF)
def merge_affine(op: AffineOp, m: Match) -> Value:
    """(x·s₁ + t₁)·s₂ + t₂  ⇒  x·s + t

    Leaves one MUL, one ADD, one SUB from a constant, or a MUL and an ADD.
    """
    x, s, t = affine_chain(op, m)
    require(m.absorbed)
    if (s == -1).all():
        return Sub(Const(_compact(t)), x)
    scaled = x if (s == 1).all() else Mul(x, Const(_compact(s)))
    return Add(scaled, Const(_compact(t))) if t.any() else scaled


@rule(tags=Tag.TRADE_OFF)
def mul_add_to_depthwise(op: AffineOp, m: Match) -> Value:
    """x·γ + β  ⇒  depthwise₁ₓ₁(x, γ, β)

    For a batch norm that cannot vanish, where the target finds the convolution cheaper.
    """
    chain = affine_chain(op, m)
    x = chain.x
    require(x.type.rank == 4, "the input is not NHWC" if m.absorbed else "")
    require(x.type.shape[3] > 0, "the number of channels is dynamic")
    is_tiny = x.type.is_static and x.type.size < _FEWEST_TO_REQUANTIZE
    require(x.type.quant is None or not is_tiny, "so few values gain too little to be rounded differently")
    gamma, beta = chain.per_channel(x.type.shape[3])
    return DepthwiseConv2D(x, Const(gamma.reshape(1, 1, 1, -1)), Const(beta))


def _reaches_linear(value: Value, m: Match, depth: int) -> bool:
    """Whether every path back from `value` ends in a linear op. It keeps `explain` to near misses."""
    op = m.peek(value, Op)
    if isinstance(op, Concatenation):
        return depth > 0 and all(_reaches_linear(part, m, depth - 1) for part in op.parts)
    if isinstance(op, Commuting | Relu | Quantize):
        return depth > 0 and _reaches_linear(op.x, m, depth - 1)
    return isinstance(op, Linear)


def _pushed(chain: Affine, activation: Activation, result: TensorType, m: Match) -> Value:
    """activation(chain.x·s + t), quantized as `result` is, with no op left for the affine."""
    op = m.absorb(chain.x, Op, activation=True)
    type = op.type.with_quant(result.quant)
    own = op.bounds if isinstance(op, Relu) else activation_of(op)
    if own is not Activation.NONE:
        require(own is Activation.RELU, f"a scale cannot pass the {own.name} of {op.name}")
        require((chain.scale > 0).all(), f"a negative scale cannot pass the RELU of {op.name}")
        require(not chain.shift.any(), f"a shift cannot pass the RELU of {op.name}")
        require(activation is not Activation.RELU_N1_TO_1, f"no one activation clamps as {op.name} and its reader do")
        activation = activation.then(own) or own
    if isinstance(op, Linear):
        return replace(folded(op, chain), activation=activation).typed(type)
    if isinstance(op, Relu | Quantize):  # the linear op will quantize its result so itself
        require(op.x.type.dtype is result.dtype)
        return _pushed(chain._replace(x=op.x), activation, result, m)
    if isinstance(op, Concatenation):
        return op.with_inputs([_pushed(part, activation, result, m) for part in _parts(op, chain)]).typed(type)
    assert isinstance(op, Commuting)
    require_commutes(op, chain)
    if isinstance(op, AveragePool2D | Mean | Resize):
        require(activation is Activation.NONE, f"an activation cannot pass {op.name}")
        require(result.quant is None, f"the input of {op.name} would saturate")
    return op.with_inputs([_pushed(chain._replace(x=op.x), activation, result, m), *op.inputs[1:]]).typed(type)


def _parts(concatenation: Concatenation, chain: Affine) -> list[Affine]:
    if concatenation.joined_axis != concatenation.type.rank - 1:
        return [chain._replace(x=part) for part in concatenation.parts]
    widths = [part.type.shape[-1] for part in concatenation.parts]
    require(min(widths) > 0)
    scales, shifts = (np.split(v, np.cumsum(widths)[:-1]) for v in chain.per_channel(sum(widths)))
    return list(map(Affine, concatenation.parts, scales, shifts))


def _compact(vector: Array) -> Array:
    """A scalar where that will do, which also keeps a scalar operand's rank."""
    return vector[0] if (vector == vector[0]).all() else vector
