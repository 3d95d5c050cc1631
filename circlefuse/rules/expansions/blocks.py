"""Blocks of pixels moved to the batch and back, where no dilated convolution can stand for that."""

from circlefuse import ops
from circlefuse.ir import Shape, Value, integers, require
from circlefuse.rewrite import Match, rule
from circlefuse.rules.common.padding import padded
from circlefuse.rules.common.permutations import Permutation
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.rank.transposition import Transposition


@rule(exact=True)
def expand_space_to_batch(op: ops.SpaceToBatch, m: Match) -> Value:
    """space_to_batch(x)  ⇒  transpose(pad(x))"""
    (batch, *_, channels), (_, height, width, _) = _image(op.x.type.shape), _image(op.type.shape)
    down, across = _block(op)
    amounts = integers(op.paddings)
    x = padded(op.x, [(0, 0), *zip(amounts[::2], amounts[1::2], strict=True), (0, 0)])
    return _transposed(x, (batch, height, down, width, across, channels), (2, 4, 0, 1, 3, 5), op.type.shape)


@rule(exact=True)
def expand_batch_to_space(op: ops.BatchToSpace, m: Match) -> Value:
    """batch_to_space(x)  ⇒  slice(transpose(x))"""
    (_, height, width, channels), batch = _image(op.x.type.shape), op.type.shape[0]
    down, across = _block(op)
    shape = (batch, height * down, width * across, channels) if op.type.rank == 4 else (batch, height * down, channels)
    whole = _transposed(op.x, (down, across, batch, height, width, channels), (2, 3, 0, 4, 1, 5), shape)
    if shape == op.type.shape:
        return whole
    return ops.Slice(whole, ops.vector((0, *integers(op.crops)[::2], 0)), ops.vector(op.type.shape))


def _image(shape: Shape) -> Shape:
    """A sequence counts as an image of width 1."""
    require(len(shape) in (3, 4) and min(shape) > 0)
    return shape if len(shape) == 4 else (*shape[:2], 1, shape[2])


def _block(op: ops.SpaceToBatch | ops.BatchToSpace) -> Shape:
    require(op.x.type.quant == op.type.quant)
    return (*integers(op.block_shape), 1)[:2]


def _transposed(x: Value, read_as: Shape, permutation: Permutation, shape: Shape) -> Value:
    for step in Transposition(read_as, permutation).steps():
        x = ops.Transpose(in_shape(x, step.shape), ops.vector(step.permutation))
    return in_shape(x, shape)
