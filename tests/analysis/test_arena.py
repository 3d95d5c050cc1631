import itertools

import numpy as np
import pytest

import circlefuse
from circlefuse import ops
from circlefuse.analysis.arena import arena_of, better_offsets
from circlefuse.analysis.buffers import Buffer, compact, extent, largest_first, live_bytes
from circlefuse.formats import finished
from circlefuse.runtimes.micro import MICRO
from circlefuse.runtimes.runnable import stage
from circlefuse.testing import randn, tensor
from circlefuse.testing.graphs import model_of
from circlefuse.testing.worker import shared_worker


def real_arena(model):
    return shared_worker().call(MICRO.arena_bytes, stage(model, "tflite", "arena", shared_worker()))


def conv(x, channels, size=1, **options):
    return ops.Conv2D(x, randn(channels, size, size, x.type.shape[3]), randn(channels), **options)


def chain():
    """The runtime's planner leaves a gap in this one."""
    y = conv(conv(tensor(1, 16, 16, 6), 4), 4)
    return ops.MaxPool2D(conv(y, 8), (2, 2), (2, 2))


def residual():
    x = conv(tensor(1, 12, 12, 3), 10, 3)
    y = ops.DepthwiseConv2D(conv(x, 30), randn(1, 3, 3, 30), randn(30))
    return [ops.Concatenation((ops.Add(x, conv(y, 10)), x), 3), y]


def scratch():
    y = ops.TransposeConv(ops.vector((1, 16, 16, 6)), randn(6, 2, 2, 4), tensor(1, 8, 8, 4), None, (2, 2))
    return ops.Softmax(ops.FullyConnected(ops.Mean(y, ops.vector((1, 2))), randn(5, 6), randn(5)))


def products():
    return ops.BatchMatMul(ops.Tanh(tensor(2, 8, 16)), tensor(2, 16, 24))


@pytest.mark.needs("tflite_micro")
@pytest.mark.parametrize("encoding", ["float32", "int8"])
@pytest.mark.parametrize("build", [chain, residual, scratch, products])
def test_the_arena_is_the_interpreters(build, encoding):
    model = model_of(build(), encoding)
    assert 0 <= arena_of(model).total - real_arena(model) <= 48


@pytest.mark.needs("tflite_micro")
def test_a_plan_is_written_read_and_followed(tmp_path):
    source = model_of(chain(), "int8")
    planned = source._copy()
    planned._offsets = better_offsets(planned.graphs[0])
    circlefuse.save(finished(planned)[0], tmp_path / "planned.tflite")
    read = circlefuse.load(tmp_path / "planned.tflite")
    assert real_arena(source) - real_arena(read) == arena_of(source).total - arena_of(read).total == 1024


@pytest.mark.needs("tflite_micro")
@pytest.mark.parametrize("name", ["hps_model_2022_01_05_89ops", "alexa", "trained_lstm", "ssd_mobilenet_v3_int8"])
def test_the_arena_of_shipped_models(shared_models, name):
    model = circlefuse.load(next(shared_models.glob(f"public/*/{name}.tflite")))
    assert arena_of(model).total == pytest.approx(real_arena(model), rel=0.01)


def random_buffers(seed):
    numbers = np.random.default_rng(seed).integers(1, [100, 20, 6], (30, 3)).tolist()
    return {key: Buffer(size, first, first + steps) for key, (size, first, steps) in enumerate(numbers)}


@pytest.mark.parametrize("seed", [6, 12, 14])
def test_no_gap_is_left_where_the_widest_one_for_now_is_a_dead_end(seed):
    buffers = random_buffers(seed)
    assert extent(buffers, compact(buffers)) == max(live_bytes(buffers.values()))


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_are_needed_together_never_overlap(seed):
    buffers = random_buffers(seed)
    offsets = compact(buffers)
    for step in range(26):
        spans = sorted((offsets[key], b.size) for key, b in buffers.items() if b.first <= step <= b.last)
        assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))
    assert max(live_bytes(buffers.values())) <= extent(buffers, offsets) <= extent(buffers, largest_first(buffers, {}))
