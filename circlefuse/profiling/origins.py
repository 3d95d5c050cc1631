"""The origins by which the ops of a source and of its result are set side by side."""

from collections.abc import Sequence

from circlefuse.errors import UsageError
from circlefuse.formats.origin_tables import has_origin_tables
from circlefuse.ir import Model
from circlefuse.ir.trace import Trace


def traces_of(models: Sequence[Model], given: Trace | None) -> list[Trace]:
    """For one model, or for a source and its result. `given` stands for the origins of the last."""
    traces = [Trace.of(model.graphs, {}) for model in models]
    if given is not None:
        if [traced.op for traced in given.ops] != [traced.op for traced in traces[-1].ops]:
            raise UsageError("--trace is the trace of another model; give the one that `optimize` wrote with this one")
        traces[-1] = given
    if _cited(traces[-1]) <= _cited(traces[0]):
        return traces
    if given is not None or has_origin_tables(models[-1]):
        raise UsageError("the result was not made from this source: its origins name other ops")
    raise UsageError(
        "the result carries no origins; make it with `optimize --embed-origin`, or give the file of `optimize --trace`"
        " as --trace"
    )


def _cited(trace: Trace) -> set[tuple[int, str]]:
    return {(op.position, op.name) for traced in trace.ops for op in traced.sources}
