"""A whole model: its subgraphs, and everything else that the file holds."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from circlefuse.ir.blob import Blob
from circlefuse.ir.graph import Graph
from circlefuse.ir.op import Decode, Op
from circlefuse.ir.origin import SourceOp
from circlefuse.ir.values import Tensor, Wire

Format: TypeAlias = Literal["tflite", "circle"]


class Port(NamedTuple):
    name: str
    tensor: Tensor


class Signature(NamedTuple):
    key: str
    subgraph: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    wire: Wire | None = None


class Metadata(NamedTuple):
    name: str
    blob: Blob


class Source(NamedTuple):
    """The bytes that a model was read from."""

    blob: Blob
    file: tuple[str, tuple[int, ...]] | None = None
    """The path of the file, and what tells it from a later one in its place."""

    @classmethod
    def of_file(cls, blob: Blob, path: str, status: os.stat_result) -> "Source":
        is_plain = stat.S_ISREG(status.st_mode) and path.isprintable()  # runtimes take only UTF-8 names
        return cls(blob, (path, _stamp(status)) if is_plain else None)

    @property
    def path(self) -> str | None:
        """Where another process can read these same bytes, if anywhere."""
        with contextlib.suppress(OSError):
            if self.file is not None and _stamp(os.stat(self.file[0])) == self.file[1]:
                return self.file[0]
        return None


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(eq=False)
class Model:
    graphs: list[Graph]
    format: Format = "tflite"
    signatures: list[Signature] = field(default_factory=list)
    metadata: list[Metadata] = field(default_factory=list)
    tail: Blob | None = None
    """What follows the flatbuffer; usually a zip of label files."""
    wire: Wire = field(default_factory=dict)
    source: Source | None = None
    """Set for as long as the model is exactly what its file holds."""
    frozen: str | None = None
    """Why the model can only be copied, if that is so."""
    eliminated: Mapping[SourceOp, str] = field(default_factory=dict)
    """Source ops that no op was made from, each with the rule that removed it."""
    equal_buffers: Mapping[Blob, Blob] = field(default_factory=dict)
    """Buffers that are not written, each with the equal one that stands for it."""

    def ops(self) -> Iterator[Op]:
        for graph in self.graphs:
            yield from graph.nodes()

    def compute_ops(self) -> Iterator[Op]:
        """Every op but those that only decode stored weights."""
        return (op for op in self.ops() if not isinstance(op, Decode))

    def copy(self) -> "Model":
        """A model to be changed. It shares this one's ops and tensors, and has no source."""
        graphs = [graph.copy() for graph in self.graphs]
        return replace(self, graphs=graphs, signatures=list(self.signatures), metadata=list(self.metadata), source=None)
