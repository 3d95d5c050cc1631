"""`optimize` for a Keras file or a SavedModel folder."""

import os
from typing import get_args

from circlefuse.api.files import ModelLike, load
from circlefuse.errors import UsageError
from circlefuse.importers.converter import Converted, convert_file
from circlefuse.importers.framework import Precision
from circlefuse.importers.recognition import is_framework_model
from circlefuse.verify.samples import Samples


def convert(model: ModelLike, precision: str | None, samples: Samples | None, verify: bool) -> Converted | None:
    """None for a model that needs no converting."""
    if not isinstance(model, str | os.PathLike) or not is_framework_model(model):
        if precision is not None:
            load(model)  # a bad file is the better thing to report
            raise UsageError("--precision is for a Keras file or a SavedModel; this model is already converted")
        return None
    chosen: Precision | None = next((p for p in get_args(Precision) if p == (precision or "float32")), None)
    if chosen is None:
        raise UsageError(f"there is no precision {precision!r}; choose from {', '.join(get_args(Precision))}")
    if precision == "int8" and samples is None:
        raise UsageError("--precision int8 needs typical inputs to calibrate on; give them with --inputs FILE.npz")
    return convert_file(model, chosen, samples, verify)
