"""What the user asks for, and the interface that follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from circlefuse.ir import DType, Graph, Model, Port, Quantization, Shape, Signature, Tensor

Side: TypeAlias = Literal["input", "output"]
SIDES: tuple[Side, ...] = ("input", "output")

TO_NHWC: Shape = (0, 2, 3, 1)
TO_NCHW: Shape = (0, 3, 1, 2)


@dataclass(frozen=True)
class Request:
    """The arguments of `edit_interface`. Every name is one of the source model."""

    input_shapes: Mapping[str, Sequence[int]]
    batch: int | None
    rename: Mapping[str, str]
    cut: Mapping[Side, Sequence[str]]
    order: Mapping[Side, Sequence[str]]
    types: Mapping[Side, str | None]
    layouts: Mapping[Side, str | None]
    assume_nchw: bool


class PlannedPort(NamedTuple):
    """An input or output of the result."""

    source: int
    """The index of the source's tensor that it stands for."""
    dtype: DType
    quant: Quantization | None
    to_nhwc: bool = False
    new_name: str | None = None


@dataclass(frozen=True)
class Entry:
    """The plan for a subgraph that is called from outside: the main one, or a signature's."""

    shapes: Mapping[int, Shape]
    """The source's inputs that are pinned, by index, in the source's layout."""
    ports: Mapping[Side, Sequence[PlannedPort]]
    is_cut: bool = False


@dataclass(frozen=True)
class Plan:
    entries: Mapping[int, Entry]
    """By subgraph."""
    pins_shapes: bool
    notes: Sequence[str]


def entry_graphs(model: Model) -> dict[str | None, Graph]:
    """The subgraphs that are called from outside, by the signature's key; the main one by None."""
    return {None: model.graphs[0]} | {signature.key: model.graphs[signature.subgraph] for signature in model.signatures}


def ports_of(graph: Graph, side: Side) -> tuple[Tensor, ...]:
    return graph.inputs if side == "input" else graph.outputs


def signature_ports(signature: Signature, side: Side) -> tuple[Port, ...]:
    return signature.inputs if side == "input" else signature.outputs
