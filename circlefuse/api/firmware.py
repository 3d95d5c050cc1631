"""A model as C source."""

from pathlib import Path

from circlefuse.api.files import ModelLike, load, to_bytes
from circlefuse.driver.firmware import firmware_of
from circlefuse.formats.c_source import header_path, header_text, source_text
from circlefuse.formats.files import StrPath, require_writable, write_file
from circlefuse.ir import Format


def save_c_array(model: ModelLike, path: StrPath, *, format: Format | None = None) -> None:
    """Write the model as a C array, and beside it a header with its op resolver and arena size for TFLite Micro."""
    source, header = Path(path), header_path(Path(path))
    require_writable(header)
    data = to_bytes(model, format=format)
    write_file(source, map(str.encode, source_text(data, source)))
    write_file(header, [header_text(firmware_of(load(data)), source).encode()])
