"""Random graphs with the sizes and blocks of real networks, which the rules for speed and memory look for."""

from functools import partial

import numpy as np

from circlefuse import ops
from circlefuse.ir import Const, require
from circlefuse.ops import Activation, Padding, reshape, vector
from circlefuse.ops.pads import MirrorPadMode
from circlefuse.ops.slicing import strided_slice
from circlefuse.rules.common.padding import paddings
from circlefuse.testing import ENCODINGS
from tests.random_graphs import generator
from tests.random_graphs.generator import Builder

BLOCKS = []
block = partial(generator.step, among=BLOCKS)


class NetworkBuilder(Builder):
    steps = BLOCKS
    encodings = ("float32", "int8") * 3 + ENCODINGS
    most_steps, most_elements = 4, 60_000

    def input_shape(self):
        return self.pick([-1, 1, 1, 1, 2]), self.pick([8, 13, 24]), self.pick([8, 15, 32]), self.pick([1, 3, 3, 8, 16])


def layer(g, x, out=None, kernel=None, stride=1, *, unread=slice(0), dead=slice(0), **options):
    _, _, _, channels = x.type.shape
    out, kernel = out or g.pick([4, 8, 16]), kernel or g.pick([1, 1, 3])
    weights, bias = g.weights(out, kernel, kernel, channels).values.copy(), g.constant(out).values.copy()
    weights[..., unread] = weights[dead] = 0
    bias[dead] = g.pick([0, -1, 1, 9])
    options = {"padding": g.pick(list(Padding)), "activation": g.activation()} | options
    return ops.Conv2D(x, Const(weights), Const(bias), (stride, stride), **options)


@block(2)
def first_layer(g, x):
    return layer(g, x, g.pick([2, 8, 16]), g.pick([1, 3, 5]), g.pick([1, 2]))


@block(2)
def depthwise(g, x):
    _, _, _, channels = x.type.shape
    kernel, out, stride = g.pick([(3, 3), (3, 3), (7, 7), (6, 9)]), channels * g.pick([1, 1, 2]), g.pick([1, 1, 2])
    dilation = g.pick([1, 1, 2]) if stride == 1 else 1
    options = (stride, stride), g.pick(list(Padding)), (dilation, dilation), g.activation()
    return ops.DepthwiseConv2D(x, g.weights(1, *kernel, out), g.constant(out), *options)


@block(2)
def padded_layer(g, x):
    amounts = paddings([(0, 0), g.pick([(1, 1), (0, 1), (2, 2)]), (1, 1), (0, 0)])
    padded = g.pick([ops.Pad(x, amounts), ops.MirrorPad(x, amounts, g.pick(list(MirrorPadMode)))])
    return layer(g, padded, None, 3, g.pick([1, 2]), padding=Padding.VALID)


@block(5)
def bottleneck(g, x):
    """Its wide tensors are worth computing in parts, and some of their channels are dead."""
    width = g.pick([24, 27, 48])
    dead, unread = (g.rng.random(width) < g.pick([0, 0.6]) for _ in range(2))
    wide = layer(g, x, width, dead=dead, activation=g.pick(list(Activation)))
    for _ in range(g.pick([0, 1, 2])):
        wide = g.pick([depthwise, depthwise, excited, *_CHANNELWISE])(g, wide)
    y = layer(g, wide, x.type.shape[-1], unread=np.resize(unread, wide.type.shape[-1]))
    return ops.Add(x, y) if y.type.shape == x.type.shape else y


def excited(g, x):
    mean = ops.Mean(x, vector((1, 2)), keep_dims=True)
    return ops.Mul(x, ops.Logistic(layer(g, mean, x.type.shape[-1], 1)))


@block(2)
def transposed_conv(g, x):
    batch, height, width, channels = x.type.shape
    require(batch > 0)
    kernel, stride, out, padding = g.pick([2, 3, 4]), g.pick([1, 2, 2, 3]), g.pick([1, 3, 8]), g.pick(list(Padding))
    more = max(kernel - stride, 0) if padding is Padding.VALID else 0
    shape = vector((batch, height * stride + more, width * stride + more, out))
    weights = g.weights(out, kernel, kernel, channels)
    return ops.TransposeConv(shape, weights, x, g.pick([None, g.constant(out)]), (stride, stride), padding)


@block(2)
def upsampled_layer(g, x):
    _, height, width, _ = x.type.shape
    kind, factor = g.pick([ops.ResizeNearestNeighbor] * 2 + [ops.ResizeBilinear]), g.pick([2, 2, 3])
    large = kind(x, vector((height * factor, width * factor)), half_pixel_centers=g.chance(0.5))
    return g.pick([layer, padded_layer])(g, large)


@block(2)
def at_rank_five(g, x):
    batch, height, width, channels = x.type.shape
    require(channels % 2 == 0)
    y = reshape(x, (batch, height, width, 2, channels // 2))
    for _ in range(g.pick([1, 2])):
        y = g.pick([generator.transpose, generator.slicing, generator.with_constant, generator.concatenate])(g, y)
    _, rows, columns, groups, depth = y.type.shape
    return reshape(y, g.pick([(batch, rows, columns, groups * depth), (batch, rows * columns, groups, depth)]))


@block()
def pixel_shuffle(g, x):
    batch, height, width, _ = x.type.shape
    blocks = reshape(layer(g, x, 8, padding=Padding.SAME), (batch, height, width, 2, 2, 2))
    return reshape(ops.Transpose(blocks, vector((0, 1, 3, 2, 4, 5))), (batch, 2 * height, 2 * width, 2))


@block(2)
def partly_read(g, x):
    y = g.pick([lambda _, y: y, *_CHANNELWISE])(g, layer(g, x))
    return g.pick([generator.slicing, partial(layer, kernel=1, stride=2)])(g, y)


@block(2)
def joined_layers(g, x):
    """Each reads all of the channels, or its own share of them."""
    channels, kernel, activation = x.type.shape[-1], g.pick([1, 3]), g.activation()
    step = g.pick([max(channels // 2, 1), 1 if channels < 8 else 4])
    shares = [strided_slice(x, [*[slice(None)] * 3, slice(at, at + step)]) for at in range(0, channels, step)]
    parts = g.pick([[x, x], shares[:5]])
    options = {"padding": Padding.SAME, "activation": activation}
    return ops.Concatenation(tuple(layer(g, part, step, kernel, **options) for part in parts), 3)


_CHANNELWISE = [
    *(generator.activation, generator.with_constant, generator.pool, generator.pad, generator.concatenate),
    lambda g, x: ops.Maximum(*g.either_order(x, Const(0.5))),
]
for function in (generator.pool, generator.mean, generator.with_constant, generator.combine, generator.dense):
    block()(function)
