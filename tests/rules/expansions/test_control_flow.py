"""Loops and branches as straight code, and the engine's part in replacing an op that has an effect."""

import numpy as np
import pytest

from circlefuse.api.files import load, to_bytes
from circlefuse.ir import BOOL, FLOAT32, INT32, Const, Model, Opaque, TensorType
from circlefuse.ir.sealed import assign
from circlefuse.ops import (
    Add,
    Cast,
    Concatenation,
    Div,
    FullyConnected,
    Gather,
    Less,
    Mul,
    Neg,
    SelectV2,
    Slice,
    Sqrt,
    Tanh,
    reshape,
    vector,
)
from circlefuse.rewrite import Legalize, Match, rule
from circlefuse.rules.expansions.control_flow import inline_branch
from circlefuse.rules.expansions.operands import cast
from circlefuse.targets import without_ops
from circlefuse.targets.portable import GENERIC
from circlefuse.testing import applies, declines, randn, tensor
from tests.edit.support import graph_of, opaque
from tests.formats import bindings
from tests.rules.expansions.support import EXPAND, run

STRAIGHT = GENERIC.refusing(without_ops("WHILE", "IF"))


def model(*graphs):
    return load(to_bytes(Model(graphs)))


def loop(operands, first, *types):
    fields = {"cond_subgraph_index": first, "body_subgraph_index": first + 1}
    return opaque("WHILE", operands, *(types or [value.type for value in operands]), options="WhileOptions", **fields)


def counting(count, step, *types):
    """The condition and the body of a loop over a counter and further values of these types."""
    sides = [[tensor(dtype=INT32), *(tensor(*type.shape) for type in types)] for _ in range(2)]
    (i, *_), (j, *state) = sides
    return graph_of(sides[0], [Less(i, Const(count))]), graph_of(sides[1], [Add(j, Const(1)), *step(j, *state)])


def recurrent(count, start=None):
    h, xs, weights = tensor(1, 4), tensor(3, 1, 4), randn(4, 4)

    def step(i, h, xs):
        return Tanh(Add(FullyConnected(h, weights), Gather(xs, i))), xs

    main = graph_of([h, xs, *filter(None, [start])], [loop([start or Const(0), h, xs], 1).result(1)])
    return model(main, *counting(count, step, h.type, xs.type))


@pytest.mark.parametrize("count", [1, 3])
def test_a_loop_is_unrolled_and_its_subgraphs_go(count):
    result = applies(EXPAND, recurrent(count), leaving=[FullyConnected, Gather, Add, Tanh] * count, target=STRAIGHT)
    assert len(result.graphs) == 1


def test_a_loop_that_never_runs_gives_its_input():
    assert len(applies(EXPAND, recurrent(0), target=STRAIGHT).graphs[0]) == 1


def test_a_loop_of_unknown_or_large_count_stays():
    declines(EXPAND, recurrent(3, start=tensor(dtype=INT32)), because="computed at run time", target=STRAIGHT)
    declines(EXPAND, recurrent(1000), because="more than 2,048 ops", target=STRAIGHT)


def test_a_value_that_grows_gets_a_fixed_shape_in_each_step():
    x, growing = tensor(1, 4), TensorType((-1, 4))
    main = graph_of([x], [Neg(loop([Const(0), x], 1, TensorType((), INT32), growing).result(1))])
    source = model(main, *counting(2, lambda _, y: [Concatenation((y, Tanh(y)))], growing))
    result = applies(EXPAND, source, target=STRAIGHT)
    assert [op.type.shape for op in result.ops() if isinstance(op, Tanh)] == [(1, 4), (2, 4)]


def test_a_list_of_results_is_joined_once():
    def step(i, h, items):
        before = Slice(items, vector((0, 0)), Concatenation((reshape(i, (1,)), vector((-1,))))).typed(anything)
        begin = Concatenation((reshape(Add(i, Const(1)), (1,)), vector((0,))))
        after, h = Slice(items, begin, vector((-1, -1))).typed(anything), Tanh(h)
        return h, Cast(Concatenation((before, h, after))).typed(anything)

    x, anything = tensor(1, 4), TensorType((-1, -1))
    results = loop([Const(0), x, Const(np.zeros((4, 4)))], 1, TensorType((), INT32), x.type, anything).result(2)
    source = model(graph_of([x], [results]), *counting(4, step, x.type, anything))
    applies(EXPAND, source, leaving=[*[Tanh] * 4, Concatenation], target=STRAIGHT)


def test_nested_loops():
    x = tensor(2, 4)
    outer = counting(2, lambda _, y: [Neg(loop([Const(0), y], 3).result(1))], x.type)
    source = model(
        graph_of([x], [loop([Const(0), x], 1).result(1)]), *outer, *counting(2, lambda _, y: [Tanh(y)], x.type)
    )
    assert len(applies(EXPAND, source, leaving=[Tanh, Tanh, Neg] * 2, target=STRAIGHT).graphs) == 1


def test_a_loop_with_an_effect_stays():
    x = tensor(4)
    noise = Opaque((vector((4,)),), "RANDOM_UNIFORM", True).typed(x.type)
    source = model(
        graph_of([x], [loop([Const(0), x], 1).result(1)]), *counting(2, lambda _, y: [Add(y, noise)], x.type)
    )
    declines(EXPAND, source, because="RANDOM_UNIFORM may have an effect", target=STRAIGHT)


def branching(condition, x, then=Tanh):
    y = opaque("IF", [condition, x], x.type, options="IfOptions", then_subgraph_index=1, else_subgraph_index=2)
    a, b = tensor(4), tensor(4)
    return y, [graph_of([a], [then(a)]), graph_of([b], [Neg(b)])]


@pytest.mark.parametrize(("condition", "taken"), [(True, Tanh), (False, Neg)])
def test_a_branch_on_a_constant(condition, taken):
    x = tensor(4)
    y, branches = branching(Const(np.array([condition])), x)
    assert len(applies(EXPAND, model(graph_of([x], [y]), *branches), leaving=[taken], target=STRAIGHT).graphs) == 1


def test_subgraphs_stay_for_another_caller():
    x, flag = tensor(4), tensor(1, dtype=BOOL)
    known, branches = branching(Const(np.array([True])), x)
    source = model(graph_of([x, flag], [known, branching(flag, x)[0]]), *branches)
    assert len(applies(Legalize("expand", [inline_branch]), source, target=STRAIGHT).graphs) == 3


def on_first_element(then):
    x = tensor(4)
    y, branches = branching(Less(Const(0.0), Slice(x, vector((0,)), vector((1,)))), x, then)
    return model(graph_of([x], [y]), *branches)


def test_a_branch_on_data_becomes_a_selection_that_drops_the_other_sides_nan():
    result = applies(EXPAND, on_first_element(Sqrt), leaving=[Slice, Less, Sqrt, Neg, SelectV2], target=STRAIGHT)
    assert run(result, np.float32([4, 9, 0, 1])).tolist() == [2, 3, 0, 1]
    assert run(result, np.float32([-4, -9, 0, 1])).tolist() == [4, 9, 0, -1]


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        (lambda x: Gather(randn(4), cast(x, INT32)), "GATHER may fail"),
        (lambda x: cast(Div(vector((8,)), cast(x, INT32)), FLOAT32), "DIV may fail"),
        (lambda x: Concatenation((x, x)), "one fixed shape"),
    ],
)
def test_a_branch_that_cannot_always_run_stays(then, reason):
    declines(EXPAND, on_first_element(then), because=reason, target=STRAIGHT)


def test_a_rule_may_take_over_an_op_with_its_variable():
    def rnn(x, weights, recurrent_weights, state):
        operands = (x, weights, recurrent_weights, Const(np.zeros(4)), state)
        return Opaque(operands, "RNN", True).typed(state.type)

    @rule(effects=True)
    def spell_out(op: Opaque, m: Match):
        x, weights, recurrent_weights, _, state = op.inputs
        before = Opaque((state, vector((1, 4))), "RESHAPE", True).typed(state.type)
        after = Add(FullyConnected(x, weights), FullyConnected(before, recurrent_weights))
        m.perform(rnn(after, Const(np.eye(4)), Const(np.zeros((4, 4))), state))
        return Mul(after, Const(1.0))

    x, state = tensor(1, 8), tensor(1, 4)
    assign(state, is_variable=True)
    source = model(graph_of([x], [rnn(x, randn(4, 8), randn(4, 4), state)]))
    target = GENERIC.refusing(lambda op: "too wide" if op.kind == "RNN" and op.inputs[0].type.size > 4 else None)
    result = applies(Legalize("expand", [spell_out]), source, target=target)
    assert [op.kind for op in result.ops() if op.has_effect] == ["RESHAPE", "RNN"]


def test_a_body_whose_inputs_are_stored_without_shapes_is_unrolled_with_them():
    stored = bindings.unpack(to_bytes(recurrent(3)))
    for declared in (declared for graph in stored.subgraphs[1:] for declared in graph.tensors if not declared.buffer):
        declared.shape, declared.hasRank = [], False
    for declared in stored.subgraphs[0].tensors:
        declared.hasRank = False
    result = applies(EXPAND, load(bindings.pack(stored)), target=STRAIGHT)
    assert all(op.type.is_static for op in result.ops())
