"""CIRCLEFUSE_RANDOM_GRAPHS=5000 pytest tests/random_graphs runs a longer search."""

import os

import pytest

import circlefuse
from circlefuse.ir.origin import sources_of
from circlefuse.runtimes.worker import RunError
from circlefuse.targets import TARGETS
from circlefuse.testing.worker import shared_worker
from circlefuse.verify.verifier import Verifier
from tests.random_graphs.generator import Builder, random_model
from tests.random_graphs.networks import NetworkBuilder

COUNT = int(os.environ.get("CIRCLEFUSE_RANDOM_GRAPHS", 300))
TARGET_NAMES = ["portable"] * len(TARGETS) + list(TARGETS)
NETWORK_OPTIONS = [
    *(
        {"target": name, "requantize": flag}
        for name in ("portable", "xnnpack", "gpu", "tflm", "ethos-u55")
        for flag in (False, True)
    ),
    {"target": "tflm", "minimize": "memory"},
]


def source_for(seed, builder):
    try:
        return random_model(seed, builder)
    except (RunError, circlefuse.ir.Decline) as error:
        pytest.skip(f"no such model can be made: {error}")


def checked(source, agreeing=(), **options):
    """The optimized file, which is run unless it is among those known to agree with the source.

    Verification is off, since it would leave a wrong rewrite out.
    """
    result = circlefuse.optimize(source, verify=False, **options)
    written, before = circlefuse.to_bytes(result.model), circlefuse.load(source)
    if written not in agreeing:
        requantized = any(patch.requantizes for patch in result.journal.patches)
        assert Verifier(before, shared_worker()).compare(circlefuse.load(written), requantized).failure is None

    accounted = {*sources_of(op.origin for op in result.model.ops()), *result.model._eliminated}
    assert accounted == set(sources_of(op.origin for op in before.ops()))
    return written


@pytest.mark.parametrize("seed", range(COUNT // 15))
def test_a_random_network(seed):
    source = source_for(seed, NetworkBuilder)
    agreeing = {source}
    for options in NETWORK_OPTIONS:
        agreeing.add(checked(source, agreeing, **options))


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_graph(seed):
    source, target = source_for(seed, Builder), TARGET_NAMES[seed % len(TARGET_NAMES)]
    written, options = checked(source, target=target), {"target": target, "verify": False}
    traced = circlefuse.optimize(source, embed_origin=True, **options)
    assert circlefuse.trace(circlefuse.to_bytes(traced.model)) == traced.trace()
    assert [patch.rule for patch in circlefuse.optimize(written, **options).journal.patches] == []
    assert circlefuse.to_bytes(circlefuse.optimize(source, **options).model) == written
