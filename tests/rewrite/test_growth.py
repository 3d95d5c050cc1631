"""The work of a run grows in step with the graph. It is counted in function calls, since times vary."""

import cProfile
import pstats

import pytest

from benchmarks import synthetic
from circlefuse import optimize


def calls_per_op(build, ops):
    model, profile = build(ops), cProfile.Profile()
    result = profile.runcall(optimize, model, verify=False)
    assert result.journal.patches
    return pstats.Stats(profile).total_calls / ops


@pytest.mark.parametrize("build", [synthetic.chain, synthetic.fan_out, synthetic.wide_split, synthetic.region])
def test_an_op_takes_no_more_work_in_a_larger_graph(build):
    calls_per_op(build, 12)  # the first run imports modules
    assert calls_per_op(build, 1500) < 1.04 * calls_per_op(build, 300)
