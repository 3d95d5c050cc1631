"""Making a plan come true: pin, cut, change the layout, simplify, change types, name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from circlefuse.edit import element_types, layouts
from circlefuse.edit.boundary import Boundary
from circlefuse.edit.cutting import cut
from circlefuse.edit.pinning import pin_shapes
from circlefuse.edit.plan import SIDES, TO_NHWC, Entry, Plan, PlannedPort, Side, ports_of, signature_ports
from circlefuse.formats import finished, port_metadata
from circlefuse.formats.declarations import declare_name, stored_shape
from circlefuse.ir import Const, Graph, Model, Port, Tensor, require
from circlefuse.passes.pipeline import SIMPLIFYING
from circlefuse.rewrite import Journal, Patch, Pipeline, Settings, rewrite
from circlefuse.rewrite.gates import gate_of
from circlefuse.runtimes.worker import Worker
from circlefuse.targets import target_named


class Applied(NamedTuple):
    model: Model
    journal: Journal
    """Of the simplifying rules."""
    notes: list[str]


def apply_plan(draft: Model, plan: Plan, worker: Worker) -> Applied:
    """`draft` is a fresh reading of the source. Its tensors are changed, so nothing else may use it."""
    model, journal = draft._copy(), Journal()
    footprint = _footprint(model)
    names = {index: [tensor.name for tensor in model.graphs[index]._declared] for index in plan.entries}
    sides = [_metadata_side(model.graphs[0], side, plan.entries[0].ports[side]) for side in SIDES]
    notes = [note for index in plan.entries for note in _mend_signatures(Boundary(model, index))]
    if plan.pins_shapes:
        pin_shapes(model, _pinned(model, plan), worker)
    notes += [note for index, entry in plan.entries.items() for note in _arrange(model, index, entry)]
    for index, entry in plan.entries.items():
        _change_layouts(Boundary(model, index), entry)
    if plan.pins_shapes or any(port.to_nhwc for e in plan.entries.values() for ps in e.ports.values() for port in ps):
        model, journal = rewrite(
            model, Settings(_simplifying(), target_named("portable"), gates=[gate_of(_keeps_numbers)])
        )
    if plan.pins_shapes and journal.patches and _dynamic_results(model):
        # What has folded, such as the known part of a partly dynamic shape, may settle more.
        pin_shapes(model, {index: {} for index in plan.entries}, worker)
    if plan.pins_shapes and (dynamic := _dynamic_results(model)):
        more = f", and so are those of {len(dynamic) - 1:,} more" if dynamic[1:] else ""
        notes.append(f"The shape of {dynamic[0].name!r} is still dynamic ({dynamic[0].type}){more}.")
    for index, entry in plan.entries.items():
        _change_types(Boundary(model, index), entry)
        _name_ports(Boundary(model, index), entry, names[index])
    if journal.changed or plan.entries[0].is_cut or _footprint(model) != footprint:
        model, dropped = finished(model)
        notes += dropped
    return Applied(model, journal, [*notes, *port_metadata.follow_ports(model, *sides)])


def _footprint(model: Model) -> list[object]:
    """What a memory plan in the metadata depends on."""
    return [(op, *map(stored_shape, (*op.input_tensors, *op.outputs))) for op in model.ops()]


def _dynamic_results(model: Model) -> list[Tensor]:
    return [t for op in model.ops() for t in op.outputs if not t.type.is_static and t.type.dtype.name != "RESOURCE"]


def _simplifying() -> Pipeline:
    return Pipeline(SIMPLIFYING)


def _keeps_numbers(patch: Patch) -> None:
    """Rewrites that round differently are left to `optimize`."""
    require(patch.exact or all(isinstance(result, Const) for result in patch.results.values()))


def _pinned(model: Model, plan: Plan) -> dict[int, Mapping[Tensor, tuple[int, ...]]]:
    return {
        index: {model.graphs[index]._declared[tensor]: shape for tensor, shape in entry.shapes.items()}
        for index, entry in plan.entries.items()
    }


def _mend_signatures(boundary: Boundary) -> Iterator[str]:
    """A tool that renumbers tensors may leave a signature's output on an inner one, which LiteRT cannot return."""
    for signature in boundary.signatures:
        stray = [port for port in signature.outputs if port.tensor not in boundary.graph.outputs]
        unnamed = set(boundary.graph.outputs).difference(port.tensor for port in signature.outputs)
        if len(stray) == len(unnamed) == 1:
            mended = Port(stray[0].name, unnamed.pop())
            boundary.set_signature_ports(signature, "output", [mended if p in stray else p for p in signature.outputs])
            yield (
                f"The signature {signature.key!r} gave the inner tensor {stray[0].tensor.name!r} as {mended.name!r}. "
                f"It now gives the output {mended.tensor.name!r}."
            )


def _arrange(model: Model, index: int, entry: Entry) -> list[str]:
    """Give a subgraph the planned tensors as its ports, in order. Its signatures list them likewise."""
    boundary, notes = Boundary(model, index), []
    graph = boundary.graph
    before = {side: ports_of(graph, side) for side in SIDES}
    after = {side: tuple(graph._declared[port.source] for port in entry.ports[side]) for side in SIDES}
    if entry.is_cut:
        cut(model, after["input"], after["output"])
    for side in SIDES:
        if after[side] == before[side] and not entry.is_cut:
            continue
        boundary.set_ports(side, after[side])
        for signature in boundary.signatures:
            old = signature_ports(signature, side)
            ports = [port for tensor in dict.fromkeys(after[side]) for port in old if port.tensor is tensor]
            others = [port for port in old if port not in ports]
            if entry.is_cut:
                notes += [f"Dropped the {side} {port.name!r} of the signature {signature.key!r}." for port in others]
                ports, others = _with_new_ports(ports, after[side], graph), []
            boundary.set_signature_ports(signature, side, [*ports, *others])
    return notes


def _with_new_ports(ports: Sequence[Port], tensors: Sequence[Tensor], graph: Graph) -> list[Port]:
    taken, completed = {port.name for port in ports}, []
    for tensor in dict.fromkeys(tensors):
        name = (
            tensor.name
            if tensor.name and tensor.name not in taken
            else f"{tensor.name}#{graph._declared.index(tensor)}"
        )
        completed += [port for port in ports if port.tensor is tensor] or [Port(name, tensor)]
        taken.add(completed[-1].name)
    return completed


def _planned(boundary: Boundary, entry: Entry, side: Side) -> dict[Tensor, PlannedPort]:
    """A tensor that is listed twice is changed once."""
    return dict(zip(ports_of(boundary.graph, side), entry.ports[side], strict=True))


def _change_layouts(boundary: Boundary, entry: Entry) -> None:
    for side in SIDES:
        for tensor, port in _planned(boundary, entry, side).items():
            if port.to_nhwc:
                layouts.make_nhwc(boundary, side, tensor)


def _change_types(boundary: Boundary, entry: Entry) -> None:
    for side, convert in zip(SIDES, (element_types.convert_input, element_types.convert_output), strict=True):
        for tensor, port in _planned(boundary, entry, side).items():
            if port.dtype is not tensor.type.dtype:
                convert(boundary, tensor, replace(tensor.type, dtype=port.dtype, quant=port.quant))


def _name_ports(boundary: Boundary, entry: Entry, source_names: Sequence[str]) -> None:
    """A port has its source's name or the new one. An inner tensor of that name gives way."""
    graph, given = boundary.graph, set()
    for side in SIDES:
        planned = _planned(boundary, entry, side)
        for tensor, port in planned.items():
            name = port.new_name or source_names[port.source]
            if tensor.name != name or tensor._wire is None:
                declare_name(tensor, name)
                given.add(name)
        new_names = {tensor: port.new_name for tensor, port in planned.items()}
        for signature in boundary.signatures:
            ports = signature_ports(signature, side)
            boundary.set_signature_ports(signature, side, [Port(new_names.get(t) or name, t) for name, t in ports])
    taken = {tensor.name for tensor in graph._declared} | given
    for tensor in graph._declared:
        if tensor.name in given and tensor.name and tensor not in (*graph.inputs, *graph.outputs):
            name = tensor.name
            while name in taken:
                name += "/inner"
            declare_name(tensor, name)
            taken.add(name)


def _metadata_side(graph: Graph, side: Side, planned: Sequence[PlannedPort]) -> port_metadata.Side:
    before: list[Tensor | None] = list(ports_of(graph, side))
    changes = []
    for port in planned:
        tensor = graph._declared[port.source]
        position = before.index(tensor) if tensor in before else None
        if position is not None:
            before[position] = None  # a tensor that is listed twice has two descriptions
        permutation, is_retyped = TO_NHWC if port.to_nhwc else None, port.dtype is not tensor.type.dtype
        changes.append(port_metadata.PortChange(position, port.new_name or tensor.name, permutation, is_retyped))
    return port_metadata.Side([tensor.name for tensor in ports_of(graph, side)], changes)
