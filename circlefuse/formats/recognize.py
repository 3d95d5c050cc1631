"""Tell a model by its content, and name what a file is when it is something else."""

from circlefuse.errors import ModelError
from circlefuse.formats.dialect import DIALECTS, Dialect
from circlefuse.ir.blob import Memory

_BUNDLE = "a {} bundle, which only `optimize` and `inspect` take; in Python, `optimize_bundle`"
_KNOWN_BEGINNINGS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"\x89hdf": "a Keras HDF5 file; convert it to TFLite first",
    b"pk\x03\x04": "a zip archive, such as a Keras or PyTorch file, or " + _BUNDLE.format("MediaPipe"),
    b"litertlm": _BUNDLE.format("LiteRT-LM"),
    b"\x1f\x8b": "gzip-compressed; unpack it first",
    b"gguf": "a GGUF file",
    b"<": "an HTML or XML page; the download probably failed",
    b"{": "JSON text",
}


def is_model(head: bytes) -> bool:
    """By a file's first eight bytes."""
    return any(head[4:8] == dialect.identifier for dialect in DIALECTS.values())


def dialect_of(memory: Memory) -> Dialect:
    for dialect in DIALECTS.values():
        if memory[4:8] == dialect.identifier:
            return dialect
    if not len(memory):
        raise ModelError("the file is empty")
    raise ModelError(f"not a TFLite or Circle model: it is {_describe(memory[:256])}")


def _describe(head: bytes) -> str:
    beginning = head.removeprefix(b"\xef\xbb\xbf").lstrip(b"\0 \t\r\n").lower()
    for magic, description in _KNOWN_BEGINNINGS.items():
        if beginning.startswith(magic):
            return description
    # ONNX has no magic number, but begins with a small IR version and then one of a few fields.
    if len(head) > 2 and head[0] == 0x08 and head[1] < 32 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42":
        return "an ONNX model or a SavedModel protobuf; convert it to TFLite first"
    return "too short, so probably truncated" if len(head) < 8 else "without the identifier TFL3 or CIR0"
