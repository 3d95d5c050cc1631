"""BATCH_MATMUL takes in the transposes, reshapes, scales and biases around it."""

from dataclasses import replace

from circlefuse.ir import FLOAT32, INT8, Const, Decline, Op, Value, constant, require
from circlefuse.ops import (
    Activation,
    BatchMatMul,
    Clamp,
    Div,
    FullyConnected,
    Linear,
    Mul,
    Reshaping,
    Softmax,
    Transpose,
)
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.affine import AffineOp, affine, affine_chain, folded
from circlefuse.rules.common.permutations import inverse, is_reshape, matrix_transpose, permuted, reshaped_layout
from circlefuse.rules.common.reshaping import PORTABLE_RANK, in_shape, unreshaped
from circlefuse.rules.common.weights import sums_exactly

_DEEPEST = 6


@rule
def absorb_transpose_before_matmul(op: BatchMatMul, m: Match) -> Value:
    """a·transpose(b)  ⇒  matmul(a, b, adj_y)

    Likewise for a, and through a reshape of the batch axes.
    """
    m.exact = sums_exactly(op)
    try:
        return replace(op, b=_untransposed(op.b, m), adj_y=not op.adj_y)
    except Decline:
        return replace(op, a=_untransposed(op.a, m), adj_x=not op.adj_x)


@rule
def absorb_transpose_after_matmul(op: Transpose, m: Match) -> Value:
    """transpose(a·b)  ⇒  bᵀ·aᵀ, by the flags"""
    product = m.absorb(op.x, BatchMatMul)
    require(op.permutation == matrix_transpose(op.type.rank))
    require(product.a.type.dtype is product.b.type.dtype and not isinstance(product.b, Const))
    m.exact = sums_exactly(product)
    return replace(product, a=product.b, b=product.a, adj_x=not product.adj_y, adj_y=not product.adj_x)


@rule(exact=True)
def drop_reshapes_around_matmul(op: Reshaping, m: Match) -> Value:
    """reshape(reshape(a)·reshape(b)), of the batch axes  ⇒  a·b

    A SOFTMAX may come before the last reshape, as it does in an attention block.
    """
    softmax = m.peek(op.x, Softmax)
    product = m.absorb(op.x if softmax is None else softmax.x, BatchMatMul)
    shape = op.type.shape
    require(shape[-2:] == product.type.shape[-2:] and op.type.is_static and len(shape) <= PORTABLE_RANK)
    require(product.a.type.shape[:-2] == product.b.type.shape[:-2] and product.type.is_static)
    operands = [in_shape(unreshaped(x, m), (*shape[:-2], *x.type.shape[-2:])) for x in (product.a, product.b)]
    require(m.seen_through)
    result = product.with_inputs(operands).typed(product.type.with_shape(shape))
    return result if softmax is None else m.absorb(op.x, Softmax).with_inputs([result])


@rule(needs=BatchMatMul)
def matmul_to_dense(op: AffineOp | Clamp, m: Match) -> Value:
    """(x·W)·s + t  ⇒  dense(x, Wᵀ·s, t)

    A product with a constant matrix becomes a dense layer when that can take in what follows.
    """
    if isinstance(op, Clamp):
        return replace(as_dense(m.absorb(op.x, BatchMatMul)), activation=op.bounds)
    chain = affine_chain(op, m)
    return folded(as_dense(m.absorb(chain.x, BatchMatMul)), chain)


@rule
def fold_scale_through_matmul(op: Mul | Div, m: Match) -> Value:
    """(g(W∗x + b)·y)·s  ⇒  g((W·s)∗x + b·s)·y

    Where s is one number and g any mix of reshapes and transposes: the scale in an attention block.
    """
    chain = affine(op)
    require(op.type.dtype is FLOAT32 and (chain.scale == chain.scale[0]).all())
    path = _path_to_linear(chain.x, m, _DEEPEST)
    require(any(isinstance(m.peek(value, Op), BatchMatMul | Transpose) for value in path))
    old = path.pop()
    new: Op = folded(m.absorb(old, Linear), chain._replace(scale=chain.scale[:1]))
    for value in reversed(path):
        step = m.absorb(value, Op)
        new, old = step.with_inputs([new if operand is old else operand for operand in step.inputs]), value
    return new


def _untransposed(value: Value, m: Match) -> Value:
    """`value` with its last two axes swapped, if that takes no transpose."""
    reshaping = m.peek(value, Reshaping)
    transpose = m.peek(reshaping.x if reshaping else value, Transpose)
    if transpose is None:
        raise Decline
    shape, swap = value.type.shape, matrix_transpose(value.type.rank)
    layout = inverse(transpose.permutation)
    if reshaping is not None:
        layout = reshaped_layout(layout, transpose.type.shape, shape)
    require(is_reshape(permuted(shape, layout), permuted(inverse(layout), swap)))
    x = m.through(m.absorb(value, Reshaping).x if reshaping else value, Transpose).x
    return in_shape(x, permuted(shape, swap))


def as_dense(product: BatchMatMul) -> FullyConnected:
    x, matrix = product.a, constant(product.b)
    *batch, rows, columns = matrix.type.shape
    require(not product.adj_x and all(size == 1 for size in batch) and x.type.rank == product.type.rank)
    quant = matrix.type.quant
    is_plain = quant is None or (matrix.type.dtype is INT8 and not quant.per_channel and quant.zero_point == 0)
    require(is_plain, "a dense layer cannot hold weights that are quantized so")
    weights = matrix.reshaped((rows, columns)).transposed((0, 1) if product.adj_y else (1, 0))
    dense = FullyConnected(x, weights, None, Activation.NONE, x.type.rank > 2, product.asymmetric_quantize_inputs)
    return dense.typed(product.type)


def _path_to_linear(value: Value, m: Match, depth: int) -> list[Value]:
    """The values from this one back to a linear op's result, each read once; none if there is no such path."""
    op = m.peek(value, Op) if m.is_private(value) and value.type.dtype is FLOAT32 and depth else None
    if isinstance(op, Linear):
        return [value] if op.activation is Activation.NONE and isinstance(op.weights, Const) else []
    operands: tuple[Value, ...] = ()
    if isinstance(op, Transpose | Reshaping):
        operands = (op.x,)
    elif isinstance(op, BatchMatMul) and op.a is not op.b:
        operands = op.a, op.b
    paths = (_path_to_linear(operand, m, depth - 1) for operand in operands)
    return next(([value, *path] for path in paths if path), [])
