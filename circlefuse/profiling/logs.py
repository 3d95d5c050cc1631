"""Profiles that were taken on a device. The format is told by content."""

from collections.abc import Sequence

from rich.text import Text

from circlefuse.errors import ModelError, UsageError
from circlefuse.formats.files import StrPath, read_text
from circlefuse.ir import Model
from circlefuse.profiling import benchmark_model, micro, vela
from circlefuse.profiling.timings import LogError, Timings

_READERS = (
    (benchmark_model.HEADER, benchmark_model.read_profile),
    (micro.HEADER, micro.read_events),
    (vela.HEADER, vela.read_layers),
)


def read_logs(paths: Sequence[StrPath], models: Sequence[Model]) -> list[Timings]:
    if len(paths) != len(models):
        raise UsageError(f"give one log for each model, in their order, not {len(paths)} for {len(models)}")
    timings = list(map(_read_log, paths, models))
    if timings[0].unit != timings[-1].unit:
        raise UsageError(f"the logs cannot be compared: one counts {timings[0].unit}, the other {timings[-1].unit}")
    return timings


def _read_log(path: StrPath, model: Model) -> Timings:
    try:
        lines = [Text.from_ansi(line).plain for line in read_text(path).splitlines()]
        for header, read in _READERS:
            if any(map(header.search, lines)):
                return read(model, lines)
        raise LogError(
            "it is not the op profile of benchmark_model, the log of TFLite Micro's profiler, or the per-layer CSV"
            " of vela --verbose-performance"
        )
    except (LogError, ModelError) as error:
        raise UsageError(f"{path}: {error}") from None
