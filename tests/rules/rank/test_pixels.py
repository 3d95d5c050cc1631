"""Pixel shuffles and upsampling that are spelled at rank 5 or 6."""

from dataclasses import replace

import pytest

from circlefuse import ops
from circlefuse.ops import Conv2D, DepthToSpace, Gather, Pack, ResizeNearestNeighbor, SpaceToDepth, reshape, vector
from circlefuse.rewrite import Match, rule
from circlefuse.rules.rank.pixels import fuse_pixel_moves
from circlefuse.testing import applies, catches, declines, randn, tensor
from tests.rules.rank.test_regions import RANK_4

encodings = pytest.mark.parametrize("encoding", ["float32", "int8"])


def shuffled(x, split, permutation, shape):
    return reshape(ops.Transpose(reshape(x, split), vector(permutation)), shape)


def pixel_shuffle(x):
    return shuffled(x, (2, 3, 4, 3, 2, 2), (0, 1, 4, 2, 5, 3), (2, 6, 8, 3))


def conv():
    return Conv2D(tensor(2, 3, 4, 4), randn(12, 3, 3, 4), randn(12), activation=ops.Activation.RELU)


def fused(y, leaving, **options):
    applies(fuse_pixel_moves, y, leaving=leaving, target=RANK_4, **options)


@encodings
def test_depth_to_space(encoding):
    y = shuffled(tensor(2, 3, 4, 12), (2, 3, 4, 2, 2, 3), (0, 1, 3, 2, 4, 5), (2, 6, 8, 3))
    fused(y, [DepthToSpace], encoding=encoding)


@encodings
def test_the_convolution_before_a_pixel_shuffle_reorders_its_channels(encoding):
    fused(pixel_shuffle(conv()), [Conv2D, DepthToSpace], encoding=encoding)


def test_other_channels_are_gathered():
    fused(pixel_shuffle(tensor(2, 3, 4, 12)), [Gather, DepthToSpace])
    fused([x := conv(), pixel_shuffle(x)], [Conv2D, Gather, DepthToSpace])


@pytest.mark.parametrize(
    ("permutation", "leaving"), [((0, 1, 3, 2, 4, 5), [SpaceToDepth]), ((0, 1, 3, 5, 2, 4), [SpaceToDepth, Gather])]
)
def test_space_to_depth(permutation, leaving):
    fused(shuffled(tensor(1, 6, 9, 2), (1, 2, 3, 3, 3, 2), permutation, (1, 2, 3, 18)), leaving)


def test_upsampling_by_pack():
    wide = Pack((x := tensor(1, 3, 4, 2), x), 3)
    fused(reshape(Pack((wide, wide), 2), (1, 6, 8, 2)), [ResizeNearestNeighbor])


@encodings
def test_a_factor_whose_reciprocal_rounds_down(encoding):
    copies = ops.BroadcastTo(reshape(tensor(1, 3, 2, 2), (1, 3, 1, 2, 2)), vector((1, 3, 41, 2, 2)))
    fused(reshape(copies, (1, 123, 2, 2)), [ResizeNearestNeighbor], encoding=encoding)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: reshape(Pack((x, x), 1), (1, 8, 4, 4)),  # the whole image twice
        lambda x: reshape(Pack((x, ops.Neg(x)), 2), (1, 8, 4, 4)),
        lambda x: shuffled(x, (1, 4, 4, 2, 2, 1), (0, 3, 1, 4, 2, 5), (1, 8, 8, 1)),  # tiles, not blocks
        lambda x: shuffled(x, (1, 2, 2, 2, 2, 4), (0, 2, 4, 1, 3, 5), (1, 2, 2, 16)),
        lambda x: shuffled(x, (1, 4, 4, 2, 2), (0, 1, 3, 2, 4), (1, 8, 4, 2)),  # blocks of 2×1
    ],
)
def test_other_orders_stay(build):
    declines(fuse_pixel_moves, build(tensor(1, 4, 4, 4)), target=RANK_4)


def test_channels_in_the_wrong_order_would_be_caught():
    @rule
    def wrong(op: ops.Reshape, m: Match):
        y = fuse_pixel_moves.function(op, m)
        return replace(y, x=y.x.x)

    catches(replace(wrong, when=fuse_pixel_moves.when), pixel_shuffle(tensor(2, 3, 4, 12)), target=RANK_4)


def repeated(x, multiples, shape):
    """As Keras 3 spells one axis of UpSampling2D."""
    _, height, width, depth = x.type.shape
    return reshape(ops.Tile(reshape(x, (-1, height, 1, width, depth)), vector(multiples)), shape)


def test_a_dynamic_batch_is_fused_too():
    fused(repeated(tensor(-1, 3, 4, 2), (1, 1, 2, 1, 1), (-1, 6, 4, 2)), [ResizeNearestNeighbor])
    fused(shuffled(tensor(-1, 3, 4, 12), (-1, 3, 4, 2, 2, 3), (0, 1, 3, 2, 4, 5), (-1, 6, 8, 3)), [DepthToSpace])
    fused(shuffled(tensor(-1, 6, 8, 3), (-1, 3, 2, 4, 2, 3), (0, 1, 3, 2, 4, 5), (-1, 3, 4, 12)), [SpaceToDepth])


def test_copies_of_a_dynamic_batch_are_no_resize():
    declines(fuse_pixel_moves, repeated(tensor(-1, 1, 4, 2), (2, 1, 1, 1, 1), (-1, 2, 4, 2)), target=RANK_4)
