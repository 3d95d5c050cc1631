"""A transpose by itself, after another, or between a linear op and what could fold into it."""

from circlefuse.ir import Const, Decline, Op, Value, require
from circlefuse.ops import Arithmetic, Clamp, Linear, Reshaping, Transpose, reshape
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.affine import Affine, affine, folded, order_matters, split_constant
from circlefuse.rules.common.permutations import (
    Permutation,
    inverse,
    is_reshape,
    permutation_of,
    permuted,
    reshaped_layout,
    transposed,
)
from circlefuse.rules.common.reshaping import PORTABLE_RANK
from circlefuse.rules.common.weights import clamped
from circlefuse.rules.fusion.activations import absorb_with_clamp


@rule(exact=True)
def merge_transposes(op: Transpose, m: Match) -> Value:
    """transpose(transpose(x, p), q)  ⇒  transpose(x, p∘q), or x"""
    inner = m.through(op.x, Transpose)
    return transposed(inner.x, permuted(inner.permutation, op.permutation))


@rule(exact=True)
def transpose_to_reshape(op: Transpose, m: Match) -> Value:
    """transpose(x), moving only axes of size 1  ⇒  reshape(x)"""
    require(is_reshape(op.x.type.shape, op.permutation))
    return transposed(op.x, op.permutation)


@rule(exact=True)
def merge_reshapes_across_transpose(op: Reshaping, m: Match) -> Value:
    """reshape(transpose(reshape(x)))  ⇒  transpose(reshape(x)), or reshape(transpose(x))

    Where the transpose keeps together the axes that one of the reshapes merges or splits.
    """
    transpose = m.peek(op.x, Transpose)
    require(transpose and m.peek(transpose.x, Reshaping))
    transpose = m.absorb(op.x, Transpose)
    x, permutation = m.through(transpose.x, Reshaping).x, transpose.permutation
    require(all(isinstance(value, Const | None) for step in (op, *m.seen_through) for value in step.inputs[1:]))
    shape, highest_rank = op.type.shape, max(PORTABLE_RANK, len(permutation))
    try:
        require(len(shape) <= highest_rank)
        layout = reshaped_layout(inverse(permutation), transpose.type.shape, shape)
        return transposed(reshape(x, permuted(shape, layout)), inverse(layout))
    except Decline:
        require(x.type.rank <= highest_rank)
        return reshape(transposed(x, reshaped_layout(permutation, transpose.x.type.shape, x.type.shape)), shape)


@rule(activation=True)
def fold_affine_through_transpose(op: Arithmetic, m: Match) -> Value:
    """transpose(W∗x + b)·s + t  ⇒  transpose((W·s)∗x + (b·s + t))

    A batch norm in NCHW, as PyTorch exporters leave it.
    """
    earlier = list(m.path(split_constant(op)[0], Arithmetic, via=lambda step: split_constant(step)[0]))
    source = split_constant(earlier[-1] if earlier else op)[0]
    permutation, x = _permuting(source, m)
    require(m.peek(x, Linear))
    chain = _affine_in(op, inverse(permutation))
    for step in earlier:
        link = _affine_in(m.absorb(step.outputs[0], Arithmetic), inverse(permutation))
        require(not order_matters(link, chain), f"the order of {step.name} and the sums after it matters")
        chain = chain.after(link)
    m.absorb(source, Op)
    f = m.absorb(x, Linear)
    return transposed(clamped(folded(f, chain), op.activation, f.type.with_quant(op.type.quant)), permutation)


@rule
def fuse_activation_through_transpose(op: Clamp, m: Match) -> Value:
    """relu(transpose(f(x)))  ⇒  transpose(f(x) with a fused activation)"""
    permutation, x = _permuting(op.x, m)
    f = absorb_with_clamp(x, op, m)
    m.absorb(op.x, Op)
    return transposed(f, permutation)


def _permuting(value: Value, m: Match) -> tuple[Permutation, Value]:
    """The permutation that `value` comes from, and what is permuted."""
    op = m.peek(value, Op)
    permutation = None if op is None else permutation_of(op)
    if op is None or permutation is None:
        raise Decline
    return permutation, op.input_tensors[0]


def _affine_in(op: Arithmetic, layout: Permutation) -> Affine:
    """`op` as it would be in this layout, where its constant must lie along the last axis."""
    require(op.type.rank == len(layout))
    type = op.type.with_shape(permuted(op.type.shape, layout))
    return affine(op.with_inputs([transposed(op.a, layout), transposed(op.b, layout)]).typed(type))
