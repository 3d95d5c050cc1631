"""Ops that ML Drift gets right one by one, and wrong together."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from circlefuse.analysis.folded_pairs import (
    Edges,
    differs_from_own_padding,
    only_user,
    widens,
    widens_a_layer,
    writes_infinity,
)
from circlefuse.ir import Op, Tensor
from circlefuse.ops import Binary, Concatenation, Pack, Pad, PadV2, Reshape, Split, SplitV, Unary, Unpack

_Join: TypeAlias = Concatenation | Pack
_Cut: TypeAlias = Split | SplitV | Unpack

_LONGEST_CHAIN = 16


class Pair(NamedTuple):
    count_among: Callable[[Sequence[Op], Edges], int]
    """How many such pairs these ops are part of."""
    mistake: str


def may_pair(op: Op) -> bool:
    """Each faulty pair holds such an op."""
    return isinstance(op, (Pad, PadV2, _Cut)) or widens(op)


def _folded_pads(ops: Sequence[Op], graph: Edges) -> int:
    """How many pads, among these ops and those before them, ML Drift would get wrong with their readers."""
    pads = {pad for op in ops for pad in (op, *map(graph.producer, op.input_tensors)) if isinstance(pad, Pad | PadV2)}
    readers = ((pad, graph.users(pad.outputs[0])) for pad in pads)
    return sum(
        writes_infinity(pad, users) or (len(users) == 1 and differs_from_own_padding(pad, next(iter(users)), graph))
        for pad, users in readers
    )


def _rejoins(ops: Sequence[Op], graph: Edges) -> int:
    """How many joins, among these ops and the readers of these splits, put one split's parts together otherwise."""
    readers = (user for op in ops if isinstance(op, _Cut) for part in op.outputs for user in graph.users(part))
    return sum(_rearranges_split(op, graph) for op in {*ops, *readers} if isinstance(op, _Join))


def _rearranges_split(join: _Join, graph: Edges) -> bool:
    cut, *others = {graph.producer(part) for part in join.input_tensors}
    if others or not isinstance(cut, _Cut) or len(set(join.parts)) < max(len(join.parts), 2):
        return False
    return (join.parts, join.joined_axis, join.type.shape) != (cut.outputs, cut.cut_axis, cut.x.type.shape)


def _early_reads(ops: Sequence[Op], graph: Edges) -> int:
    """How many splits, among these ops and those that they come after, have a part read before it is written."""
    cuts = {op for op in ops if isinstance(op, _Cut)}
    for _ in range(_LONGEST_CHAIN):
        ops = list({source: None for op in ops if _is_linked(op) for source in _sources(op, graph)})
        cuts.update(op for op in ops if isinstance(op, _Cut))
    return sum(_is_read_early(cut, graph) for cut in cuts)


def _is_read_early(cut: Op, graph: Edges) -> bool:
    """The elementwise ops after its first part go into its own kernel, which cannot read the other parts.

    That shader does not compile, and the outputs stay zero.
    """
    tensor, *others = cut.outputs
    if tensor.type.quant:  # each part is then rounded by an op of its own
        return False
    for _ in range(_LONGEST_CHAIN):
        if (op := _linked_reader(tensor, graph) or _meeting_of_branches(tensor, graph)) is None:
            break
        if any(operand in others for operand in op.input_tensors):
            return True
        tensor = op.outputs[0]
    return False


def _linked_reader(tensor: Tensor, graph: Edges) -> Op | None:
    reader = only_user(tensor, graph)
    return reader if reader and _is_linked(reader) else None


def _meeting_of_branches(fork: Tensor, graph: Edges) -> Op | None:
    """Elementwise branches that meet again count as one op, as in x/2·(1 + tanh x). Not if one is x itself."""
    readers = graph.users(fork)
    if not all(_is_linked(op) and set(op.computed_tensors) == {fork} for op in readers):
        return None
    ends = {op.outputs[0] for op in readers}
    for _ in range(_LONGEST_CHAIN):
        following = {end: _linked_reader(end, graph) for end in ends}
        ready = (op for op in following.values() if op and all(following.get(x) is op for x in op.computed_tensors))
        if (op := next(ready, None)) is None:
            break
        ends = ends.difference(op.computed_tensors) | {op.outputs[0]}
        if len(ends) == 1:
            return op
    return None


def _is_linked(op: Op) -> bool:
    return isinstance(op, Unary | Binary) or (isinstance(op, Reshape) and op.x.type == op.type)


def _sources(op: Op, graph: Edges) -> list[Op]:
    return list(filter(None, map(graph.producer, op.input_tensors)))


def _widenings(ops: Sequence[Op], graph: Edges) -> int:
    return sum(widens_a_layer(op, graph) for op in ops)


WIDENING = Pair(_widenings, "lose the channels that a constant adds")
PAIRS = (
    Pair(_rejoins, "take the joined parts of a split for the whole"),
    Pair(_early_reads, "read a part of a split before it is written"),
    Pair(_folded_pads, "lose the value of a pad"),
    WIDENING,
)
