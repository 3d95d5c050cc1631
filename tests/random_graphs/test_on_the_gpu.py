"""The default result is right on ML Drift wherever its source is. CIRCLEFUSE_RANDOM_GRAPHS widens the search."""

import pytest

import circlefuse
from tests.random_graphs.generator import Builder
from tests.random_graphs.networks import NetworkBuilder
from tests.random_graphs.test_random_graphs import COUNT, source_for
from tests.targets.test_drift_partition import is_right
from tests.targets.test_portability import needs_gpu


@needs_gpu
@pytest.mark.parametrize("seed", range(COUNT // 10))
def test_a_random_graph_stays_right(seed):
    source = circlefuse.load(source_for(seed, Builder if seed % 4 else NetworkBuilder))
    if not all(tensor.type.is_static for tensor in source.graphs[0].inputs):
        source = circlefuse.load(circlefuse.to_bytes(circlefuse.edit_interface(source, batch=1).model))
    result = circlefuse.optimize(source, verify=False)
    assert not result.journal.changed or is_right(result.model) or not is_right(source)
