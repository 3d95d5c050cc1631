"""From a rule's replacement to a patch."""

from collections.abc import Iterable, Mapping

from circlefuse.ir import Const, Decline, Op, Tensor, Value, require
from circlefuse.ir.build import Placer, as_result, expressions
from circlefuse.ir.graph import Position
from circlefuse.ir.sealed import assign
from circlefuse.ir.types import may_be_equal
from circlefuse.ops import Movement, reshape
from circlefuse.rewrite.match import Match, is_rewritable
from circlefuse.rewrite.origins import Credits
from circlefuse.rewrite.patch import Patch, is_reweighted, settle_wires
from circlefuse.rewrite.storage import store_literals


def make_patch(rule: str, subgraph: int, step: int, m: Match, results: Mapping[Tensor, Value]) -> Patch:
    """Declines if the replacement cannot stand in for what it replaces."""
    return _Patcher(m, results).patch(rule, subgraph, step)


class _Patcher:
    def __init__(self, m: Match, results: Mapping[Tensor, Value]) -> None:
        graph = self._graph = m.graph
        self._match = m
        self._owners = {tensor: _replaceable_producer(tensor, m) for tensor in results}
        self._results = results
        self._matched = sorted({*self._owners.values(), *m.absorbed, *m.seen_through}, key=graph.position)
        self._placer = Placer(graph.producer)
        self._new: dict[Op, Position] = {}
        self._claimed: set[Tensor] = set()
        self._renames: dict[Tensor, Tensor] = {}

    def patch(self, rule: str, subgraph: int, step: int) -> Patch:
        needed = {tensor: self._claim(tensor, value) for tensor, value in self._needed_results().items()}
        self._place(needed)
        results = {}
        for tensor, value in needed.items():
            results[tensor] = self._placer.tensor(value)
            self._redirect(tensor, results[tensor])
        old = self._dying(results.values())
        self._require_absorbed(old)
        settle_wires(self._new, {*self._matched, *old})
        root, exact = self._match.root, self._match.exact
        credits = Credits(self._new, self._matched, old, is_region=len(self._results) > 1)
        eliminated = credits.assign(rule, step, root)
        if renames := self._settle_names(credits):
            self._new = {op._renamed(renames): position for op, position in self._new.items()}
            self._renames = {old: renames.get(new, new) for old, new in self._renames.items()} | renames
            results = {old: renames.get(new, new) for old, new in results.items()}
        rewired = self._rewired(old)
        patch = Patch(rule, subgraph, root, self._matched, list(old), self._new, results, rewired, eliminated, exact)
        if len(self._new) == 1 and not rewired:
            patch.only_reweights = any(op in old and is_reweighted(new, op) for new, op in credits.predecessors.items())
        return patch

    def _needed_results(self) -> Mapping[Tensor, Value]:
        """Of several results, those read only by ops that go too are not built."""
        if len(self._results) == 1:
            return self._results
        graph, going = self._graph, {*self._owners.values(), *self._match.absorbed}
        return {t: v for t, v in self._results.items() if t in graph.exposed or not going.issuperset(graph.users(t))}

    def _claim(self, tensor: Tensor, value: Value) -> Value:
        """A new op takes over the old tensor, with its name, quantization and signature entries."""
        result = as_result(value)
        is_free = result is not None and result not in self._placer.claims
        want, got = tensor.type, value.type
        if want.dtype is not got.dtype or (want.ranked and got.ranked and not may_be_equal(want.shape, got.shape)):
            raise Decline(f"the result would be {got}, not {want}")
        if not is_free or (result is not None and isinstance(result[0], Movement)):
            require(want.quant == got.quant, f"{tensor.name} is quantized differently from its source")
        if not is_free and tensor in self._graph.exposed and not self._can_rename(value):
            require(want.ranked or got.ranked)
            # Two outputs, or an input and an output, stay distinct.
            value = reshape(value, (want if want.ranked else got).shape)
            result, is_free = as_result(value), True
        if is_free and result is not None:
            self._placer.claims[result] = tensor
            self._claimed.add(tensor)
        return value

    def _can_rename(self, value: Value) -> bool:
        """Whether the op that writes `value` can write a graph output instead."""
        if not isinstance(value, Tensor) or isinstance(value, Const) or len(self._results) > 1:
            return False
        return value not in self._graph.exposed and not value.is_variable and self._graph.producer(value) is not None

    def _place(self, needed: Mapping[Tensor, Value]) -> None:
        """Each new op stands where the first result that uses it stood, so no cycle can form."""
        graph, placer, owners = self._graph, self._placer, self._owners
        tensors, live = list(self._results), None
        if len(tensors) > 1:
            tensors.sort(key=lambda tensor: graph.position(owners[tensor]))
            live = set(expressions([*needed.values(), *self._match._effects]))
        seen: set[Op] = set()
        by_owner: dict[Op, list[Op]] = {}
        for tensor in tensors:
            value = needed.get(tensor, self._results[tensor])
            ops = by_owner.setdefault(owners[tensor], [])
            for op in expressions([*self._match.order, value], seen):
                if live is None or op in live:
                    ops += placer.place(op, f"{tensor.name}/{op.kind.lower()}", store_literals)
            if isinstance(value, Const) and tensor in needed:
                ops += placer.decoders(value, tensor.name)
        for op in expressions(self._match._effects, seen):
            root = self._match.root
            by_owner[root] += placer.place(op, f"{root.name}/{op.kind.lower()}", store_literals)
        written: set[Tensor] = set()
        for owner, ops in by_owner.items():
            at = graph.position(owner)
            for index, op in enumerate(ops):
                self._new[op] = at if len(ops) == 1 else (*at, index)
                written.update(op.outputs)
        for op, position in self._new.items():
            for tensor in op.input_tensors:
                if tensor in written:
                    require(tensor not in op.outputs)
                elif not (op.has_effect and self._owns_variable(tensor)):
                    self._require_available(tensor, position)

    def _owns_variable(self, tensor: Tensor) -> bool:
        """Whether it is a variable of the root, or a new one."""
        return tensor.is_variable and (tensor in self._match.root.inputs or not self._graph.users(tensor))

    def _require_available(self, tensor: Tensor, position: Position) -> None:
        if tensor.is_variable:
            raise Decline(f"{tensor.name} is a variable")
        if tensor in self._results:
            raise Decline
        producer = self._graph.producer(tensor)
        if producer is not None and self._graph.position(producer) >= position:
            raise Decline(f"{tensor.name} is computed too late")

    def _redirect(self, tensor: Tensor, result: Tensor) -> None:
        if result is tensor:
            require(tensor in self._claimed)  # else the rule gave back what it was given
        elif tensor in self._graph.exposed:
            self._renames[result] = tensor
        else:
            if result not in self._claimed and (self._graph.producer(result) is not None or result.is_variable):
                self._require_available(result, self._graph.position(self._owners[tensor]))
            self._renames[tensor] = result

    def _dying(self, results: Iterable[Tensor]) -> dict[Op, None]:
        """The replaced ops, and all that only they needed."""
        graph = self._graph
        kept = set(results)
        for op in self._new:
            kept.update(op.input_tensors)
        kept.difference_update(self._results)
        owners = dict.fromkeys(self._owners.values())
        old, pending = dict(owners), list(owners)
        gone_readers: dict[Tensor, int] = {}

        def is_unread(tensor: Tensor) -> bool:
            is_needed = tensor in kept or tensor in graph.exposed
            return not is_needed and gone_readers.get(tensor, 0) == len(graph.users(tensor))

        while pending:
            for tensor in dict.fromkeys(filter(graph.producer, pending.pop().input_tensors)):
                gone_readers[tensor] = gone_readers.get(tensor, 0) + 1
                producer = graph.producer(tensor) if is_unread(tensor) else None
                if producer is None or producer in old or producer.has_effect:
                    continue
                if len(producer.outputs) == 1 or all(map(is_unread, producer.outputs)):
                    old[producer] = None
                    pending.append(producer)
        for owner in owners:
            require(len(owner.outputs) == 1 or all(t in self._results or is_unread(t) for t in owner.outputs))
        return old

    def _require_absorbed(self, old: Mapping[Op, None]) -> None:
        for op in self._match.absorbed:
            if op not in old:
                is_output = not self._graph.exposed.isdisjoint(op.outputs)
                require(False, f"{op.name} {'is a model output' if is_output else 'has another reader'}")

    def _rewired(self, old: Mapping[Op, None]) -> dict[Op, Op]:
        graph, renames = self._graph, self._renames
        if not renames:
            return {}
        neighbours = {op: None for t in renames for op in (*graph.users(t), graph.producer(t)) if op and op not in old}
        return {op: op._renamed(renames) for op in neighbours}

    def _settle_names(self, credits: Credits) -> dict[Tensor, Tensor]:
        """An op is known by the name of its result, so one that was only moved keeps that name, and no other takes it.

        New tensors are simply named. Returns what replaces old tensors that would give their ops a wrong name.
        """
        renames = {}
        moved = set(credits.predecessors.values())
        for op in self._new:
            before = credits.predecessors.get(op)
            own = before.outputs if before and len(before.outputs) == len(op.outputs) else ()
            for index, tensor in enumerate(op.outputs):
                if (owner := self._owners.get(tensor)) is None:
                    if own and not isinstance(tensor, Const):
                        assign(tensor, name=own[index].name)
                elif not (credits.includes(op, owner) or tensor in self._graph.exposed) and (own or owner in moved):
                    renames[tensor] = tensor._renamed(own[index].name if own else f"{tensor.name}/{op.kind.lower()}")
        return renames


def _replaceable_producer(tensor: Tensor, m: Match) -> Op:
    op = m.graph.producer(tensor)
    if op is None or not (op is m.root or is_rewritable(op)):
        raise Decline
    return op
