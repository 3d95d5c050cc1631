"""Common subexpressions."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from circlefuse.ir import Blob, Const, Graph, Op, Opaque, Tensor, Value, require
from circlefuse.ops import Add, Mul, Reshape
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rewrite.match import is_rewritable

_HASHED_BYTES = 1024
_NO_MEANING = ("inputs", "debug_metadata_index")


def _shares_its_operands(op: Op, graph: Graph) -> bool:
    for tensor in op.input_tensors:  # noqa: SIM110 - `all` takes twice as long, and this is asked of every op
        if not isinstance(tensor, Const) and len(graph.users(tensor)) == 1:
            return False
    return True


@rule(exact=True, activation=True, when=_shares_its_operands)
def merge_duplicates(op: Op, m: Match) -> Replacement:
    """f(x), f(x)  ⇒  f(x) once

    Constants with the same contents count as the same operand.
    """
    computed = [tensor for tensor in op.input_tensors if not isinstance(tensor, Const)]
    numbering = _NUMBERINGS.get(m.graph) or _NUMBERINGS.setdefault(m.graph, _Numbering())
    if computed:
        numbering.enter_readers(computed[0], m.graph)
    kept, *duplicates = sorted(numbering.twins_led_by(op, m.graph), key=m.graph.position)
    if isinstance(op, Reshape) and kept.outputs[0] in m.graph.exposed:
        # Two model outputs stay two tensors, and a RESHAPE is the cheapest way to have that.
        duplicates = [duplicate for duplicate in duplicates if duplicate.outputs[0] not in m.graph.exposed]
    require(duplicates)
    m.seen_through.append(kept)
    return {old: new for duplicate in duplicates for old, new in zip(duplicate.outputs, kept.outputs, strict=True)}


class _Numbering:
    """Ops by what they compute, which spares each a search among its siblings.

    Ops never change, so an entry is right for as long as its op is in the graph.
    """

    def __init__(self) -> None:
        self._by_signature: dict[Hashable, list[Op]] = {}
        self._twins: dict[Op, list[Op]] = {}
        self._searched: set[Tensor] = set()

    def enter_readers(self, tensor: Tensor, graph: Graph) -> None:
        """Once is enough: a later reader enters when it has its turn."""
        if tensor not in self._searched:
            self._searched.add(tensor)
            for reader in graph.users(tensor):
                if reader.outputs and is_rewritable(reader):
                    self._enter(reader)

    def twins_led_by(self, op: Op, graph: Graph) -> list[Op]:
        """The ops that compute what `op` does. Only the last to enter gets them, so that they merge all at once."""
        twins = self._enter(op)
        while twins[-1] not in graph:
            twins.pop()
        require(twins[-1] is op)
        return [twin for twin in twins if twin in graph]

    def _enter(self, op: Op) -> list[Op]:
        if op not in self._twins:
            twins = self._twins[op] = self._by_signature.setdefault(_signature(op), [])
            twins.append(op)
        return self._twins[op]


_NUMBERINGS: WeakKeyDictionary[Graph, _Numbering] = WeakKeyDictionary()


def _signature(op: Op) -> Hashable:
    operands = tuple(map(_identity, op.inputs))
    is_commutative = isinstance(op, Add | Mul) and op.type.quant is None  # MAXIMUM is not, given a NaN
    options: Hashable = op.options
    if isinstance(op, Opaque):
        options = repr([item for item in (op.wire or {}).items() if item[0] not in _NO_MEANING])
    results = tuple((type.dtype, type.quant) for type in op.types)
    return op.kind, frozenset(operands) if is_commutative else operands, options, results


def _identity(value: Value | None) -> Hashable:
    if not isinstance(value, Const) or value.is_packed:
        return value
    if value.source is not None:
        return value.type, _identity(value.source)
    return value.type, value.blob and _Contents(value.blob)


class _Contents:
    """Bytes as a key. Large weights are read only if they begin alike."""

    __slots__ = ("_blob",)

    def __init__(self, blob: Blob) -> None:
        self._blob = blob

    def __hash__(self) -> int:
        return hash(bytes(self._blob.view()[:_HASHED_BYTES]))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Contents) or self._blob.size != other._blob.size:
            return False
        return self._blob is other._blob or all(map(bytes.__eq__, self._blob.chunks(), other._blob.chunks()))
