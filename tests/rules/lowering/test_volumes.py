"""3D convolutions as 2D ones, and wide concatenations as nested ones."""

from dataclasses import replace

import pytest

from circlefuse.ops import Activation, Add, Concatenation, Conv2D, Conv3D, Mean, Padding, Reshape, Transpose, vector
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Match, rule
from circlefuse.rules.lowering.volumes import flatten_conv3d
from circlefuse.rules.rank.regions import lower_volumes
from circlefuse.targets.gpu import GPU
from circlefuse.testing import applies, catches, declines, randn, tensor
from tests.rules.expansions.support import lacking

FLAT = lacking(Conv3D)


def conv3d(kernel, shape=(2, 5, 6, 7, 3), **options):
    return Conv3D(tensor(*shape), randn(*kernel, shape[-1], 4), randn(4), **options)


@pytest.mark.parametrize("kernel", [(1, 3, 2), (3, 1, 1), (1, 1, 1), (2, 1, 3), (2, 3, 1), (1, 3, 1), (1, 1, 3)])
@pytest.mark.parametrize(
    "options",
    [
        {"stride_d": 2, "stride": (3, 2), "activation": Activation.RELU},
        {"dilation_d_factor": 2, "dilation": (2, 3), "padding": Padding.VALID},
    ],
)
def test_a_filter_that_is_flat_along_any_axis(kernel, options):
    applies(flatten_conv3d, conv3d(kernel, **options), target=FLAT)


@pytest.mark.parametrize("kernel", [(1, 3, 3), (3, 1, 1)])
def test_the_batch_may_be_dynamic(kernel):
    y = conv3d(kernel, (-1, 4, 8, 8, 3))
    applies(flatten_conv3d, y, leaving=[Reshape, Conv2D, Reshape], encoding="float16", target=FLAT)


def test_xnnpack_takes_it_and_portable_does_not():
    y = conv3d((3, 3, 1), (1, 8, 8, 8, 16))
    applies(PIPELINE, y, leaving=[Transpose, Reshape, Conv2D, Reshape, Transpose], target="xnnpack")
    declines(PIPELINE, y, target="portable", because="no faster")


def test_what_stays_in_three_dimensions():
    declines(flatten_conv3d, conv3d((2, 2, 2)), because="spans all three axes")
    declines(flatten_conv3d, conv3d((1, 2, 2), (-1, -1, 4, 4, 3)), because="more than one of its sizes is dynamic")
    declines(flatten_conv3d, replace(conv3d((1, 2, 2)), weights=tensor(1, 2, 2, 3, 4)), because="computed at run time")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride_d": 2, "stride": (3, 2), "activation": Activation.RELU},
        {"dilation_d_factor": 2, "dilation": (2, 3), "padding": Padding.VALID},
    ],
)
@pytest.mark.parametrize("kernel", [(3, 3, 2), (2, 1, 1), (1, 2, 2)])
def test_any_filter_is_applied_to_frames_side_by_side(kernel, options):
    result = applies(lower_volumes, conv3d(kernel, **options), target=FLAT)
    assert sum(isinstance(op, Conv2D) for op in result.ops()) == 1


def test_a_gpu_gets_all_of_a_video_net_but_its_first_reshape():
    x = conv3d((3, 3, 3), (1, 4, 6, 6, 3), activation=Activation.RELU)
    y = Mean(Add(x, Conv3D(x, randn(3, 1, 1, 4, 4), randn(4))), vector((1, 2, 3)))
    result = applies(PIPELINE, y, target=GPU)
    assert [type(op) for op in result.ops() if not GPU.supports(op)] == [Reshape]
    declines(lower_volumes, y, target="portable", because="no faster")


def test_verification_catches_swapped_axes():
    @rule
    def swapped(conv: Conv3D, m: Match):
        return flatten_conv3d.function(replace(conv, weights=conv.weights.transposed((0, 2, 1, 3, 4))), m)

    catches(swapped, conv3d((1, 3, 3)), target=FLAT)


@pytest.mark.parametrize(("parts", "joins"), [(6, 2), (26, 7)])
def test_xnnpack_gets_no_concatenation_of_over_five_parts(parts, joins):
    y = Concatenation(tuple(tensor(2, 1 + index % 3) for index in range(parts)), 1)
    result = applies(PIPELINE, y, leaving=[Concatenation] * joins, target="xnnpack")
    assert max(len(op.parts) for op in result.ops()) == 5
    declines(PIPELINE, y, target="portable", because="no faster")


def test_an_image_between_its_borders_is_copied_once():
    image = tensor(1, 64, 64, 8)
    y = Concatenation((*(tensor(1, 1, 64, 8) for _ in range(4)), image, *(tensor(1, 1, 64, 8) for _ in range(4))), 1)
    *_, last = applies(PIPELINE, y, leaving=[Concatenation] * 3, target="xnnpack").ops()
    assert [part.type.shape[1] for part in last.parts] == [4, 64, 4]
