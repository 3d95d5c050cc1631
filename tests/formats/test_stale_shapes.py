"""Files whose input was edited by hand, so that every other stored shape is wrong."""

import pytest

import circlefuse
from tests.formats import bindings as b


def shapes_after(*kinds, stored=(1, 4, 4, 4), given=(2, 8, 8, 4), **fields):
    model = b.small_model()
    graph = model.subgraphs[0]
    model.operatorCodes = [b.code(getattr(b.Op, kind)) for kind in kinds]
    graph.tensors = [b.tensor("x", given), *(b.tensor(f"t{i}", stored, **fields) for i in range(len(kinds)))]
    graph.operators = [b.operator(i, [i], [i + 1]) for i in range(len(kinds))]
    graph.outputs = [len(kinds)]
    return [op.type.shape for op in circlefuse.load(b.pack(model)).ops()]


@pytest.mark.parametrize("fields", [{}, {"hasRank": True}, {"shapeSignature": [-1, 4, 4, 4]}])
def test_an_op_without_a_record_does_not_bring_a_stale_shape_back(fields):
    assert shapes_after("L2_NORMALIZATION", "TANH", **fields) == [(2, 8, 8, 4)] * 2
    assert shapes_after("TANH", "L2_POOL_2D", "L2_POOL_2D", "TANH", **fields)[1:] == [(-1,) * 4] * 3
    assert shapes_after("SPACE_TO_DEPTH", **fields) == [(-1,) * 4]


def test_shapes_that_agree_are_believed():
    assert shapes_after("TANH", "L2_POOL_2D", "SPACE_TO_DEPTH", given=(1, 4, 4, 4)) == [(1, 4, 4, 4)] * 3
