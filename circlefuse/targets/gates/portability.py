"""Gates that keep a result running wherever its source ran."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from circlefuse.ir import Decline, Model, Op
from circlefuse.ops import Composite
from circlefuse.ops.composite import OWN_PREFIX
from circlefuse.ops.versions import needed_release
from circlefuse.rewrite import Patch, Tag
from circlefuse.rewrite.gates import Gate
from circlefuse.rewrite.target import as_shown
from circlefuse.targets.backend import Backend
from circlefuse.targets.gpu_backends import constant_operands
from circlefuse.targets.profile import Limit, Profile, objection

NOT_PORTABLE = "it is not portable"
"""How the reasons of these gates begin."""

_OLDEST_RELEASE = (2, 5)


class WrongNumbersGate(Gate):
    """No delegate may miscompute more of the new ops than of the old ones, whatever the rest of the source holds."""

    judges_forms = True

    def __init__(self, model: Model, backends: Sequence[Backend]) -> None:
        super().__init__(model)
        self._backends = backends

    def check(self, patch: Patch) -> None:
        new = _added(patch)
        for backend in self._backends:
            if _beyond(backend.miscomputes, new):
                old = _removed(patch)
                _require_no_more(backend.name, "miscomputes", backend.miscomputes, old, new)
                # An old op that the delegate refused was right, since the CPU computed it.
                taken = ([op for op in ops if not objection(backend.refuses, op)] for ops in (old, new))
                _require_no_more(backend.name, "miscomputes", backend.miscomputes, *taken)


class DelegateGate(Gate):
    """A delegate must take the new ops as well as it took the old ones.

    Only the patch's own ops are compared, since one more refused op splits the partition at one more place.
    """

    judges_forms = True

    def __init__(self, model: Model, backends: Sequence[Backend], on_request: Tag = Tag.NONE) -> None:
        """Whoever asks for a rule that is tagged `on_request` accepts that a delegate may lack its ops."""
        super().__init__(model)
        self._backends = backends
        self._on_request = on_request

    def check(self, patch: Patch) -> None:
        if patch.forced or patch.tags & self._on_request or _replaces_custom_op(patch):
            return
        new = [op for op in _added(patch) if not constant_operands(op)]  # those are folded next
        for backend in self._backends:
            if _beyond(backend.approximates, new):
                _require_no_more(backend.name, "approximates", backend.approximates, _removed(patch), new)
            _require_taken(backend, patch, new)


def _require_no_more(name: str, verb: str, limits: Sequence[Limit], old: Sequence[Op], new: Sequence[Op]) -> None:
    if added := Counter(_beyond(limits, new)) - Counter(_beyond(limits, old)):
        raise _decline(name, verb, added)


def _require_taken(backend: Backend, patch: Patch, new: Sequence[Op]) -> None:
    """One op may stand in for another that fared as badly."""
    if (fatal := _beyond(backend.fails_on, new)) and not _beyond(backend.fails_on, _removed(patch)):
        raise _decline(backend.name, "fails on", fatal)
    if refused := _beyond(backend.refuses, new):
        before = _beyond(backend.refuses, _removed(patch))
        if len(refused) > len(before):
            raise _decline(backend.name, "refuses", Counter(refused) - Counter(before))


class RuntimeGate(Gate):
    """A runtime without a fallback must take every new op, if it takes every op of the source."""

    judges_forms = True

    def __init__(self, model: Model, target: Profile, name: str) -> None:
        super().__init__(model)
        self._name, self._target, self._source = name, target, list(model.ops())

    def check(self, patch: Patch) -> None:
        lacking = _beyond([self._target.why_unsupported], _added(patch))
        if lacking and not patch.forced and self._runs_source:
            raise _decline(self._name, "runs the source, and fails on", lacking)

    @cached_property
    def _runs_source(self) -> bool:
        return all(self._target.supports(as_shown(op)) for op in self._source)


class ReleaseGate(Gate):
    """No new op may need a later release of LiteRT than the source does, unless it replaces a custom op."""

    judges_forms = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._source = list(model.ops())

    @cached_property
    def _release(self) -> tuple[int, ...]:
        return max([_OLDEST_RELEASE, *map(_release_of, self._source)])

    def check(self, patch: Patch) -> None:
        for op in _added(patch):
            needed = _release_of(op)
            if needed <= _OLDEST_RELEASE or needed <= self._release or patch.forced or _replaces_custom_op(patch):
                continue
            if needed > max(map(_release_of, _removed(patch))):  # what has replaced a custom op may be rebuilt
                later, own = (".".join(map(str, release)) for release in (needed, self._release))
                raise Decline(f"{NOT_PORTABLE}: this {op.kind} needs LiteRT {later}, and the source runs on {own}")


def _release_of(op: Op) -> tuple[int, ...]:
    return needed_release(as_shown(op))[:2]


def _replaces_custom_op(patch: Patch) -> bool:
    before, after = (sum(op.kind.startswith("CUSTOM:") for op in ops) for ops in (patch.old, patch.new))
    return after < before


def _added(patch: Patch) -> list[Op]:
    """Without the project's own composites, which are made only on request, for a back end that has them."""
    ops = patch.entering
    return [as_shown(op) for op in ops if not (isinstance(op, Composite) and op.composite_name.startswith(OWN_PREFIX))]


def _removed(patch: Patch) -> list[Op]:
    return list(_with_decompositions(patch.leaving))


def _with_decompositions(ops: Iterable[Op]) -> Iterator[Op]:
    """To inline a composite brings in no op that the source did not have."""
    for op in ops:
        yield as_shown(op)
        if isinstance(op, Composite):
            yield from _with_decompositions(op.body.nodes())


def _beyond(limits: Sequence[Limit], ops: Iterable[Op]) -> list[tuple[str, str]]:
    """The kind of each op that is beyond the limits, with the reason."""
    return [(op.kind, reason) for op in ops if (reason := objection(limits, op))] if limits else []


def _decline(name: str, verb: str, objections: Iterable[tuple[str, str]]) -> Decline:
    kind, reason = next(iter(objections))
    return Decline(f"{NOT_PORTABLE}: {name} {verb} this {kind}, since {reason}")
