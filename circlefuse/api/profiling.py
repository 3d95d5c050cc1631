"""Where a model's time goes, by op and by source layer."""

from collections.abc import Iterable, Mapping
from typing import Any

from circlefuse.api.arguments import TargetLike, listed
from circlefuse.api.files import ModelLike, load
from circlefuse.api.measurements import meter_on
from circlefuse.api.tracing import load_trace
from circlefuse.formats.files import StrPath
from circlefuse.ir import Model
from circlefuse.profiling.logs import read_logs
from circlefuse.profiling.measuring import measure
from circlefuse.profiling.origins import traces_of
from circlefuse.profiling.summary import savings, summarize
from circlefuse.verify.samples import Samples

PROFILE_VERSION = 1


def profile(
    model: ModelLike,
    result: ModelLike | None = None,
    *,
    on: TargetLike = "xnnpack",
    seconds: float = 1.0,
    inputs: Samples | None = None,
    vela_options: Mapping[str, str] | None = None,
    trace: StrPath | None = None,
    logs: Iterable[StrPath] = (),
) -> dict[str, Any]:
    """The time of each op and source layer; with a `result`, what each layer saved. See schema/profile.schema.json.

    `trace` gives the origins of the last model, if it does not carry them. With `logs`, one from a device for each
    model, nothing is run.
    """
    models = [each if isinstance(each, Model) else load(each) for each in (model, result) if each is not None]
    traces = traces_of(models, None if trace is None else load_trace(trace)[0])
    paths = listed(logs)
    timings = read_logs(paths, models) if paths else measure(models, meter_on(on, seconds, inputs, vela_options))
    profiles = [summarize(*each) for each in zip(models, timings, traces, strict=True)]
    return {
        "format": "circlefuse-profile",
        "version": PROFILE_VERSION,
        "measured_on": timings[0].measured_on,
        "unit": timings[0].unit,
        "models": profiles,
        "savings": None if result is None else savings(*profiles),
    }
