"""The three kinds of pass, and the trials that they share."""

import numpy as np
import pytest

import circlefuse
from circlefuse.ir import Const, Graph, constant, require
from circlefuse.ops import (
    Abs,
    Add,
    Concatenation,
    Exp,
    FullyConnected,
    Logistic,
    Maximum,
    Mul,
    Neg,
    Reshape,
    ShapeOf,
    Slice,
    Sub,
    Sum,
    Tanh,
    vector,
)
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Legalize, Match, Pass, Pipeline, Plan, Settings, replay, rewrite, rule
from circlefuse.rules.fusion.batch_norm import fold_affine
from circlefuse.targets import PORTABLE, without_ops
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import applies, declines, model_of, randn, tensor


@rule(exact=True)
def expand_abs(op: Abs, m: Match):
    return Maximum(op.x, Neg(op.x))


@rule(exact=True)
def expand_neg(op: Neg, m: Match):
    return Mul(op.x, Const(-1.0))


@rule(exact=True)
def neg_by_abs(op: Neg, m: Match):
    """Leads in a circle."""
    return Sub(Abs(op.x), Add(Abs(op.x), op.x))


def lacking(*kinds):
    return GENERIC.derive("small", limits=[without_ops(*kinds)])


def kinds(model):
    return [op.kind for op in model.compute_ops()]


def test_the_guard_of_an_expansion_may_decline():
    @rule(when=lambda op, _: constant(op.x))
    def expand_constant_abs(op: Abs, m: Match):
        return Maximum(op.x, Neg(op.x))

    expansions = Legalize("expand", (expand_constant_abs, expand_abs))
    applies(expansions, Abs(tensor(4, 4)), target=lacking("ABS"), leaving=[Neg, Maximum])


def test_an_op_is_expanded_in_as_many_steps_as_it_takes():
    expansions, y = Legalize("expand", (expand_abs, expand_neg)), Tanh(Abs(tensor(4, 4)))
    result = applies(expansions, y, target=lacking("ABS", "NEG"), leaving=[Mul, Maximum, Tanh])
    assert kinds(result) == ["MUL", "MAXIMUM", "TANH"]
    declines(expansions, y, target=lacking("NEG"))
    declines([expand_abs, expand_neg], y, target=lacking("ABS", "NEG"), because="no faster")


def test_a_chain_that_ends_in_a_missing_op_is_undone():
    expansions = Legalize("expand", (expand_abs, expand_neg))
    declines(expansions, Abs(tensor(4, 4)), target=lacking("ABS", "NEG", "MUL"), because="does not support this NEG")


def test_a_dead_end_gives_way_to_the_next_expansion():
    expansions = Legalize("expand", (expand_abs, neg_by_abs, expand_neg))
    applies(expansions, Neg(tensor(4, 4)), target=lacking("ABS", "NEG", "SUB"), leaving=[Mul])
    circle = Legalize("expand", (expand_abs, neg_by_abs))
    declines(circle, Neg(tensor(4, 4)), target=lacking("ABS", "NEG"), because="does not support this ABS")


@pytest.mark.parametrize("limit", [0, 1, 2, 3])
def test_max_rewrites_can_stop_inside_a_chain(limit):
    source, pipeline = model_of(Abs(Tanh(Abs(tensor(4))))), Pipeline((Legalize("expand", (expand_abs, expand_neg)),))
    _, whole = rewrite(source, Settings(pipeline, lacking("ABS", "NEG")))
    part, journal = rewrite(source, Settings(pipeline, lacking("ABS", "NEG"), max_rewrites=limit))
    assert len(journal.patches) == limit
    assert kinds(part) == kinds(replay(source, whole.patches[:limit]))


@rule
def sum_in_halves(total: Sum, m: Match):
    """Slower, but the wide tensor never exists whole."""
    dense = m.absorb(m.absorb(total.x, Exp).x, FullyConnected)
    rows = dense.x.type.shape[0]
    require(rows % 2 == 0 and total.axes == (1,))
    halves = (Slice(dense.x, vector((start, 0)), vector((rows // 2, -1))) for start in (0, rows // 2))
    return Concatenation(
        tuple(total.with_inputs([Exp(dense.with_inputs([x, *dense.inputs[1:]])), total.axis]) for x in halves)
    )


def largest_tensor(graph: Graph):
    return max(op.type.nbytes for op in graph.nodes())


def test_a_plan_keeps_what_is_slower_but_lowers_its_objective():
    def wide():
        return Sum(Exp(FullyConnected(tensor(8, 2), Const(randn(64, 2).values / 4))), vector((1,)))

    plan = Plan("memory", (sum_in_halves,), largest_tensor)
    result = circlefuse.optimize(model_of(wide()), rules=[plan], target=GENERIC)
    assert result.verification.status == "passed"
    assert largest_tensor(result.model.graphs[0]) * 2 == largest_tensor(result.source.graphs[0])
    declines(sum_in_halves, wide(), because="no faster")
    declines(
        plan, [wide(), Tanh(tensor(8, 64))], target=GENERIC, because="does not lower the objective of the memory pass"
    )
    declines(plan, wide(), target=lacking("SLICE"), because="does not support this SLICE")


def test_an_undone_trial_leaves_no_trace_in_the_graph_or_the_gates():
    class Indecisive(Pass):
        def run(self, graph, rewriter):
            before = graph.nodes()
            scale = next(op for op in before if isinstance(op, Mul))
            for _ in range(3):  # there is room for one copy of the weights, and not for two
                with rewriter.trial() as trial:
                    assert rewriter.apply(self.rules, scale, graph)
                    require(False)
                assert not trial.kept
                assert graph.nodes() == before

    x, weights = tensor(1, 60), randn(60, 60)
    declines(Indecisive("indecisive", (fold_affine,)), [Mul(FullyConnected(x, weights), randn(60)) for _ in range(2)])


def test_a_pass_that_raises_is_named():
    class Broken(Pass):
        def run(self, graph, rewriter):
            raise KeyError("x")

    with pytest.raises(circlefuse.RuleError, match=r"the pass broken failed: KeyError"):
        circlefuse.optimize(model_of(Tanh(tensor(2))), rules=[Broken("broken", (expand_abs,))])


def test_the_source_keeps_its_types_when_a_shape_becomes_known():
    rows = Reshape(tensor(12), ShapeOf(tensor(3, 4))).typed(tensor(-1, -1).type)
    source = model_of(Abs(Logistic(Tanh(rows))))
    before = [op.type for op in source.ops()]
    result, journal = rewrite(source, Settings(PIPELINE.select(), PORTABLE))
    assert [op.type for op in source.ops()] == before
    for model in (result, replay(source, journal.patches)):
        assert [op.type.shape for op in model.ops() if isinstance(op, Logistic)] == [(3, 4)]


def test_copies_of_shared_weights_are_bounded_in_total():
    x, y = tensor(1, 48), tensor(1, 48)
    for _ in range(40):  # each copy alone is small enough
        weights = Const(randn(48, 48).values / 7)
        x, y = (Tanh(Mul(FullyConnected(v, weights), Const(np.linspace(0.5, 1.5, 48)))) for v in (x, y))
    report = circlefuse.optimize(model_of([x, y]), verify=False).report()
    assert report["after"]["bytes"] - report["before"]["bytes"] < 16 << 10
