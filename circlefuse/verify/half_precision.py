"""The tensors of a model that float16 cannot hold: constants, and results on the probes or the user's samples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from circlefuse import ops
from circlefuse.analysis.ranges import GREATEST_HALF, LEAST_HALF, constant_range
from circlefuse.errors import LimitError
from circlefuse.ir import FLOAT32, Const, Model, Op, Tensor
from circlefuse.ir.trace import op_data
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.observing import Address, Staged, observe
from circlefuse.runtimes.runtime import Call
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify import probes
from circlefuse.verify.samples import Samples, sample_calls
from circlefuse.verify.tolerance import is_finite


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
    entries = {None: 0} | {signature.key: signature.subgraph for signature in model.signatures}
    results = [[t for op in graph.nodes() for t in op.outputs if _is_watched(t)] for graph in model.graphs]
    with Worker() as worker:
        staged = Staged.of(model, "ranges", worker)

        def run(calls: Sequence[Call]) -> dict[Tensor, float]:
            watched = [results[entries[call.signature]] for call in calls]
            addresses = [[staged.addresses[tensor] for tensor in tensors] for tensors in watched]
            peaks: dict[Tensor, float] = {}
            for tensors, extremes in zip(watched, worker.call(_extremes, staged.path, calls, addresses), strict=True):
                for tensor, (low, high) in zip(tensors, extremes, strict=True):
                    scale, zero = (quant.scale, quant.zero_point) if (quant := tensor.type.quant) else (1, 0)
                    peaks[tensor] = max(peaks.get(tensor, 0), scale * (zero - low), scale * (high - zero))
            return peaks

        if samples is not None:
            return run(sample_calls(model, samples))
        return probes.first_that_runs(model, probes.STORED_SHAPES, lambda style: run(probes.probe_calls(model, style)))


def _is_watched(tensor: Tensor) -> bool:
    type = tensor.type
    return type.is_real and not isinstance(tensor, Const) and not (type.quant and type.quant.per_channel)


def _extremes(
    path: str, calls: Sequence[Call], watched: Sequence[Sequence[Address]]
) -> list[list[tuple[float, float]]]:
    """In the worker, so that only these travel."""
    runs = ((value[is_finite(value)] for value in run) for run in observe(BUILTIN, path, calls, watched, keep_all=True))
    return [[(float(v.min()), float(v.max())) if v.size else (0.0, 0.0) for v in run] for run in runs]
