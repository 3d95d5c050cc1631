"""Whether a rewrite for XNNPACK ever loses: python benchmarks/trades.py [--count N] [--start SEED]

In a whole model a small loss hides among the gains. So this times random models of one layer or a few, each
against its result of --target xnnpack --requantize. It lists those that got slower, and then exits 1.
"""

import argparse
import random
import sys
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any, TypeAlias

import numpy as np

import circlefuse
from circlefuse import ops
from circlefuse.ir import Const, Decline, Model, Value, require
from circlefuse.measure import meter_for
from circlefuse.ops import Padding, vector
from circlefuse.runtimes.worker import Worker
from circlefuse.targets.litert import BUILTIN
from circlefuse.testing import model_of, positive, randn, reseed, tensor

Pick: TypeAlias = Callable[..., Any]
"""Gives one of its arguments at random."""

_ENCODINGS = ("float32", "float32", "float16", "dynamic", "int8", "int8", "uint8", "int16")
_MOST_ELEMENTS = 80_000
_NOISE, _LEAST_SECONDS = 1.05, 1e-6
_SECONDS, _SECONDS_IF_SLOWER = 0.03, 0.5


def _image(pick: Pick, *channels: int) -> Value:
    depth = pick(*channels or (3, 8, 16, 24, 32, 40, 64, 128))
    size = pick(*(size for size in (7, 14, 24, 32, 49, 64, 96) if size * size * depth <= _MOST_ELEMENTS))
    return tensor(1, size, size, depth)


def _like(x: Value) -> Value:
    return tensor(*x.type.shape)


def _conv(x: Value, outputs: int, kernel: int, stride: int = 1) -> Value:
    return ops.Conv2D(x, randn(outputs, kernel, kernel, x.type.shape[3]), randn(outputs), (stride, stride))


def _depthwise(x: Value, kernel: int, multiplier: int = 1, stride: int = 1) -> Value:
    outputs = x.type.shape[3] * multiplier
    return ops.DepthwiseConv2D(x, randn(1, kernel, kernel, outputs), randn(outputs), (stride, stride))


def _doubled(x: Value) -> Value:
    return ops.ResizeNearestNeighbor(x, vector([2 * size for size in x.type.shape[1:3]]))


def first_layer(pick: Pick) -> Value:
    return _conv(_image(pick, 1, 2, 3, 4, 6), pick(4, 8, 10, 12, 16, 24, 32), pick(1, 3, 5, 7), pick(1, 2))


def narrow_layer(pick: Pick) -> Value:
    return _conv(_image(pick), pick(1, 2, 3, 4, 6, 8), pick(1, 3, 5))


def pointwise_layer(pick: Pick) -> Value:
    return _conv(_image(pick), pick(16, 24, 64, 96), 1)


def depthwise(pick: Pick) -> Value:
    return _depthwise(_image(pick, 3, 4, 6, 8, 16, 32), pick(3, 5, 7, 9))


def multiplied_depthwise(pick: Pick) -> Value:
    return _depthwise(_image(pick, 1, 3, 8), pick(3, 5, 7), pick(2, 4, 8, 16, 32), pick(1, 2))


def transposed_conv(pick: Pick) -> Value:
    x, outputs, kernel = _image(pick, 3, 8, 21, 32), pick(1, 3, 8, 16, 21), pick(2, 3, 4)
    _, size, _, depth = x.type.shape
    shape, weights = vector((1, 2 * size, 2 * size, outputs)), randn(outputs, kernel, kernel, depth)
    return ops.TransposeConv(shape, weights, x, randn(outputs), (2, 2))


def resize_and_conv(pick: Pick) -> Value:
    x = _doubled(_image(pick, 3, 8, 16, 32))
    return _conv(pick(x, ops.Concatenation((x, _like(x)), 3)), pick(3, 8, 16), pick(1, 3))


def affine(pick: Pick) -> Value:
    x = _image(pick, 2, 3, 8, 10, 16, 24, 64)
    scale, shift = positive(x.type.shape[3]), randn(x.type.shape[3])
    return pick(ops.Mul(x, scale), ops.Add(x, shift), ops.Prelu(x, shift), ops.Add(ops.Mul(x, scale), shift))


def binary(pick: Pick) -> Value:
    x = _image(pick)
    other = pick(_like(x), tensor(1, 1, 1, x.type.shape[3]), tensor(*x.type.shape[:3], 1))
    return pick(ops.SquaredDifference, ops.Maximum, ops.Mul, ops.Sub)(x, other)


def unary(pick: Pick) -> Value:
    return pick(ops.Relu, ops.Relu6, ops.HardSwish, ops.Gelu, ops.Exp, ops.Abs, ops.Elu)(_image(pick))


def softmax(pick: Pick) -> Value:
    pixels, classes = pick(1, 240, 4000), pick(2, 3, 4, 5, 7, 12, 21, 91)
    return ops.Softmax(pick(tensor(1, pixels, classes), tensor(pixels, 1, classes)))


def matmul(pick: Pick) -> Value:
    tokens, depth = pick(7, 16, 56, 197), pick(8, 32, 64, 128)
    return ops.BatchMatMul(tensor(1, 4, tokens, depth), tensor(1, 4, depth, tokens))


def pool(pick: Pick) -> Value:
    x = _image(pick)
    kernel, stride = pick((1, 2), (2, 2), (3, 1), (3, 2), (5, 2), (x.type.shape[1], 1))
    return pick(ops.AveragePool2D, ops.MaxPool2D)(x, (kernel, kernel), (stride, stride), pick(*Padding))


def pad(pick: Pick) -> Value:
    x, margin = _image(pick), [pick(1, 2, 4)] * 2
    border, channels = (Const(np.int32(rows)) for rows in ([[0, 0], margin, margin, [0, 0]], [[0, 0]] * 3 + [[0, 8]]))
    return pick(ops.Pad(x, border), ops.MirrorPad(x, border), ops.Pad(x, channels))


def pack(pick: Pick) -> Value:
    x = _image(pick)
    y = ops.Pack(tuple(ops.Relu(_like(x)) for _ in range(pick(2, 3, 6))), pick(0, 1, 4))
    return pick(y, ops.Relu(y))


def siblings(pick: Pick) -> Value | Sequence[Value]:
    x, outputs, kernel = _image(pick), pick(4, 8, 16, 32), pick(1, 3)
    layers = [_conv(x, outputs, kernel) for _ in range(pick(2, 3, 4))]
    return pick(layers, ops.Concatenation(tuple(layers), 3))


def groups(pick: Pick) -> Value:
    parts, outputs, kernel = pick(2, 4, 8), pick(1, 4, 16), pick(1, 3)
    split = ops.Split(Const(3), _image(pick, 8, 16, 32, 64), parts)
    return ops.Concatenation(tuple(_conv(split.result(index), outputs, kernel) for index in range(parts)), 3)


def residual(pick: Pick) -> Value:
    x = _image(pick)
    depth = x.type.shape[3]
    return ops.Add(_conv(x, depth, pick(1, 3)), pick(x, _conv(_like(x), depth, 1)))


FORMS = (
    first_layer, narrow_layer, pointwise_layer, depthwise, multiplied_depthwise, transposed_conv, resize_and_conv,
    affine, binary, unary, softmax, matmul, pool, pad, pack, siblings, groups, residual,
)  # fmt: skip


def random_model(seed: int) -> tuple[Model, str]:
    """With its description. Declines if the form has no such encoding."""
    rng = random.Random(seed)
    reseed(seed)
    form, encoding = rng.choice(FORMS), rng.choice(_ENCODINGS)
    model = model_of(form(lambda *choices: rng.choice(choices)), encoding)
    require(all(map(BUILTIN.supports, model.compute_ops())))
    return model, f"{form.__name__}, {encoding}, on {list(model.graphs[0].inputs[0].type.shape)}"


def compare(source: Model, result: Model, seconds: float, worker: Worker) -> tuple[float, bool]:
    """After ÷ before, and whether that is slower beyond the noise."""
    before, after = meter_for("xnnpack", seconds).measure([source, result], worker)
    ratio = after.relative_to(before)
    is_felt = ratio.value > _NOISE and (ratio.value - 1) * before.latency.median > _LEAST_SECONDS
    return ratio.value, ratio.is_slower and is_felt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--start", type=int, default=0)
    options = parser.parse_args()
    ratios, losses = [], 0
    with Worker() as worker:
        for seed in range(options.start, options.start + options.count):
            try:
                source, description = random_model(seed)
            except Decline:
                continue
            result = circlefuse.optimize(source, target="xnnpack", requantize=True, verify=False)
            if not result.journal.patches:
                continue
            ratio, is_slower = compare(source, result.model, _SECONDS, worker)
            if is_slower:  # among many models, some are by chance
                ratio, is_slower = compare(source, result.model, _SECONDS_IF_SLOWER, worker)
            if is_slower:
                rules = dict.fromkeys(patch.rule for patch in result.journal.patches)
                print(f"{ratio:.2f}  seed {seed}: {description}: {', '.join(rules)}", flush=True)
            ratios.append(ratio)
            losses += is_slower
    print(f"{len(ratios)} changed, with a geometric mean of {geometric_mean(ratios):.2f}; {losses} slower")
    sys.exit(bool(losses))


if __name__ == "__main__":
    main()
