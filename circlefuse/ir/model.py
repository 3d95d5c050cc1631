"""A whole model: its subgraphs, and everything else that the file holds."""

import contextlib
import copy
import os
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Literal, NamedTuple, TypeAlias

from circlefuse.ir.blob import Blob
from circlefuse.ir.graph import Graph
from circlefuse.ir.op import Decode, Op
from circlefuse.ir.origin import SourceOp
from circlefuse.ir.sealed import Sealed, assign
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


class Model(Sealed):
    """The subgraphs of a TFLite or Circle file, with its signatures and metadata. Public attributes are read-only."""

    graphs: tuple[Graph, ...]
    format: Format
    signatures: tuple[Signature, ...]

    def __init__(
        self, graphs: Iterable[Graph], format: Format = "tflite", signatures: Iterable[Signature] = ()
    ) -> None:
        assign(self, graphs=tuple(graphs), format=format, signatures=tuple(signatures))
        self._metadata: list[Metadata] = []
        self._tail: Blob | None = None
        """What follows the flatbuffer; usually a zip of label files."""
        self._wire: Wire = {}
        self._source: Source | None = None
        """Set for as long as the model is exactly what its file holds."""
        self._copy_only: str | None = None
        """Why the model can only be copied, if that is so."""
        self._eliminated: Mapping[SourceOp, str] = {}
        """Source ops that no op was made from, each with the rule that removed it."""
        self._equal_buffers: Mapping[Blob, Blob] = {}
        """Buffers that are not written, each with the equal one that stands for it."""
        self._offsets: Mapping[Tensor, int] = {}
        """TFLite Micro's memory plan: where in the arena tensors lie. It holds only for the graphs as they are."""
        self._stripped: Collection[Tensor] = ()
        """Tensors that are written without their names."""

    def ops(self) -> Iterator[Op]:
        return chain.from_iterable(map(Graph.nodes, self.graphs))

    def compute_ops(self) -> Iterator[Op]:
        """Every op but those that only decode stored weights."""
        return (op for op in self.ops() if not isinstance(op, Decode))

    def _copy(self) -> "Model":
        """A model to be changed. It shares this one's ops and tensors, and has no source and no memory plan."""
        return self._with(graphs=tuple(graph._copy() for graph in self.graphs), _source=None, _offsets={})

    def _with(self, **attributes: object) -> "Model":
        model = copy.copy(self)
        assign(model, **{"_metadata": list(self._metadata), **attributes})
        return model
