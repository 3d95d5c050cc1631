"""The tensors of a model that float16 cannot hold: constants, and results on the probes or the user's samples."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import GREATEST_HALF, LEAST_HALF, constant_range
from circlefuse.errors import LimitError
from circlefuse.ir import FLOAT32, Array, Const, Model, Op, Tensor
from circlefuse.ir.trace import op_data
from circlefuse.runtimes.observing import capture
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify import probes
from circlefuse.verify.samples import Samples, sample_calls
from circlefuse.verify.tolerance import is_finite, real_values


def beyond_half_precision(model: Model, samples: Samples | None, *, run: bool) -> dict[str, Any]:
    """As `half_precision` in schema/report.schema.json. Without `run`, only constants are looked at.

    Infinities are left out, since float16 holds them.
    """
    peaks: dict[Tensor, float] = {}
    reason = None if run else "verification was turned off"
    try:
        peaks = _peaks(model, samples) if run else {}
    except (RunError, LimitError) as error:
        reason = str(error)
    return {
        "inputs": None if reason else "probes" if samples is None else "samples",
        "reason": reason,
        "tensors": [
            {
                "subgraph": subgraph,
                "kind": op.kind,
                "name": op.name if isinstance(tensor, Const) else tensor.name,
                "is_constant": isinstance(tensor, Const),
                "peak": peak,
                "sources": list(map(op_data, op.origin.sources())),
            }
            for subgraph, graph in enumerate(model.graphs)
            for op in graph.nodes()
            for tensor, peak in _beyond(op, peaks)
        ],
    }


def _beyond(op: Op, peaks: Mapping[Tensor, float]) -> Iterator[tuple[Tensor, float]]:
    is_bound = isinstance(op, ops.Maximum | ops.Minimum | ops.Comparison)  # an infinite one does as well
    for operand in op.input_tensors:
        if isinstance(operand, Const) and operand.type.dtype is FLOAT32:
            peak = constant_range(operand).peak
            is_lost_epsilon = isinstance(op, ops.Add | ops.Maximum) and operand.type.size == 1 and 0 < peak < LEAST_HALF
            if is_lost_epsilon or (GREATEST_HALF < peak < np.inf and not is_bound):
                yield operand, peak
    yield from ((result, peaks[result]) for result in op.outputs if peaks.get(result, 0) > GREATEST_HALF)


def _peaks(model: Model, samples: Samples | None) -> dict[Tensor, float]:
    """The greatest magnitude of each real result in the graphs that the calls enter."""
    results = [tensor for op in model.ops() for tensor in op.outputs if _is_watched(tensor)]
    with Worker() as worker:
        run = partial(capture, Runnable(model, "ranges", worker), tensors=results, summary=_extremes)
        if samples is None:
            runs = probes.first_that_runs(model, probes.STORED_SHAPES, lambda s: run(probes.probe_calls(model, s)))
        else:
            runs = run(sample_calls(model, samples))
    peaks: dict[Tensor, float] = {}
    for extremes in runs:
        for tensor, values in extremes.items():
            peak = float(np.abs(real_values(values, tensor.type)).max(initial=0))
            peaks[tensor] = max(peaks.get(tensor, 0), peak)
    return peaks


def _is_watched(tensor: Tensor) -> bool:
    type = tensor.type
    return type.is_real and not isinstance(tensor, Const) and not (type.quant and type.quant.per_channel)


def _extremes(values: Array) -> Array:
    finite = values[is_finite(values)]
    return np.array([finite.min(), finite.max()]) if finite.size else finite
