"""Common subexpressions."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from circlefuse.ir import Blob, Const, Graph, Op, Opaque, Value, require
from circlefuse.ops import Add, Maximum, Minimum, Mul, Reshape
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rewrite.match import is_rewritable

_HASHED_BYTES = 1024
_NO_MEANING = ("inputs", "debug_metadata_index")

_FIRST_SEEN: WeakKeyDictionary[Graph, dict[Hashable, Op]] = WeakKeyDictionary()
"""Value numbering, which spares each op a search among its siblings.

Ops never change, so an entry is right for as long as its op is in the graph.
"""


@rule(exact=True, activation=True)
def merge_duplicates(op: Op, m: Match) -> Replacement:
    """f(x), f(x)  ⇒  f(x) once

    Constants with the same contents count as the same operand.
    """
    computed = [tensor for tensor in op.input_tensors if not isinstance(tensor, Const)]
    for tensor in computed:
        require(len(m.readers(tensor)) > 1)
    seen = _FIRST_SEEN.setdefault(m.graph, {})
    if computed:  # it may have been the only reader when it had its turn
        first = next(iter(m.readers(computed[0])))
        if first is not op and first.kind == op.kind and is_rewritable(first):
            _twin(first, seen, m.graph)
    twin = _twin(op, seen, m.graph)
    require(twin is not op)
    kept, duplicate = sorted((op, twin), key=m.graph.position)
    # Two model outputs stay two tensors, and a RESHAPE is the cheapest way to have that.
    require(not isinstance(op, Reshape) or not m.graph.exposed.issuperset((*op.outputs, *twin.outputs)))
    m.seen_through.append(kept)
    return dict(zip(duplicate.outputs, kept.outputs, strict=True))


def _twin(op: Op, seen: dict[Hashable, Op], graph: Graph) -> Op:
    key = _signature(op)
    twin = seen.get(key)
    if twin is None or twin not in graph:
        twin = seen[key] = op
    return twin


def _signature(op: Op) -> Hashable:
    operands = tuple(map(_identity, op.inputs))
    is_commutative = isinstance(op, Add | Mul | Maximum | Minimum) and op.type.quant is None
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
