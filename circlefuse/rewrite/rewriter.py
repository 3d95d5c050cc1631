"""What every pass works through, so that the journal, the gates and origins serve them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import TypeAlias

from circlefuse.errors import CirclefuseError, RuleError
from circlefuse.ir import Decline, Decode, Graph, Model, Op, Value
from circlefuse.ir.graph import Position
from circlefuse.ops import Activation, Clamp, activation_of
from circlefuse.ops.effects import calls_subgraph
from circlefuse.rewrite.activations import with_activation, without_activation
from circlefuse.rewrite.gain import is_supported, require_supported
from circlefuse.rewrite.gates import Gate
from circlefuse.rewrite.journal import Declined, Journal
from circlefuse.rewrite.match import Match, has_replaceable_effect, is_rewritable
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.patcher import make_patch
from circlefuse.rewrite.refinement import refinement_after
from circlefuse.rewrite.rule import Census, Replacement, Rule
from circlefuse.rewrite.target import GatedTarget

DEAD_CODE = "remove_dead_code"
"""Stands for the rule in the journal. The engine always does this first."""

Judge: TypeAlias = Callable[[Patch, GatedTarget], None]
"""Declines a patch that a pass does not want."""


class Trial:
    """Rewrites that stay or go together."""

    def __init__(self) -> None:
        self.kept = False
        """Known once the block has ended."""


class Rewriter:
    """One run's hold on a model, and the only thing that changes it."""

    def __init__(
        self,
        source: Model,
        model: Model,
        target: GatedTarget,
        gates: Sequence[Gate],
        journal: Journal,
        on_kept: Callable[[Sequence[Patch]], None],
    ) -> None:
        self.model = model
        self.target = target
        self._source = source
        self._is_supported = cache(partial(is_supported, target=target))
        """Remembered, since each turn of a legalization asks it of every op."""
        self._journal = journal
        self._gates = gates
        self._on_kept = on_kept
        self._indices = {graph: index for index, graph in enumerate(model.graphs)}
        self._census = {graph: _census(graph.nodes()) for graph in model.graphs}
        self._undo: list[tuple[Patch, Mapping[Op, Position]]] = []
        self._open_trials = 0

    def apply(
        self,
        rules: Rule | Iterable[Rule],
        op: Op,
        graph: Graph,
        *,
        judge: Judge = require_supported,
        forced: bool = False,
        **plan: object,
    ) -> Patch | None:
        """Rewrite `op` by the first rule that applies and passes the gates. Gives None if each declines.

        By default the result may cost more, but the target must support it. `plan` goes to the rule as keywords.
        A `forced` rewrite may grow the file, and make ops that other runtimes lack.
        """
        if op not in graph or not op.outputs:
            return None
        rules = [rules] if isinstance(rules, Rule) else rules
        if isinstance(op, Decode):  # it is storage, and only for the rules that name it
            rules = [rule for rule in rules if Decode in rule.roots]
        if not (op._is_cleared or is_rewritable(op)):
            rules = [rule for rule in rules if rule.effects and has_replaceable_effect(op, graph)]
        refusals = self._journal.refusals.get(op)
        m = bare = None  # nearly every attempt is declined at once, so they share what they can
        for rule in rules:
            try:
                if isinstance(op, rule.roots) and (rule.when is None or rule.when(op, graph)):
                    m = m or Match(self.model, graph, op)
                    m.exact = rule.exact
                    root = op if rule.activation else (bare := bare or without_activation(op))
                    patch = self._checked(rule, m, rule.function(root, m, **plan), judge, forced)
                    break
            except Decline as decline:
                decline.__traceback__ = None  # a rule that kept it to raise later has made a cycle
                m = None if m is None or m._absorbed or m._seen_through or m._effects else m
                if decline.args and self._note(rule.name, op, graph, decline):
                    continue
            except (CirclefuseError, MemoryError):
                raise
            except (Exception, SystemExit) as error:
                raise RuleError(f"the rule {rule.name} failed on {op.kind} {op.name!r}: {error!r}") from error
            if refusals:
                refusals.pop(rule.name, None)
        else:
            return None
        self._commit(patch)
        return patch

    @contextmanager
    def trial(self) -> Iterator[Trial]:
        """A block whose rewrites are all undone if it declines. `explain` gives the reason for the first of them."""
        trial, patches, start = Trial(), self._journal.patches, len(self._journal.patches)
        self._open_trials += 1
        try:
            yield trial
            trial.kept = True
        except Decline as decline:
            if first := next(iter(patches[start:]), None):
                self._note(first.rule, first.root, self.model.graphs[first.subgraph], decline)
            while len(patches) > start:
                self._revert(patches.pop())
        finally:
            self._open_trials -= 1
        if not self._open_trials:
            self._undo.clear()
            self._on_kept(patches[start:])

    def remove_dead_code(self, graph: Graph) -> None:
        """Remove the ops that no output or effect depends on."""
        active = set(graph.active_nodes())
        if dead := [op for op in graph.nodes() if op not in active]:
            origins = [op.origin for op in dead]
            self._commit(Patch(DEAD_CODE, self._indices[graph], dead[-1], [], dead, {}, {}, {}, origins, exact=True))

    @property
    def has_voided_plan(self) -> bool:
        """Whether the source has a memory plan, and a rewrite has made it useless."""
        return bool(self._source._offsets and self._journal.patches)

    def census(self, graph: Graph) -> Census:
        """The kinds of op that a graph holds, and perhaps some that it held."""
        return self._census[graph]

    def _checked(self, rule: Rule, m: Match, replacement: Replacement, judge: Judge, forced: bool) -> Patch:
        output = m.root.outputs[0]
        if not isinstance(replacement, (Value, Mapping)):
            raise TypeError(f"it must return a value or decline, and gave {type(replacement).__name__}")
        results = {output: replacement} if isinstance(replacement, Value) else dict(replacement)
        if not rule.activation and output in results:
            results[output] = with_activation(results[output], activation_of(m.root), output.type, self.target)
        patch = make_patch(rule.name, self._indices[m.graph], len(self._journal.patches), m, results)
        patch.tags, patch.forced, patch.offsets = rule.tags, forced, m.offsets
        patch.callees = self.model.graphs[1:] if m.root.has_effect and calls_subgraph(m.root.kind) else ()
        judge(patch, self.target)
        for gate in self._gates:
            if not (patch.only_reweights and gate.judges_forms):
                gate.check(patch)
        return patch

    def _note(self, rule: str, op: Op, graph: Graph, decline: Decline) -> bool:
        """Keep the reason for `explain`, if there is one."""
        if decline.reason:
            declined = Declined(rule, self._indices[graph], op.name, decline.reason, decline.flag)
            self._journal.refusals.setdefault(op, {})[rule] = declined
        return bool(decline.reason)

    def _commit(self, patch: Patch) -> None:
        graph = self.model.graphs[patch.subgraph]
        self._change(graph, patch)
        patch.refinement = refinement_after(patch, graph)
        if patch.refinement is not None:
            self._change(graph, patch.refinement)
        if not (kinds := _census(patch.new)) <= self._census[graph]:
            self._census[graph] |= kinds
        self._journal.patches.append(patch)
        if not self._open_trials:
            self._on_kept([patch])

    def _change(self, graph: Graph, patch: Patch) -> None:
        if self._open_trials:
            self._undo.append((patch, {op: graph.position(op) for op in patch.leaving}))
        graph._replace(patch.leaving, patch.placed(graph))
        for gate in self._gates:
            gate.commit(patch)

    def _revert(self, patch: Patch) -> None:
        step = None
        while step is not patch:  # its refinement comes off first
            step, positions = self._undo.pop()
            self.model.graphs[step.subgraph]._replace(step.entering, positions)
            for gate in self._gates:
                gate.revert(step)


def _census(ops: Iterable[Op]) -> Census:
    kinds: set[type[Op]] = set()
    for op in ops:
        kinds.add(type(op))
        if activation_of(op) is not Activation.NONE or (op.outputs and op.type.quant):
            kinds.add(Clamp)
    return frozenset(kinds)
