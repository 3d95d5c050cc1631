"""Common subexpressions."""

from collections.abc import Hashable, Sequence

from circlefuse.ir import Blob, Const, Decode, Graph, Op, Opaque, Value, require
from circlefuse.ops import Arithmetic, Reshape
from circlefuse.rewrite import Match, Pass, Replacement, Rewriter, rule
from circlefuse.rewrite.gain import require_gain
from circlefuse.rewrite.match import is_rewritable

_HASHED_BYTES = 1024
_NO_MEANING = ("inputs", "debug_metadata_index")


@rule(exact=True, activation=True)
def merge_duplicates(kept: Op, m: Match, *, duplicates: Sequence[Op] = ()) -> Replacement:
    """f(x), f(x)  ⇒  f(x) once

    Constants with the same contents count as the same operand.
    """
    if isinstance(kept, Reshape) and kept.outputs[0] in m.graph.exposed:
        # Two model outputs stay two tensors, and a RESHAPE is the cheapest way to have that.
        duplicates = [duplicate for duplicate in duplicates if duplicate.outputs[0] not in m.graph.exposed]
    require(duplicates)
    m.take(kept, may_stay=True)
    return {old: new for duplicate in duplicates for old, new in zip(duplicate.outputs, kept.outputs, strict=True)}


class Duplicates(Pass):
    """Groups ops by what they compute, which spares each a search among its siblings. It ends as ops only go."""

    repeats = True

    def run(self, graph: Graph, rewriter: Rewriter) -> None:
        groups: dict[Hashable, dict[Op, None]] = {}
        pending = graph.nodes()
        while pending:
            grown = {}
            for op in pending:
                if op in graph and _may_repeat_another(op, graph):
                    group = groups.setdefault(_signature(op), {})
                    group[op], grown[id(group)] = None, group
            pending = []
            for group in grown.values():
                if len(ops := sorted((op for op in group if op in graph), key=graph.position)) > 1:
                    patch = rewriter.apply(self.rules, ops[0], graph, judge=require_gain, duplicates=ops[1:])
                    pending += [*patch.added(), *graph.succs(patch.successor(ops[0]))] if patch else ()


DUPLICATES = Duplicates("duplicates", (merge_duplicates,))


def _may_repeat_another(op: Op, graph: Graph) -> bool:
    for tensor in op.input_tensors:
        if not isinstance(tensor, Const) and len(graph.users(tensor)) == 1:
            return False
    return bool(op.outputs) and not isinstance(op, Decode) and is_rewritable(op)


def _signature(op: Op) -> Hashable:
    operands = tuple(map(_identity, op.inputs))
    # With a NaN, MAXIMUM and MINIMUM depend on the order; so may the rounding of a quantized kernel.
    is_commutative = op.commutative and isinstance(op, Arithmetic) and op.type.quant is None
    options: Hashable = op.options
    if isinstance(op, Opaque):
        options = repr([item for item in (op._wire or {}).items() if item[0] not in _NO_MEANING])
    results = tuple((type.dtype, type.quant) for type in op.types)
    return op.kind, frozenset(operands) if is_commutative else operands, options, results


def _identity(value: Value | None) -> Hashable:
    if not isinstance(value, Const) or value.is_packed:
        return value
    if value.source is not None:
        return value.type, _identity(value.source)
    return value.type, value._blob and _Contents(value._blob)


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
        pairs = zip(self._blob.chunks(), other._blob.chunks(), strict=True)
        return self._blob is other._blob or all(bytes(a) == bytes(b) for a, b in pairs)  # views compare slowly
