from dataclasses import dataclass, replace

import numpy as np
import pytest

from circlefuse import ops
from circlefuse.ir import Const, Graph, Model, Opaque, Tensor
from circlefuse.ir.sealed import assign
from circlefuse.ops import Activation, Padding
from circlefuse.rewrite import Pass, Tag, rule
from circlefuse.rules.common.padding import paddings
from circlefuse.rules.memory import group_channels, pad_into_kernel, plan_memory, tile_stage
from circlefuse.rules.memory.parts import CHANNELS, COLUMNS, ROWS, Split, can_split, in_parts
from circlefuse.testing import applies, catches, declines, randn, tensor
from circlefuse.testing.graphs import model_of

VALID, RELU = Padding.VALID, Activation.RELU


@dataclass(frozen=True, eq=False)
class Once(Pass):
    """Applies its rule to the last op, whatever that costs. With an axis, all the ops are the stage."""

    axis: int | None = None
    parts: int = 3
    recomputes: bool = False

    def run(self, graph, rewriter):
        stage = tuple(graph.nodes())
        if self.axis is None:
            rewriter.apply(self.rules, stage[-1], graph)
        elif not isinstance(stage[-1], ops.Concatenation):
            recomputed = frozenset(graph.tensors() if self.recomputes else ())
            rewriter.apply(self.rules, stage[-1], graph, split=Split(stage, self.axis, self.parts, recomputed))


def conv(x, channels, size=1, **options):
    return ops.Conv2D(x, randn(channels, size, size, x.type.shape[3]), randn(channels), **options)


def depthwise(x, size=3, multiplier=1, **options):
    channels = multiplier * x.type.shape[3]
    return ops.DepthwiseConv2D(x, randn(1, size, size, channels), randn(channels), **options)


def padded(x, before=1, after=1):
    return ops.Pad(x, paddings([(0, 0), (before, after), (before, after), (0, 0)]))


def image(batch=1):
    return tensor(batch, 26, 23, 3)


def residual(x):
    x = conv(x, 4, 3, activation=RELU)
    return ops.Add(x, conv(depthwise(conv(x, 8, activation=RELU)), 4))


STAGES = {
    "strides": lambda x: depthwise(conv(x, 4, 3, stride=(2, 2)), stride=(2, 2), activation=RELU),
    "residual": residual,
    "pads": lambda x: depthwise(padded(conv(x, 4), 2, 1), 5, stride=(2, 2), padding=VALID),
    "pools": lambda x: ops.AveragePool2D(ops.MaxPool2D(x, (3, 3), (2, 2), Padding.SAME), (3, 2), (1, 1), Padding.SAME),
    "dilation": lambda x: conv(depthwise(x, multiplier=2, dilation=(2, 2)), 4, stride=(3, 3)),
    "broadcasts": lambda x: ops.Mul(ops.Add(conv(x, 4, 2), randn(26, 23, 1)), randn(4)),
    "branches": lambda x: conv(ops.Concatenation((conv(x, 16, 5), conv(x, 16)), 3), 3, 3, padding=VALID),
}


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
@pytest.mark.parametrize("name", STAGES)
def test_tiles_give_the_same_bits(name, axis, recomputes):
    applies(Once("tiles", [tile_stage], axis, 3, recomputes), STAGES[name](image()), encoding="int8")


@pytest.mark.parametrize("encoding", ["float32", "float16", "int16"])
def test_tiles_in_other_encodings_with_a_dynamic_batch(encoding):
    source = model_of(residual(image(-1)), encoding)
    stage = tuple(source.compute_ops())

    @rule(activation=True)
    def tiles(op: ops.Add, m):
        return tile_stage.function(op, m, split=Split(stage, ROWS, 2))

    applies(Once("tiles", [tiles]), source)


def products(model):
    return sum(op.multiply_accumulates for op in model.ops() if isinstance(op, ops.Linear))


def test_tiles_that_keep_their_shared_rows_compute_nothing_twice():
    source = model_of(residual(image()), "int8")
    kept, recomputed = (applies(Once("tiles", [tile_stage], ROWS, 3, flag), source) for flag in (False, True))
    assert products(source) == products(kept) < products(recomputed)
    assert kept.graphs[0].outputs[0].name == source.graphs[0].outputs[0].name


def test_no_concatenation_has_more_parts_than_tflite_micro_takes():
    result = applies(Once("tiles", [tile_stage], ROWS, 13), conv(conv(image(), 4), 2), encoding="int8", target="tflm")
    assert [len(op.parts) for op in result.ops() if isinstance(op, ops.Concatenation)] == [10, 4]


def test_a_stage_has_no_more_parts_than_rows():
    declines(Once("tiles", [tile_stage], ROWS, 8), STAGES["strides"](image()), because="too small for 8 parts")


def test_a_quantize_is_not_cut_within_a_vector():
    y = ops.Tanh(ops.Concatenation((conv(x := image(), 3), x), 3))
    declines(Once("tiles", [tile_stage], ROWS), y, because="would round the last values", encoding="int8")


def test_a_stage_with_a_second_result_stays():
    y = conv(image(), 4)
    declines(Once("tiles", [tile_stage], ROWS), [y, depthwise(y)], because="is a model output")


@pytest.mark.parametrize("encoding", ["float32", "int8", "uint8", "int16"])
def test_groups_of_channels(encoding):
    y = ops.Mul(depthwise(padded(conv(image(), 27, 3, activation=RELU)), stride=(2, 2), padding=VALID), randn(27))
    source = model_of(ops.MaxPool2D(y, (2, 2), (2, 2)), encoding)
    assert products(applies(Once("groups", [group_channels], CHANNELS), source)) == products(source)


@pytest.mark.parametrize(
    ("y", "axis", "encoding"),
    [
        (conv(tensor(1, -1, 8, 3), 4), ROWS, "float32"),
        (conv(image(), 4), ROWS, "dynamic"),
        (ops.Mean(image(), ops.vector((1, 2)), keep_dims=True), ROWS, "float32"),
        (ops.Softmax(image()), CHANNELS, "float32"),
        (depthwise(image(), multiplier=2), CHANNELS, "float32"),
    ],
)
def test_what_cannot_be_split(y, axis, encoding):
    assert not can_split(list(model_of(y, encoding).ops())[-1], axis)


def test_tiles_in_the_wrong_order_are_caught():
    @rule(exact=True, tags=Tag.SAVES_MEMORY)
    def swapped(op: ops.DepthwiseConv2D, m):
        joined = in_parts(Split((m.take(m.peek(op.x, ops.Conv2D)), m.root), ROWS, 2))[-1]
        return replace(joined, parts=joined.parts[::-1])

    source = model_of(depthwise(conv(image(), 4)), "int8")
    cheap = type("Cheap", (), {"name": "cheap", "supports": lambda *_: True})()
    cheap.cost = lambda op: 100 * (op in source.graphs[0])
    catches(swapped, source, target=cheap)


@pytest.mark.parametrize("encoding", ["int8", "uint8", "int16"])
@pytest.mark.parametrize(
    ("layer", "size"), [(depthwise, 3), (depthwise, 7), (lambda x, *a, **k: conv(x, 4, *a, **k), 3)]
)
def test_a_pad_goes_into_the_kernel(layer, size, encoding):
    y = layer(padded(image(), size // 2, size // 2), size, stride=(2, 2), padding=VALID, activation=RELU)
    (op,) = applies(Once("pads", [pad_into_kernel]), y, encoding=encoding).ops()
    assert op.kernel == (size + 1, size)  # the width is odd, so SAME pads it as it was


def test_a_pad_stays():
    step = Once("pads", [pad_into_kernel])
    declines(step, depthwise(padded(image()), stride=(2, 2), padding=VALID), because="would be NaN")
    declines(step, depthwise(padded(image(), 3, 3), padding=VALID), because="other windows", encoding="int8")


def gappy():
    return model_of(ops.MaxPool2D(conv(conv(conv(tensor(1, 16, 16, 6), 4), 4), 8), (2, 2), (2, 2)), "int8")


def test_no_plan_for_several_subgraphs():
    model = Model([*gappy().graphs, *gappy().graphs])
    declines(Once("plan", [plan_memory]), model, because="several subgraphs")


def test_no_plan_beside_a_compiled_network():
    (graph,) = gappy().graphs
    compiled = Opaque((*graph.inputs, Const(np.zeros(4, np.int8))), "CUSTOM:ethos-u", has_effect=True)
    assign(compiled, outputs=(Tensor(graph.inputs[0].type, "npu"),))
    model = Model([Graph(graph.inputs, graph.outputs, [compiled, *graph.nodes()])])
    declines(Once("plan", [plan_memory]), model, because="Vela has fixed")
