"""Origin traces, from a dump or from the tables in a model."""

import json
import os
from typing import Any

from circlefuse.api.files import ModelLike, load
from circlefuse.errors import ModelError, about
from circlefuse.formats import read_model
from circlefuse.formats.files import open_source
from circlefuse.formats.origin_tables import has_origin_tables, stale_notes
from circlefuse.formats.recognize import is_model
from circlefuse.ir import Blob, Model, Source
from circlefuse.ir.trace import Trace


def trace(source: ModelLike) -> dict[str, Any]:
    """The trace that a JSON dump or a model with origin tables holds, as schema/trace.schema.json describes."""
    return trace_data(*load_trace(source))


def trace_data(found: Trace, notes: list[str]) -> dict[str, Any]:
    return found.to_data() | ({"notes": notes} if notes else {})


def load_trace(source: ModelLike) -> tuple[Trace, list[str]]:
    """The trace, and notes on tables that were ignored."""
    if isinstance(source, str | os.PathLike):
        with about(source):
            return _parsed(open_source(source).blob)
    if isinstance(source, bytes | bytearray | memoryview):
        return _parsed(Blob(bytes(source)))
    return _embedded(source if isinstance(source, Model) else load(source))


def _parsed(file: Blob) -> tuple[Trace, list[str]]:
    head = file.memory[:16]
    if is_model(head) or not head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"[")):
        return _embedded(read_model(Source(file)))  # which names whatever else it is
    try:
        return Trace.from_data(json.loads(bytes(file))), []
    except (ValueError, RecursionError) as error:
        raise ModelError(f"it is not valid JSON: {error}") from None


def _embedded(model: Model) -> tuple[Trace, list[str]]:
    notes = stale_notes(model)
    if model._source is not None and not has_origin_tables(model) and not notes:
        raise ModelError("it has no origin tables; make them with `optimize --embed-origin`, or use `--trace`")
    return Trace.of(model.graphs, model._eliminated), notes
