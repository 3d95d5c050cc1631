"""A patch is a complete edit, worked out before the graph changes."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from circlefuse.ir import INT32, Const, DType, Graph, Op, Opaque, Origin, Tensor, Value
from circlefuse.ir.graph import Position
from circlefuse.ir.sealed import assign
from circlefuse.ops import Linear
from circlefuse.ops.versions import required_version, stored_version
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rewrite.rule import Tag


@dataclass(eq=False, slots=True)
class Patch:
    rule: str
    subgraph: int
    root: Op
    matched: list[Op]
    """The ops that the rule looked at, in execution order. Some may stay for other readers."""
    old: list[Op]
    """The ops that go."""
    new: dict[Op, Position]
    results: dict[Tensor, Tensor]
    """For each tensor that the rest of the graph needs, the one that holds its value afterwards."""
    rewired: dict[Op, Op]
    """Neighbours that stay as they are, but for naming other tensors."""
    eliminated: list[Origin]
    """The origins of the old ops that no new op carries on."""
    exact: bool
    only_reweights: bool = False
    """All that it puts in is a layer that it takes out, with other numbers in its weights and bias."""
    tags: Tag = Tag.NONE
    """Those of its rule."""
    forced: bool = False
    """The model does not run on its target without it, so the file's size and other runtimes have no say."""
    requantizes: bool = False
    """It is not exact, and what it changes is quantized, here or further on."""
    callees: Sequence[Graph] = ()
    """If its root calls subgraphs, all but the main one, so that its two sides can run by themselves."""
    offsets: Mapping[Tensor, int] = field(default_factory=dict)
    """A memory plan, which holds if no patch follows."""
    refinement: "Patch | None" = None
    """Follows it, and gives the tensors after it the shapes that it has made known."""
    leaving: tuple[Op, ...] = field(init=False)
    """The ops that it takes out, old or to be rewired."""
    entering: tuple[Op, ...] = field(init=False)
    """The ops that it puts in, new or rewired."""

    def __post_init__(self) -> None:
        self.leaving, self.entering = (*self.old, *self.rewired), (*self.new, *self.rewired.values())

    def touched(self) -> Collection[Tensor]:
        """What the old ops and those that it puts in read or write."""
        return {tensor: None for op in (*self.old, *self.entering) for tensor in op.input_tensors + op.outputs}

    def apply(self, graph: Graph) -> None:
        graph._replace(self.leaving, self.placed(graph))
        if self.refinement is not None:
            self.refinement.apply(graph)

    def added(self) -> list[Op]:
        """The new and the rewired ops, as the graph holds them afterwards."""
        refined = () if self.refinement is None else self.refinement.rewired
        return [self.successor(op) for op in (*self.new, *self.rewired, *refined)]

    def successor(self, op: Op) -> Op:
        """The op that stands for `op` afterwards, which differs at most in the tensors that it names."""
        op = self.rewired.get(op, op)
        return op if self.refinement is None else self.refinement.successor(op)

    def placed(self, graph: Graph) -> dict[Op, Position]:
        """The entering ops, each with its position."""
        if not self.rewired:
            return self.new
        return self.new | {after: graph.position(before) for before, after in self.rewired.items()}


def settle_wires(new: Collection[Op], replaced: Iterable[Op]) -> None:
    """New ops keep the versions of those that they replace, unless their element types or ranks need another.

    They keep a file's options only where nothing else has them.
    """
    by_kind: dict[str, dict[Hashable, int]] = {op.kind: {} for op in new}
    for op in replaced:
        if (versions := by_kind.get(op.kind)) is not None:
            traits = _versioned_traits(op)
            versions[traits] = max(op.version, versions.get(traits, 0))
    for op in new:
        if versions := by_kind[op.kind]:
            inherited = versions.get(_versioned_traits(op))
            assign(op, version=required_version(op) if inherited is None else max(op.version, inherited))
        if not (isinstance(op, Opaque) or op.kind.startswith("CUSTOM:")) and is_rewritable(op):
            op._wire = None  # its options are in its record, or follow from its shapes


def _versioned_traits(op: Op) -> tuple[frozenset[DType], bool]:
    """Its element types without int32, which a bias or a shape may bring along, and whether a rank is above 4."""
    dtypes, is_high = set(), False
    for tensor in op.input_tensors:
        dtypes.add(tensor.type.dtype)
        is_high |= tensor.type.rank > 4
    return frozenset(dtypes - {INT32}), is_high


def is_reweighted(new: Op, old: Op) -> bool:
    """Whether two layers differ only in the numbers of their constants, which no back end chooses a kernel by."""
    if not isinstance(new, Linear) or type(new) is not type(old):
        return False
    is_same_form = (new.options, new.types, stored_version(new)) == (old.options, old.types, stored_version(old))
    return is_same_form and all(map(_is_stored_alike, new.inputs, old.inputs))


def _is_stored_alike(a: Value | None, b: Value | None) -> bool:
    if a is b or not (isinstance(a, Const) and isinstance(b, Const)):
        return a is b
    return a.type.is_real and (a.type, a.source, a.is_packed) == (b.type, b.source, b.is_packed)
