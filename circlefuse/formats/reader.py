"""From a file's bytes to a `Model`."""

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from circlefuse.collector import collector_paused
from circlefuse.errors import ModelError
from circlefuse.formats import metadata, recognize
from circlefuse.formats.calls import check_calls
from circlefuse.formats.custom_options import transpose_conv_bias
from circlefuse.formats.decoder import Decoder
from circlefuse.formats.dialect import CIRCLE, Dialect
from circlefuse.formats.memory_plan import read_offsets
from circlefuse.formats.options import typed_op
from circlefuse.formats.origin_tables import adopt_origins
from circlefuse.formats.packing import unpacked
from circlefuse.formats.tail import read_tail
from circlefuse.formats.tensors import doubt_scalars, find_spare_tensors, link_companions, read_tensor
from circlefuse.formats.wire import Numbered, Outside, Union
from circlefuse.ir import (
    FLOAT32,
    UINT8,
    Blob,
    Const,
    Decode,
    Graph,
    Metadata,
    Model,
    Op,
    Opaque,
    Origin,
    Port,
    Signature,
    Source,
    SourceOp,
    Tensor,
    TensorType,
    Wire,
)
from circlefuse.ir.check import buffer_fault, order_faults
from circlefuse.ir.sealed import assign
from circlefuse.limits import current_limits, exceeded
from circlefuse.ops import Composite, Erf, FlexErf, Linear, TransposeConvBias
from circlefuse.ops.effects import may_have_effect
from circlefuse.ops.shapes import settle_types

_is_variable = attrgetter("is_variable")

_DEEPEST_COMPOSITE = 16  # deeper ones stay opaque
_DECODERS = ("DEQUANTIZE", "DENSIFY")
_KNOWN_CUSTOM_OPS = (Erf.kind, FlexErf.kind)
_PLAIN_FIELDS = frozenset(["inputs", "builtin_options", "debug_metadata_index"])
_COMPILED_OPS = ("CUSTOM:DISPATCH_OP", "CUSTOM:ethos-u", "CUSTOM:edgetpu-custom-op")


class _Code(NamedTuple):
    kind: str
    version: int
    has_effect: bool


@collector_paused()
def read_model(source: Source) -> Model:
    dialect = recognize.dialect_of(source.blob.memory)
    return _Reader(Decoder(source.blob.memory, dialect), dialect).read(source)


class _Reader:
    def __init__(self, decoder: Decoder, dialect: Dialect) -> None:
        self._decoder = decoder
        self._dialect = dialect
        self._wire = decoder.model()
        self._codes = Numbered(map(self._code, self._wire.pop("operator_codes", ())), "operator code")
        self._blobs = Numbered(self._read_buffers(), "buffer")
        self._subgraphs = Numbered[Wire](self._wire.pop("subgraphs", ()), "subgraph")
        self._graphs: dict[int, Graph | None] = {}
        self._tensors: dict[int, Numbered[Tensor]] = {}
        self._edges: dict[int, list[tuple[int, int]]] = {}
        self._nesting = 0
        self._highest_rank = current_limits().rank
        self._pure: set[Graph] = set()
        self._ill_formed: dict[Op, Op] = {}  # the record that each of these opaque ops would have had
        self._used_blobs: set[Blob | None] = {None}
        self._reasons_to_copy = [f"it holds {what}, which is newer than circlefuse" for what in decoder.unknown]

    def read(self, source: Source) -> Model:
        wire = self._wire
        entries = [Metadata(e.get("name", ""), self._data(e.get("buffer", 0))) for e in wire.pop("metadata", ())]
        if "metadata_buffer" in wire:
            wire["metadata_buffer"] = [self._data(index) for index in wire["metadata_buffer"]]
        self._reasons_to_copy += metadata.reasons_to_copy(entries)
        self._edges = metadata.control_edges(entries)
        graphs = [graph for index in self._subgraphs if (graph := self._graph(index)) is not None]
        if not graphs:
            raise ModelError("the model has no subgraph")
        check_calls(graphs)
        signatures = list(map(self._read_signature, wire.pop("signature_defs", ())))
        for graph in graphs:
            self._restore_records(graph)
            if fault := next(order_faults(graph), None):
                self._reasons_to_copy.append(f"it is not in execution order: {fault}")
                _drop_records(graph)
            find_spare_tensors(graph)
        wire["source_codes"] = [(code.kind, code.version) for code in self._codes.values()]
        wire["unused_buffers"] = [blob for blob in self._blobs.values() if blob not in self._used_blobs]
        tail = read_tail(source.blob.memory, self._decoder.extent)
        reason = next(iter(self._reasons_to_copy), None)
        model = Model(graphs, self._dialect.format, signatures)
        model._metadata, model._tail, model._wire, model._source, model._copy_only = entries, tail, wire, source, reason
        model._offsets = read_offsets(entries, graphs)
        adopt_origins(model)
        for index, graph in enumerate(graphs):
            if pairs := self._edges.get(index):
                ops = Numbered(graph.nodes(), "op")
                graph._control_edges = [(ops[a].origin, ops[b].origin) for a, b in pairs]
        return model

    def _code(self, code: Wire) -> _Code:
        old, new = code.get("deprecated_builtin_code", 0), code.get("builtin_code", 0)
        # Circle's own ops have negative codes, so "the larger of the two" would read them as ADD.
        number = old if self._dialect is CIRCLE and old < 0 else new if new < 0 else max(old, new)
        kind = self._dialect.names("BuiltinOperator").get(number, f"UNKNOWN:{number}")
        kind = f"CUSTOM:{code.get('custom_code', '')}" if kind == "CUSTOM" else kind
        return _Code(kind, code.get("version", 1), may_have_effect(kind) and kind not in _KNOWN_CUSTOM_OPS)

    def _read_buffers(self) -> list[Blob | None]:
        blobs: list[Blob | None] = [None]  # buffer 0 means "no data", whatever it holds
        has_outside = False
        for buffer in self._wire.pop("buffers", [])[1:]:
            blob = buffer.get("data")
            if not (blob and blob.size) and buffer.get("offset", 0) > 1:
                blob, has_outside = self._decoder.blob(buffer["offset"], buffer.get("size", 0)), True
            blobs.append(blob if blob and blob.size else None)
        self._wire["has_outside_buffers"] = has_outside
        return blobs

    def _data(self, index: int) -> Blob:
        blob = self._blobs[index]
        self._used_blobs.add(blob)
        return blob or Blob(b"")

    def _graph(self, index: int) -> Graph | None:
        """Read on demand, since a composite needs its decomposition. None while it is being read."""
        if index not in self._graphs:
            self._graphs[index] = None
            self._nesting += 1
            self._graphs[index] = self._read_graph(self._subgraphs[index], index)
            self._nesting -= 1
        return self._graphs[index]

    def _composite(self, wire: Wire, inputs: Sequence[Tensor | None]) -> Composite | None:
        options = wire.get("builtin_options_2")
        if not isinstance(options, Union) or options.table != Composite.options_table or not options.fields:
            return None
        fields = options.fields
        if fields.get("composite_attributes_format") or self._nesting > _DEEPEST_COMPOSITE:
            return None
        body = self._graph(fields.get("decomposition_subgraph_index", 0))
        operands = tuple(tensor for tensor in inputs if tensor is not None and not tensor.is_variable)
        if body is None or body not in self._pure or not len(operands) == len(inputs) == len(body.inputs):
            return None
        body._decomposes = name = fields.get("name", "")
        return Composite(operands, name, body, bytes(fields.get("composite_attributes", b"")), fields.get("version", 0))

    def _read_graph(self, wire: Wire, index: int) -> Graph:
        ordered = {op for edge in self._edges.get(index, ()) for op in edge}
        if wire.get("data_format"):
            self._reasons_to_copy.append("it is stored channels-first")
        operators, input_indices = wire.pop("operators", ()), wire.pop("inputs", ())
        computed = set(input_indices).union(*[operator.get("outputs", ()) for operator in operators])
        tensors = self._tensors[index] = self._read_tensors(wire.pop("tensors", ()), computed)
        doubt_scalars(tensors.at(input_indices), tensors.values())
        output_indices = wire.pop("outputs", ())
        ports = {*input_indices, *output_indices}
        ops = [self._read_op(o, tensors, ports, index, i, i in ordered) for i, o in enumerate(operators)]
        undefined = set()
        for i, tensor in tensors.items():
            if tensor._wire and "quantization" in tensor._wire:
                link_companions(tensor, tensors)
            if not isinstance(tensor, Const):
                if i not in computed:
                    undefined.add(tensor)
                continue
            if tensor.is_packed or tensor.type.dtype.numpy is None:
                tensor._unpack = unpacked
            # Compressed and compiled models keep other things in their buffers.
            if not self._reasons_to_copy and (fault := buffer_fault(tensor)):
                raise ModelError(f"the file is damaged: {fault}")
        graph = Graph(tensors.at(input_indices), tensors.at(output_indices), ops, wire.pop("name", ""))
        graph._wire, graph._declared, graph._undefined = wire, list(tensors.values()), undefined
        # A composite of such a graph, which has external weights or is damaged, stays opaque.
        lacks_values = undefined and not undefined.isdisjoint([*graph.tensors(), *graph.outputs])
        if not (lacks_values or any(op.has_effect for op in ops)):
            self._pure.add(graph)
        return graph

    def _read_tensors(self, tables: Sequence[Wire], computed: Collection[int]) -> Numbered[Tensor]:
        blobs = self._blobs.at([table.get("buffer", 0) for table in tables])
        self._used_blobs.update(blobs)
        tensors = list(map(read_tensor, tables, blobs, map(computed.__contains__, range(len(tables)))))
        self._require_rank(tensors)
        return Numbered(tensors, "tensor")

    def _require_rank(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.type.rank > self._highest_rank:
                raise exceeded("rank", f"the tensor {tensor.name!r} is of rank {tensor.type.rank:,}")

    def _read_op(
        self,
        wire: Wire,
        tensors: Numbered[Tensor],
        ports: Collection[int],
        subgraph: int,
        position: int,
        is_ordered: bool,
    ) -> Op:
        kind, version, has_effect = self._codes[wire.pop("opcode_index", 0)]
        output_indices = wire.pop("outputs", ())
        inputs = tuple([None if i == -1 else tensors[i] for i in wire.get("inputs", ())])
        outputs = tensors.at(output_indices)
        if kind in _COMPILED_OPS:
            self._reasons_to_copy.append(f"it is already compiled ({kind.removeprefix('CUSTOM:')})")
        if not (is_plain := _PLAIN_FIELDS.issuperset(wire)):
            self._link(wire, tensors)
            # The options of a known custom op only repeat the types, and travel in `wire`.
            is_plain = kind in _KNOWN_CUSTOM_OPS or not any(wire[name] for name in wire.keys() - _PLAIN_FIELDS)
        has_effect = has_effect or is_ordered or any(map(_is_variable, filter(None, inputs + outputs)))
        op: Op | None = self._composite(wire, inputs) if kind == Composite.kind and not is_ordered else None
        if kind == TransposeConvBias.kind and not is_ordered:
            op = transpose_conv_bias(wire, inputs, outputs)
        elif is_plain and not has_effect:
            if kind in _DECODERS and _decodes(inputs, outputs) and output_indices[0] not in ports:
                op, outputs = _decoder(kind, inputs[0], outputs[0])
                tensors[output_indices[0]] = outputs[0]
            else:
                op = typed_op(kind, inputs, wire.get("builtin_options"), self._dialect)
        if op is not None:
            assign(op, outputs=outputs)
        if op is None or not (isinstance(op, Decode) or settle_types(op)):
            record, op = op, Opaque(inputs, kind, has_effect)
            assign(op, outputs=outputs)
            if record is None:
                settle_types(op)
            else:
                self._ill_formed[op] = record
        self._require_rank(outputs)  # as inferred
        if isinstance(op, Linear) and op.is_hybrid and isinstance(op.weights, Const):
            assign(op.weights, is_packed=op.weights.is_packed or op.weights.type.dtype is UINT8)  # signed, in old files
        assign(op, _wire=wire, version=version, origin=Origin((SourceOp.of(kind, outputs, subgraph, position),)))
        return op

    def _restore_records(self, graph: Graph) -> None:
        """An op may only have seemed ill-formed, by the stored shape of an input that its caller has since belied."""
        for op in graph.nodes() if self._ill_formed else ():
            if (record := self._ill_formed.get(op)) and not all(tensor.type.ranked for tensor in op.input_tensors):
                assign(record, _wire=op._wire, version=op.version, origin=op.origin)
                graph._replace([op], {record: graph.position(op)})

    def _link(self, wire: Wire, tensors: Numbered[Tensor]) -> None:
        """Turn the indices and offsets that an operator holds into what they stand for."""
        if "intermediates" in wire:
            wire["intermediates"] = tensors.at(wire["intermediates"])
        offset = wire.pop("large_custom_options_offset", 0)
        if offset > 1:
            wire["large_custom_options_offset"] = Outside(
                self._decoder.blob(offset, wire.get("large_custom_options_size", 0))
            )

    def _read_signature(self, wire: Wire) -> Signature:
        index = wire.pop("subgraph_index", 0)
        graph, tensors = self._graph(index), self._tensors[index]
        assert graph is not None
        inputs, outputs = (
            tuple(Port(port.get("name", ""), tensors[port.get("tensor_index", 0)]) for port in wire.pop(side, ()))
            for side in ("inputs", "outputs")
        )
        read = [*(port for port in inputs if port.tensor not in graph.inputs), *outputs]
        assign(graph, exposed=graph.exposed.union(port.tensor for port in read))
        return Signature(wire.pop("signature_key", ""), index, inputs, outputs, wire)


def _drop_records(graph: Graph) -> None:
    """An op that was checked before its operand's type was settled may be ill-formed after all."""
    for op in graph.nodes():
        if not isinstance(op, Opaque | Decode | Composite):
            opaque = Opaque(op.inputs, op.kind, op.has_effect)
            assign(opaque, outputs=op.outputs, _wire=op._wire, version=op.version, origin=op.origin)
            graph._replace([op], {opaque: graph.position(op)})


def _decodes(inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> bool:
    return len(inputs) == len(outputs) == 1 and isinstance(inputs[0], Const)


def _decoder(kind: str, stored: Tensor | None, output: Tensor) -> tuple[Op, tuple[Tensor]]:
    assert isinstance(stored, Const)
    type = TensorType(stored.type.shape, FLOAT32) if kind == "DEQUANTIZE" else stored.type
    decoded = Const.in_blob(type, None, output.name, output._wire)
    assign(decoded, source=stored)
    op = Decode(stored)
    assign(op, kind=kind)
    return op, (decoded,)
