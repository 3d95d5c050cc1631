"""Profiles that were taken on a device. The format is told by content."""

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


def read_log(path: StrPath, model: Model) -> Timings:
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
