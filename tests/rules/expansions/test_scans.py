"""Running sums and the k greatest."""

import numpy as np
import pytest

from circlefuse.ir import INT32, Const, Opaque, TensorType
from circlefuse.ops import Cumsum, Reshape
from circlefuse.rules.expansions import scans
from circlefuse.targets.gpu import GPU
from circlefuse.testing import applies, declines, tensor
from tests.rules.expansions.support import EXPAND, expands, lacking, run


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((2, 5, 3), 1), ((8,), 0), ((3, 2), -1)])
def test_a_running_sum_is_spelled_in_shifts(shape, axis, exclusive, reverse):
    expands(Cumsum(tensor(*shape), Const(axis), exclusive, reverse))


def test_a_running_sum_of_integers_keeps_every_digit():
    result = applies(EXPAND, Cumsum(tensor(1, 5, dtype=INT32), Const(1)), target=GPU)
    x = np.int32([[2**30 + 1, 1, -3, 1, 1]])
    assert np.array_equal(run(result, x), x.cumsum(1))


def test_an_infinity_reaches_only_the_sums_after_it():
    result = expands(Cumsum(tensor(4), Const(0), exclusive=True))
    sums = run(result, np.float32([1, np.inf, 1, 1]))
    assert sums[:2].tolist() == [0, 1]
    assert (sums[2:] > 1e38).all()  # the ADD kernel saturates


def test_a_gpu_keeps_the_op_along_another_axis():
    applies(EXPAND, Cumsum(tensor(5, 6), Const(0)), leaving=[Reshape, Cumsum, Reshape], target=GPU)


def test_a_running_sum_of_dynamic_length_stays():
    declines(scans.expand_cumsum, Cumsum(tensor(1, -1), Const(1)), target=lacking(Cumsum))


def test_what_fills_a_row_is_never_among_its_greatest():
    top = Opaque((tensor(1, 3), Const(3)), "TOPK_V2").typed(TensorType((1, 3)), TensorType((1, 3), INT32))
    result = applies(EXPAND, top.result(1), target=GPU)
    assert run(result, np.float32([[-np.inf, -5, -np.inf]])).tolist() == [[1, 0, 2]]
