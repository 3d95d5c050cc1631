"""Dense layers: made from convolutions, added to each other, and taking transposes into their weights."""

import math
from dataclasses import replace

import numpy as np

from circlefuse.ir import DYNAMIC, Array, Const, Decline, Shape, Value, constant, require
from circlefuse.ops import Add, Conv2D, FullyConnected, Reshaping, Sub, Transpose, reshape
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.permutations import Permutation, identity, inverse
from circlefuse.rules.common.reshaping import DENSE_RANKS, unreshaped
from circlefuse.rules.common.sizes import take_size_arithmetic
from circlefuse.rules.common.weights import are_stored_alike, is_per_channel, parameters, sums_exactly, with_outputs


@rule
def conv_to_dense(op: Reshaping, m: Match) -> Value:
    """reshape(W∗x)  ⇒  dense(x, W)

    For a convolution whose one window is the whole image, or a 1×1 one between two reshapes.
    """
    conv = m.absorb(op.x, Conv2D, activation=True)
    is_whole_image = conv.x.type.shape[1:3] == conv.kernel and conv.type.shape[1:3] == (1, 1)
    require(is_whole_image or (conv.is_pointwise and m.peek(conv.x, Reshaping)))
    require(conv.x.type.shape[3] == conv.weights.type.shape[3] and not conv.is_padded and not conv.is_hybrid)
    w, b = parameters(conv)
    dense = FullyConnected(conv.x, w.reshaped((conv.out_channels, -1)), Const(b), conv.activation)
    result = _giving(op, replace(dense, quantized_bias_type=conv.quantized_bias_type), m)
    require(not is_per_channel(w), "older runtimes have no per-channel dense layer")
    return result


@rule(activation=True)
def absorb_transpose_before_dense(f: FullyConnected, m: Match) -> Value:
    """dense(flatten(transpose(x)), W)  ⇒  dense(flatten(x), W with its columns permuted)"""
    transpose = m.through(unreshaped(f.x, m), Transpose)
    depth = f.weights.type.shape[1]
    shape, permutation = _within_rows(transpose, transpose.type.shape, depth)
    columns = _order(shape, inverse(permutation))
    x = transpose.x
    if not _has_rows(x, depth):  # `skip_reshape` drops this where the target lets a dense layer flatten
        x = reshape(x, (DYNAMIC, depth))
    dense = replace(f, x=x, weights=constant(f.weights).rearranged(lambda w: w[:, columns]), keep_num_dims=False)
    m.exact = sums_exactly(f)
    return dense if f.type.rank == 2 else reshape(dense.typed(dense.type.with_quant(f.type.quant)), f.type.shape)


@rule
def absorb_transpose_after_dense(op: Transpose, m: Match) -> Value:
    """transpose(reshape(dense(x, W)))  ⇒  reshape(dense(x, W with its rows permuted))"""
    require((reshaping := m.peek(op.x, Reshaping)) and m.peek(reshaping.x, FullyConnected))
    f = m.absorb(m.absorb(op.x, Reshaping).x, FullyConnected, activation=True)
    rows = _order(*_within_rows(op, op.x.type.shape, f.out_channels))
    m.exact = sums_exactly(f)
    return reshape(with_outputs(f, lambda array: array[rows]).typed(f.type), op.type.shape)


@rule
def fuse_parallel_dense(op: Add | Sub, m: Match) -> Value:
    """dense(x, W₁) + dense(x, W₂)  ⇒  dense(x, W₁ + W₂)"""
    f, g = m.peek(op.a, FullyConnected), m.peek(op.b, FullyConnected)
    require(f is not None and g is not None and f.x is g.x)
    f, g = m.absorb(op.a, FullyConnected), m.absorb(op.b, FullyConnected)
    (w1, b1), (w2, b2) = parameters(f), parameters(g)
    require(f.type.shape == g.type.shape and w1.type.shape == w2.type.shape, "the sum broadcasts")
    require(are_stored_alike(w1, w2), "the weights are stored differently")
    sign = 1 if isinstance(op, Add) else -1
    return replace(f, weights=w1.with_values(w1.values + sign * w2.values, 0), bias=Const(b1 + sign * b2))


def _giving(op: Reshaping, f: FullyConnected, m: Match) -> Value:
    """`f` with the result shape of `op`."""
    *leading, units = op.type.shape or (0,)
    require(units == f.out_channels and leading.count(DYNAMIC) <= 1)
    take_size_arithmetic(op.inputs[1:], m)
    is_matrix, depth = len(leading) == 1, f.weights.type.shape[1]
    source = unreshaped(f.x, m)
    x = source
    if source.type.shape != (*leading, depth) and not (is_matrix and _has_rows(source, depth)):
        # A reshape that is there anyway gives the rows. Without one, the gain is that the layer flattens.
        require(is_matrix or f.x.type.shape == (*leading, depth))
        x = f.x if source is f.x or _has_rows(f.x, depth) else reshape(source, (*leading, depth))
    require(x.type.rank in DENSE_RANKS)
    return replace(f, x=x, keep_num_dims=not is_matrix).typed(op.type)


def _has_rows(x: Value, depth: int) -> bool:
    """Whether every back end's dense layer reads `x` as rows of this length."""
    return x.type.rank in DENSE_RANKS and x.type.shape[-1] == depth


def _within_rows(op: Transpose, shape: Shape, length: int) -> tuple[Shape, Permutation]:
    """The last axes of `shape` that make a row of this length, and what `op` does to them. It must do no more."""
    for first in range(len(shape)):
        if DYNAMIC not in shape[first:] and math.prod(shape[first:]) == length:
            require(op.permutation[:first] == identity(first))
            return shape[first:], tuple(axis - first for axis in op.permutation[first:])
    raise Decline


def _order(shape: Shape, permutation: Permutation) -> Array:
    """Where each element of a transposed row came from."""
    return np.arange(math.prod(shape)).reshape(shape).transpose(permutation).ravel()
