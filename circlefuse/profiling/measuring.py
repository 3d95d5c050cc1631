"""Profiling on this machine, by the best means that a target has."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from circlefuse.errors import UsageError
from circlefuse.ir import Model, Op
from circlefuse.measure import Estimator, Meter, Timer
from circlefuse.profiling import vela
from circlefuse.profiling.alone import median_seconds, time_alone
from circlefuse.profiling.attribution import attribute
from circlefuse.profiling.timings import Timings
from circlefuse.runtimes.litert import BuiltinKernels, Xnnpack
from circlefuse.runtimes.profiler import profile_events
from circlefuse.runtimes.runnable import defined_ops, stage
from circlefuse.runtimes.vela import Vela
from circlefuse.runtimes.worker import RunError, Worker

_METHOD = "LiteRT's profiler, scaled to CPU time on this machine"
_ROUNDED = "The profiler counts whole microseconds, so shorter ops show as 0."
_LOOPS = ("WHILE", "STABLEHLO_WHILE")
_SHORTEST_RUN = 50e-6
_SHORT_OP = 4e-6


def measure(models: Sequence[Model], meter: Meter) -> list[Timings]:
    """Of one model, or of a source and its result."""
    timings = []
    for model, name in zip(models, ["the source", "the result"] if models[1:] else ["the model"], strict=True):
        with _worker_for(name, meter) as worker:
            timings.append(_timings(model, meter, worker))
    if not models[1:] or not isinstance(meter, Timer):
        return timings
    with _worker_for("the source or the result", meter) as worker:
        return _made_comparable(models, timings, meter, worker)


def with_loops_corrected(times: Mapping[Op, float], overhead: float) -> dict[Op, float]:
    """The profiler slows each call of a subgraph, so what it added to a whole run comes off the loops."""
    looping = sum(time for op, time in times.items() if op.kind in _LOOPS)
    kept = 1 - min(max(overhead, 0) / (looping or 1), 1)
    return {op: time * kept if op.kind in _LOOPS else time for op, time in times.items()}


@contextmanager
def _worker_for(subject: str, meter: Meter) -> Iterator[Worker]:
    try:
        with Worker() as worker:
            yield worker
    except RunError as error:
        raise UsageError(f"{subject} does not run on {meter.name}: {error}") from None


def _timings(model: Model, meter: Meter, worker: Worker) -> Timings:
    if isinstance(meter, Estimator) and isinstance(meter.compiler, Vela):
        return vela.estimate(model, meter.compiler, worker)
    if isinstance(meter, Timer) and not meter.runtime.is_requested:
        return _timed(model, meter, worker)
    raise UsageError(f"{meter.name} gives no time for each op; `profile --from` reads a profile from the device")


def _made_comparable(
    models: Sequence[Model], timings: Sequence[Timings], timer: Timer, worker: Worker
) -> list[Timings]:
    """Scaled to the times of interleaved runs, since the speed of a machine drifts from one profile to the next."""
    source, result = timer.measure(models, worker)
    assert source.latency is not None
    totals = source.latency.median, source.latency.median * result.relative_to(source).value
    return [each.scaled_to(total, "interleaved runs") for each, total in zip(timings, totals, strict=True)]


def _timed(model: Model, timer: Timer, worker: Worker) -> Timings:
    runtime = timer.runtime
    call = timer.call_for(model, stage(model, runtime.format, "whole", worker), worker)

    def alone(why: str) -> Timings:
        return time_alone(model, runtime, call, timer.seconds, worker, why)

    if not isinstance(runtime, BuiltinKernels | Xnnpack):
        return alone(f"{runtime.name} has no profiler here")
    # The profiler runs only signatures. A model without any gets one for its main graph.
    unsigned = model._with(signatures=(), _source=None) if model.signatures else model
    if (unsigned._source is None or model.format != "tflite") and (spelled_out := defined_ops(model)):
        return alone(f"{spelled_out[0]} runs as several ops here")
    try:
        path = stage(unsigned, "tflite", "profiled", worker)
        events = worker.call(profile_events, runtime, path, call, timer.seconds)
    except RunError as error:
        return alone(f"LiteRT's profiler cannot run the model ({error})")
    if (total := sum(event.time for event in events)) < _SHORTEST_RUN:
        return alone("the model is too fast for the microseconds that LiteRT's profiler counts")
    found = attribute(model, events)
    if any(op.kind in _LOOPS for op in found.times):
        plain_run = median_seconds(runtime, path, call, timer.seconds / 2, worker)
        found.times = with_loops_corrected(found.times, overhead=total - plain_run)
    notes = (_ROUNDED,) if total < _SHORT_OP * len(events) else ()
    return Timings(runtime.name, _METHOD, "seconds", found.times, found.delegated, found.unattributed, notes)
