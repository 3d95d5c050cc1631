"""Comparing two models layer by layer. They may differ in ops, names, format and quantization."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from circlefuse.formats.origin_tables import has_origin_tables
from circlefuse.ir import Array, Const, Graph, Model, Tensor, TensorType
from circlefuse.ir.encoding import quantize
from circlefuse.ir.sealed import assign
from circlefuse.ir.types import may_be_equal
from circlefuse.ops import Cast
from circlefuse.runtimes.accelerators import Accelerator
from circlefuse.runtimes.delegates import Delegate
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.observing import Watch
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.runtime import Call, Runtime
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify import probes, tolerance
from circlefuse.verify.samples import Samples, sample_calls
from circlefuse.verify.tolerance import Tolerance, real_values
from circlefuse.verify.validation import require_delegated
from circlefuse.verify.watching import WatchAsOutputs

_ON_A_DEVICE = Tolerance(4e-2, by_rms=True)  # it may compute in half precision, and in float between quantized tensors
_UNDERFLOWING = 2.0**-9  # float16 loses smaller inner tensors, which matters only where a later one shows it


class Pair(NamedTuple):
    a: Tensor
    b: Tensor
    matched_by: str


class Layer(NamedTuple):
    pair: Pair
    error: float
    """Relative to the size of A's values."""
    agrees: bool


def paired_layers(a: Model, b: Model) -> list[Pair]:
    """The tensors of the main graphs that should hold the same values, in A's order."""
    first, second = a.graphs[0], b.graphs[0]
    if a is b:
        return [Pair(tensor, tensor, "position") for tensor in _computed(first)]
    keys: dict[str, Callable[[Graph, Tensor], Hashable]] = {"name": _name, "origin": _origin, "position": _position}
    if not (has_origin_tables(a) or has_origin_tables(b)):
        del keys["origin"]
    pairs: dict[Tensor, Pair] = {}
    for matched_by, key in keys.items():
        taken = {pair.b for pair in pairs.values()}
        ours, theirs = _keyed(first, key, matched_by), _keyed(second, key, matched_by)
        for label, tensor in ours.items():
            other = theirs.get(label)
            if other and other not in taken and tensor not in pairs and _are_comparable(tensor.type, other.type):
                pairs[tensor] = Pair(tensor, other, matched_by)
    return [pairs[tensor] for tensor in _computed(first) if tensor in pairs]


def compare_layers(
    a: Model, b: Model, worker: Worker, samples: Samples | None, limit: float | None, runtime: Runtime | None = None
) -> list[Layer]:
    """A runs on the builtin kernels, and so does B unless a runtime is given. A's inputs get the sizes that B fixes.

    Raises RunError if the two cannot be run on the same inputs.
    """
    if isinstance(runtime, Delegate):
        runtime.require_loadable(worker)
    inputs, pairs = _paired_inputs(a.graphs[0], b.graphs[0]), paired_layers(a, b)
    if isinstance(runtime, Accelerator):  # ML Drift cannot both return a CAST's result and compute on it in float16
        graph = b.graphs[0]
        pairs = [pair for pair in pairs if pair.b in graph.outputs or not isinstance(graph.producer(pair.b), Cast)]
    if not pairs:
        raise RunError("no tensor of one has the name, the origin or the place of a like tensor of the other")
    ours, theirs = [pair.a for pair in pairs], [pair.b for pair in pairs]
    on_cpu = Runnable(a, "a", worker)
    first = Watch.of(on_cpu, ours)
    second = WatchAsOutputs.of(b, theirs, runtime, worker) if runtime else Watch.of(Runnable(b, "b", worker), theirs)
    usual = tolerance.for_encodings(a, b, requantized=_is_quantized(a) != _is_quantized(b))
    least = _UNDERFLOWING if runtime and runtime.is_requested else 0.0
    probed = [
        _Probed((p.a.type, p.b.type), _allowed(p, usual, runtime), 0.0 if p.a in a.graphs[0].outputs else least)
        for p in pairs
    ]
    if limit is not None:
        probed = [each._replace(allowed=Tolerance(limit, each.allowed.by_rms)) for each in probed]
    for other, tensor in inputs.items():
        assign(tensor, type=tensor.type.with_shape(tuple(map(max, tensor.type.shape, other.type.shape))))

    def run(calls: Sequence[Call]) -> list[tuple[float, bool]]:
        steps = [_fed(call, a.graphs[0], inputs) for call in calls if call.signature is None]
        try:
            if isinstance(second, WatchAsOutputs) and second.runtime.is_requested:
                placement = worker.call(second.runtime.place, second.exposing_path, steps[0][1])
                require_delegated(second.runtime, placement, "the model")
            return worker.call(_run_both, (first, second), steps, probed)
        except RunError as error:
            raise _with_side(error, on_cpu, [call for call, _ in steps], second.runtime) from None

    if samples is None:
        verdicts = probes.first_that_runs(a, probes.STORED_SHAPES, lambda style: run(probes.probe_calls(a, style)))
    else:
        verdicts = run(sample_calls(a, samples))
    layers = [Layer(pair, *verdict) for pair, verdict in zip(pairs, verdicts, strict=True)]
    return _without_moved(layers, a.graphs[0], b.graphs[0])


def _with_side(error: RunError, a: Runnable, calls: Sequence[Call], runtime_of_b: Runtime) -> RunError:
    """The two run in one call of the worker, and a crash there does not say whose it was."""
    try:
        a.run(BUILTIN, calls)
    except RunError as own:
        return RunError(f"A does not run on {BUILTIN.name}: {own}")
    return RunError(f"B does not run on {runtime_of_b.name}: {error}")


def _without_moved(layers: list[Layer], first: Graph, second: Graph) -> list[Layer]:
    """Leave out the layers that differ since their op has moved: it reads other tensors, and those after it agree."""
    kept = {layer.pair.a: layer for layer in layers}
    telling = set(first.outputs)  # tensors that lead to a difference or an output, past no layer that agrees
    for op in reversed(first.nodes()):
        for tensor in op.outputs:
            layer = kept.get(tensor)
            if layer is None:
                is_telling = tensor in telling
            else:
                is_moved = tensor not in telling and _read_for(first, tensor) != _read_for(second, layer.pair.b)
                is_telling = not (layer.agrees or is_moved)
                if is_moved and not layer.agrees:
                    del kept[tensor]
            telling.update(op.input_tensors if is_telling else ())
    return list(kept.values())


def _read_for(graph: Graph, tensor: Tensor) -> list[str]:
    op = graph.producer(tensor)
    return [operand.name for operand in op.computed_tensors] if op else []


class _Probed(NamedTuple):
    types: tuple[TensorType, TensorType]
    allowed: Tolerance
    least_size: float
    """Errors are relative to this, if the tensor is smaller."""


def _run_both(
    watched: Sequence[Watch | WatchAsOutputs], steps: Sequence[Sequence[Call]], probed: Sequence[_Probed]
) -> list[tuple[float, bool]]:
    """In the worker, so that only the verdicts travel."""
    sides = (side.runs(calls) for side, calls in zip(watched, zip(*steps, strict=True), strict=True))
    errors = [0.0] * len(probed)
    for runs in zip(*sides, strict=True):
        for (place, ours), (_, theirs) in zip(*runs, strict=True):
            (a, b), allowed, least_size = probed[place]
            error = allowed.error([real_values(ours, a)], [real_values(theirs, b)], usual=[np.array([least_size])])
            errors[place] = max(errors[place], error)
    return [(error, error <= each.allowed.limit) for error, each in zip(errors, probed, strict=True)]


def _is_quantized(model: Model) -> bool:
    return any(tensor.type.quant for tensor in _computed(model.graphs[0]))


def _allowed(pair: Pair, usual: Tolerance, runtime: Runtime | None) -> Tolerance:
    a, b = pair.a.type, pair.b.type
    if (a.dtype, a.quant) != (b.dtype, b.quant) or (runtime and a.quant):  # each runtime rounds in its own way
        return tolerance.REQUANTIZED
    if runtime and runtime.is_requested and a.is_real:
        return _ON_A_DEVICE
    return usual._replace(exact_integers=False) if a.quant is None and a.is_real else Tolerance(0)


def _fed(call: Call, graph: Graph, inputs: dict[Tensor, Tensor]) -> tuple[Call, Call]:
    """A's call and B's. Where only B's input is quantized, A's gets the same rounded numbers."""
    ours, theirs = dict(zip(graph.inputs, call.inputs.values(), strict=True)), []
    for other, tensor in inputs.items():
        theirs.append(_stored(ours[tensor], tensor.type, other.type))
        if tensor.type.quant is None:
            ours[tensor] = _stored(theirs[-1], other.type, tensor.type)
    return Call.of(ours.values()), Call.of(theirs)


def _paired_inputs(first: Graph, second: Graph) -> dict[Tensor, Tensor]:
    """For each input of the second, that of the first: by name if all are found so, and else by position."""
    named = {tensor.name: tensor for tensor in first.inputs}
    if len(named) == len(first.inputs) and all(tensor.name in named for tensor in second.inputs):
        inputs = {tensor: named[tensor.name] for tensor in second.inputs}
    elif len(first.inputs) == len(second.inputs):
        inputs = dict(zip(second.inputs, first.inputs, strict=True))
    else:
        raise RunError("their inputs do not correspond")
    for other, tensor in inputs.items():
        if not _are_comparable(tensor.type, other.type):
            raise RunError(f"the input {tensor.name!r} is {tensor.type} in one and {other.type} in the other")
    return inputs


def _computed(graph: Graph) -> list[Tensor]:
    return [
        t for op in graph.nodes() for t in op.outputs if not isinstance(t, Const) and t.type.dtype.numpy is not None
    ]


def _keyed(graph: Graph, key: Callable[[Graph, Tensor], Hashable], kind: str) -> dict[Hashable, Tensor]:
    """Of several ops with one origin the last gives its result. A name that repeats tells nothing."""
    labelled = [(label, tensor) for tensor in _computed(graph) if (label := key(graph, tensor)) is not None]
    counts = Counter(label for label, _ in labelled)
    return {label: tensor for label, tensor in labelled if kind == "origin" or counts[label] == 1}


def _name(_: Graph, tensor: Tensor) -> Hashable:
    return tensor.name or None


def _origin(graph: Graph, tensor: Tensor) -> Hashable:
    """The last op of the first model that went into the tensor, and which of its results this is."""
    op = graph.producer(tensor)
    assert op is not None
    sources = [source for source in op.origin.sources() if source.subgraph == 0]
    return (sources[-1].position, sources[-1].name, op.outputs.index(tensor)) if sources else None


def _position(graph: Graph, tensor: Tensor) -> Hashable:
    return graph.outputs.index(tensor) if tensor in graph.outputs else None


def _are_comparable(a: TensorType, b: TensorType) -> bool:
    fits = not (a.ranked and b.ranked) or may_be_equal(a.shape, b.shape)
    return fits and (a.dtype is b.dtype or (a.is_real and b.is_real))


def _stored(value: Array, given: TensorType, wanted: TensorType) -> Array:
    if (given.dtype, given.quant) == (wanted.dtype, wanted.quant):
        return value
    real = real_values(value, given)
    return real if wanted.quant is None else quantize(real, wanted.quant, wanted.dtype)
