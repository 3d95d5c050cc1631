"""Timing each op as a model of its own, where no profiler can look inside the whole."""

from collections.abc import Mapping
from contextlib import suppress
from statistics import median

import numpy as np

from circlefuse.formats.subgraphs import called_by
from circlefuse.ir import Array, Model, Op, Tensor
from circlefuse.profiling.timings import Timings, delegated_ops
from circlefuse.runtimes.observing import capture
from circlefuse.runtimes.placement import compute_ops
from circlefuse.runtimes.runnable import Runnable, stage
from circlefuse.runtimes.runtime import Call, Runtime
from circlefuse.runtimes.stopwatch import time_rounds
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify import probes
from circlefuse.verify.excerpts import excerpt


def time_alone(model: Model, runtime: Runtime, call: Call, seconds: float, worker: Worker, why: str) -> Timings:
    """The times are scaled to a whole run, since each call has a cost and a lone op has the caches to itself."""
    ops, path = compute_ops(model), stage(model, runtime.format, "whole", worker)
    whole = median_seconds(runtime, path, call, seconds / 2, worker)
    placement = worker.call(runtime.place, path, call)
    values = _operand_values(model, call, worker)
    times = {}
    for op in ops:
        operands = _operands(model, op)
        if not all(tensor in values for tensor in operands):
            continue
        inputs = Call.of(values[tensor] for tensor in operands)
        with suppress(RunError):
            part = stage(_model_of(model, op, operands), runtime.format, "alone", worker)
            times[op] = median_seconds(runtime, part, inputs, seconds / 2 / len(ops), worker)

    summed = sum(times.values())
    notes = [f"Each op was timed alone, since {why}. Unscaled, they add up to {summed / whole:.0%} of a whole run."]
    if untimed := [op for op in ops if op not in times]:
        kinds = ", ".join(sorted({op.kind for op in untimed}))
        notes.append(f"{kinds} cannot run alone. What the other ops leave of a whole run is unattributed.")
    scale = whole / summed if summed > whole or (summed and not untimed) else 1.0
    return Timings(
        runtime.name,
        "each op alone, scaled to the CPU time of the whole on this machine",
        "seconds",
        {op: time * scale for op, time in times.items()},
        delegated_ops(model, placement),
        max(whole - summed * scale, 0.0) if untimed else 0.0,
        tuple(notes),
    )


def median_seconds(runtime: Runtime, path: str, call: Call, seconds: float, worker: Worker) -> float:
    return median(worker.call(time_rounds, runtime, [(path, call)], seconds)[0])


def _operands(model: Model, op: Op) -> list[Tensor]:
    """Those that change from run to run. A state that only this op keeps is none of them."""
    graph = model.graphs[0]
    return [tensor for tensor in dict.fromkeys(op.computed_tensors) if graph.producer(tensor) or tensor in graph.inputs]


def _operand_values(model: Model, call: Call, worker: Worker) -> Mapping[Tensor, Array]:
    """What the builtin kernels compute, since sizes and indices must be real. Noise, if those cannot run the model."""
    operands = dict.fromkeys(tensor for op in compute_ops(model) for tensor in _operands(model, op))
    tensors = [tensor for tensor in operands if tensor.type.dtype.numpy is not None]  # no handle of a variable, say
    with suppress(RunError):
        return capture(Runnable(model, "observed", worker), [call], tensors)[0]
    rng = np.random.default_rng(0)
    return {tensor: probes.probe(tensor, probes.Style(), rng) for tensor in tensors}


def _model_of(model: Model, op: Op, operands: list[Tensor]) -> Model:
    callees = model.graphs[1:] if called_by(op) else ()
    return Model([*excerpt([op], operands, op.outputs).graphs, *callees], model.format)
