"""The product on shipped models, which are not part of the project. See the `shared_models` fixture."""

import csv

import numpy as np
import pytest

import circlefuse
from circlefuse.ir.origin import sources_of
from circlefuse.runtimes.runtime import Call
from circlefuse.targets.portable import GENERIC
from circlefuse.testing.worker import shared_worker
from circlefuse.verify.patches import run_side
from tests.conftest import MODELS
from tests.formats import bindings as b

PATHS = sorted(path for path in MODELS.rglob("*") if path.suffix in (".tflite", ".circle"))
pytestmark = pytest.mark.usefixtures("shared_models")
each_model = pytest.mark.parametrize("path", PATHS, ids=lambda path: str(path.relative_to(MODELS)))


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def count(model):
    return sum(1 for _ in model.compute_ops())


def optimized(path, **options):
    return circlefuse.optimize(path, verify=False, **options).model


@each_model
def test_a_model_survives_the_round_trip_and_optimizes(path):
    source = circlefuse.load(path)
    if source._copy_only is None and path.stat().st_size < 1 << 20:  # the makers' bindings are slow
        assert b.meaning(circlefuse.to_bytes(source._copy())) == b.meaning(path.read_bytes())
    result = circlefuse.optimize(path)
    accounted = {*sources_of(op.origin for op in result.model.ops()), *result.model._eliminated}
    assert accounted == {*sources_of(op.origin for op in source.ops()), *source._eliminated}
    written = circlefuse.to_bytes(result.model)
    assert circlefuse.to_bytes(circlefuse.optimize(written).model) == written


def test_pytorch_exports_still_match_pytorch(shared_models):
    paths = sorted((shared_models / "torch").glob("*.circle"))
    assert paths
    for path in paths:
        reference = np.load(path.with_suffix(".npz"))
        ((y,),) = run_side(optimized(path), [Call(None, {"0": reference["x"]})], shared_worker())
        assert np.abs(y - reference["y"]).max() < 1e-4 * np.abs(reference["y"]).max(), path.name


def test_every_trap_is_left_with_few_enough_ops(shared_models):
    bounded = [row for row in rows(shared_models / "traps" / "expected.tsv") if row["most_ops"] != "-"]
    left = {row["file"]: count(optimized(shared_models / "traps" / row["file"])) for row in bounded}
    assert left
    assert [row["file"] for row in bounded if left[row["file"]] > int(row["most_ops"])] == []


def test_a_peer_removes_more_only_by_forms_that_are_not_portable(shared_models):
    removed, behind = 0, []
    for row in rows(shared_models / "peers.tsv"):
        path = shared_models / row["file"]
        left = count(optimized(path, requantize=True))
        removed += int(row["compute_ops"]) - left
        peers = [int(row[peer]) for peer in ("circle2circle", "litert_converter") if row[peer].isdigit()]
        if peers and min(peers) < left and min(peers) < count(optimized(path, requantize=True, target=GENERIC)):
            behind.append(row["file"])
    assert behind == []
    assert removed >= 1400


def test_batch_norms_vanish_or_become_depthwise(shared_models):
    assert count(optimized(shared_models / "keras" / "conv_relu_bn_f32.tflite")) <= 9
    assert count(optimized(shared_models / "keras" / "densenet121_int8.tflite", requantize=True)) <= 248


def test_the_blocks_of_a_shipped_resnet_fuse_run_and_inline_back(shared_models):
    path = shared_models / "public" / "mlperf-tiny" / "pretrainedResnet.tflite"
    fused = circlefuse.optimize(path, only=["fuse_residual_conv"])
    assert fused.report()["after"]["ops"]["STABLEHLO_COMPOSITE"] == 3
    assert {check.error for check in fused.verification.model} == {0}
    inlined = circlefuse.optimize(fused.model, only=["inline_composites"])
    assert inlined.report()["after"]["ops"] == fused.report()["before"]["ops"]
