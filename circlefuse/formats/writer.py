"""From a `Model` to a file's bytes."""

from collections.abc import Iterable

from circlefuse.collector import collector_paused
from circlefuse.errors import ConversionError, RuleError
from circlefuse.formats import metadata
from circlefuse.formats.dialect import CIRCLE, DIALECTS
from circlefuse.formats.encoder import ALIGNMENT, MAX_FLATBUFFER_BYTES, Encoder
from circlefuse.formats.listing import Names
from circlefuse.formats.options import options_of
from circlefuse.formats.stripping import stripped_table
from circlefuse.formats.subgraphs import composite_options, with_bodies
from circlefuse.formats.tail import moved_tail
from circlefuse.formats.tensors import details_of, tensor_table
from circlefuse.formats.wire import Outside, Union
from circlefuse.ir import Blob, Const, Format, Graph, Model, Op, Port, Signature, Tensor, Wire
from circlefuse.ir.check import structural_faults
from circlefuse.ir.listing import tensors_of
from circlefuse.ops import Composite, TransposeConv
from circlefuse.ops.versions import required_version

Pieces = list[bytes | Blob]
"""A file's contents in order. Weights are still where they were read from."""

_NO_BYTES = Blob(b"")
_PLACEHOLDER_CODE = 127
_TABLE_BYTES = 256  # a generous guess at what a tensor or op takes, to tell whether 2 GB will do


@collector_paused()
def write_model(model: Model, format: Format | None = None) -> Pieces:
    """Serialize the model, in its own format unless another is given."""
    format = format or default_format(model)
    if model._copy_only is not None:
        if model._source is None or format != model.format:
            raise ConversionError(f"the model can only be copied, since {model._copy_only}")
        return [model._source.blob]
    model = with_bodies(model)
    if fault := next(structural_faults(model), None):
        raise RuleError(f"the model is malformed, and was not written: {fault}")
    pieces = _Writer(model, format).pieces()
    if model._tail is not None:
        pieces.append(moved_tail(model._tail, size_of(pieces)))
    return pieces


def pieces_of(model: Model, format: Format | None = None) -> Pieces:
    """Like `write_model`, but a model that is still what its file holds is not serialized again."""
    if model._source is not None and format in (None, model.format):
        return [model._source.blob]
    return write_model(model, format)


def default_format(model: Model) -> Format:
    """A model's own format, unless rules have given it ops that only Circle has."""
    made = (op for op in model.ops() if op._wire is None)
    return "circle" if any(op.has_definition and not op.kind.startswith("CUSTOM:") for op in made) else model.format


def size_of(pieces: Iterable[bytes | Blob]) -> int:
    return sum([piece.size if isinstance(piece, Blob) else len(piece) for piece in pieces])


class _Writer:
    def __init__(self, model: Model, format: Format) -> None:
        self._model = model
        self._dialect = DIALECTS[format]
        self._encoder = Encoder(self._dialect, DIALECTS[model.format])
        self._buffers: dict[Blob, int] = {}
        self._codes: dict[tuple[str, int], int] = {}
        self._subgraphs = {graph._identity: index for index, graph in enumerate(model.graphs)}
        self._indices: list[dict[Tensor, int]] = []

    def pieces(self) -> Pieces:
        model = self._model
        wire = {**model._wire, "version": self._version(), "subgraphs": [self._graph(graph) for graph in model.graphs]}
        for finding in ("source_codes", "stale_origin_tables"):  # what the reader noted, and no file holds
            wire.pop(finding, None)
        for blob in wire.pop("unused_buffers", ()):
            self._buffer(blob)
        weights = set(self._buffers)
        was_outside = wire.pop("has_outside_buffers", False)
        outside = self._is_too_large() or (was_outside and (self._dialect is not CIRCLE or model.format == "circle"))
        entries = model._metadata if outside == was_outside else metadata.with_buffer_location(model._metadata, outside)
        if entries:
            wire["metadata"] = [{"name": name, "buffer": self._buffer(blob)} for name, blob in entries]
        if "metadata_buffer" in wire:
            wire["metadata_buffer"] = [self._buffer(blob) for blob in wire["metadata_buffer"]]
        if model.signatures:
            wire["signature_defs"] = [self._signature(signature) for signature in model.signatures]
        wire["operator_codes"] = [self._operator_code(kind, version) for kind, version in self._codes]
        wire["buffers"] = [{}] + [
            {"offset": Outside(blob), "size": blob.size} if outside and blob in weights else {"data": blob}
            for blob in self._buffers
        ]
        return self._encoder.encode(wire)

    def _version(self) -> int:
        own = self._dialect.format == self._model.format
        version: int = self._model._wire.get("version", self._dialect.version) if own else self._dialect.version
        return version

    def _is_too_large(self) -> bool:
        tables = sum(len(indices) for indices in self._indices) + sum(len(graph) for graph in self._model.graphs)
        scales = sum(len(t.type.quant.scales) for indices in self._indices for t in indices if t.type.quant)
        others = sum(entry.blob.size for entry in self._model._metadata) + tables * _TABLE_BYTES + scales * 20
        return sum(blob.size + ALIGNMENT for blob in self._buffers) + others > MAX_FLATBUFFER_BYTES

    def _buffer(self, blob: Blob | None) -> int:
        if blob is None:
            return 0
        return self._buffers.setdefault(self._model._equal_buffers.get(blob, blob), len(self._buffers) + 1)

    def _graph(self, graph: Graph) -> Wire:
        ops = graph.nodes()
        indices = {tensor: index for index, tensor in enumerate(tensors_of(graph, ops))}
        self._indices.append(indices)
        names = Names(indices)
        wire = {
            **graph._wire,
            "tensors": [self._tensor(tensor, indices, names) for tensor in indices],
            "inputs": [indices[tensor] for tensor in graph.inputs],
            "outputs": [indices[tensor] for tensor in graph.outputs],
            "operators": [self._operator(op, indices) for op in ops],
        }
        return {**wire, "name": graph.name} if graph.name else wire

    def _tensor(self, tensor: Tensor, indices: dict[Tensor, int], names: Names) -> Wire:
        if tensor._wire is None:
            wire = tensor_table(tensor)
            wire["name"] = names.unique(tensor)
        else:
            wire = dict(tensor._wire)
        if tensor._blob is None and isinstance(tensor, Const) and tensor.type.shape == (0,):
            wire["buffer"] = self._buffer(_NO_BYTES)  # without one, a RESHAPE to a scalar is sized at run time
        elif tensor._blob is None:
            wire.pop("buffer", None)
        else:
            wire["buffer"] = self._buffer(tensor._blob)
        if tensor._companions and (details := details_of(wire)):
            fields = (details.fields or {}) | {name: indices[t] for name, t in tensor._companions.items()}
            wire["quantization"] = {**wire["quantization"], "details": Union(details.table, fields)}
        return stripped_table(wire) if tensor in self._model._stripped else wire

    def _operator(self, op: Op, indices: dict[Tensor, int]) -> Wire:
        inputs = [indices[value] if isinstance(value, Tensor) else -1 for value in op.inputs]
        if isinstance(op, Composite):
            wire = {**(op._wire or {}), "builtin_options_2": composite_options(op, self._subgraphs[op.body._identity])}
            version = op.version
        elif op._wire is None:
            options = options_of(op)
            wire = {} if options is None else {"builtin_options": options}
            version = max(op.version, required_version(op))
            if isinstance(op, TransposeConv) and op.bias is None:
                inputs.pop()  # a fourth input would need a newer kernel
        else:
            wire, version = dict(op._wire), op.version
            del inputs[len(wire.get("inputs", ())) :]
            if "intermediates" in wire:
                wire["intermediates"] = [indices[tensor] for tensor in wire["intermediates"]]
        wire["opcode_index"] = self._codes.setdefault((op.kind, version), len(self._codes))
        wire["inputs"] = inputs
        wire["outputs"] = [indices[tensor] for tensor in op.outputs]
        return wire

    def _operator_code(self, kind: str, version: int) -> Wire:
        name, _, detail = kind.partition(":")
        number = self._encoder.number("BuiltinOperator", int(detail) if name == "UNKNOWN" else name)
        old = max(min(number, _PLACEHOLDER_CODE), -_PLACEHOLDER_CODE - 1)
        wire: Wire = {"deprecated_builtin_code": old, "builtin_code": number, "version": version}
        return {**wire, "custom_code": detail} if name == "CUSTOM" else wire

    def _signature(self, signature: Signature) -> Wire:
        indices = self._indices[signature.subgraph]

        def ports(side: Iterable[Port]) -> list[Wire]:
            return [{"name": name, "tensor_index": indices[tensor]} for name, tensor in side]

        return {
            **(signature.wire or {}),
            "inputs": ports(signature.inputs),
            "outputs": ports(signature.outputs),
            "signature_key": signature.key,
            "subgraph_index": signature.subgraph,
        }
