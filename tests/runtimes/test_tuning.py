"""The search runs against meters with a price list, so that nothing here depends on a clock."""

import json
from dataclasses import dataclass, field

import pytest

from circlefuse import Delegate, LimitError, UsageError, optimize
from circlefuse.cli.runtime_options import byte_count
from circlefuse.driver import runs
from circlefuse.ir import Value
from circlefuse.measure import Latency, Measurement
from circlefuse.measure.measurement import LOADS
from circlefuse.measure.tuning import pipeline_in
from circlefuse.ops import Add, Conv2D, Mul, Neg, Sub, Tanh
from circlefuse.rewrite import Greedy, Match, Pipeline, Settings, rewrite, rule
from circlefuse.runtimes.placement import Fallback, Placement
from circlefuse.runtimes.worker import RunError
from circlefuse.targets import as_profile
from circlefuse.testing import model_of, randn, tensor

DEPTHWISE = "DEPTHWISE_CONV_2D"


@dataclass
class PriceList:
    """Every op takes 100 cycles and 100 bytes, unless it is listed."""

    cycles: dict = field(default_factory=dict)
    memory: dict = field(default_factory=dict)
    on_cpu: tuple = ()
    refused: tuple = ()
    noise: float = 0

    name = method = memory_name = "test"

    def measure(self, models, worker):
        return [self._measure([op.kind for op in model.ops()], index) for index, model in enumerate(models)]

    def _measure(self, kinds, index):
        if any(kind in self.refused for kind in kinds):
            raise RunError("refused")
        cycles, memory = (sum(prices.get(kind, 100) for kind in kinds) for prices in (self.cycles, self.memory))
        if self.noise:
            swings = [1 + self.noise * index * (load - LOADS // 2) for load in range(LOADS)]
            return Measurement(memory, Latency(tuple((cycles * swing,) for swing in swings)))
        fallbacks = tuple(Fallback(kind, kind) for kind in kinds if kind in self.on_cpu)
        return Measurement(memory, cycles=cycles, placement=Placement(len(kinds) - len(fallbacks), 1, fallbacks))


@dataclass
class Table:
    """A target on which every op costs 1, unless it is listed."""

    costs: dict = field(default_factory=dict)
    lacking: tuple = ()

    name = "table"

    def supports(self, op):
        return op.kind not in self.lacking

    def cost(self, op):
        return self.costs.get(op.kind, 1)


@pytest.fixture
def tune(monkeypatch, batch_norms):
    def run(meter, model=batch_norms, **options):
        monkeypatch.setattr(runs, "meter_for", lambda *_: meter)
        defaults = {"target": Table(), "only": ["mul_add_to_depthwise", "merge_affine"], "verify": False}
        return optimize(model, tune=True, **defaults | options)

    return run


def kinds(result):
    return [op.kind for op in result.model.ops()]


def decisions(result):
    return [(attempt.mode, attempt.kept, attempt.reason) for attempt in result.tuning.attempts]


def test_what_wins_is_kept_and_verified(tune):
    steps = []
    result = tune(PriceList(), verify=True, progress=steps.append)
    assert kinds(result).count(DEPTHWISE) == 2
    assert decisions(result) == [("by cost", True, "faster")]
    assert result.tuning.outcome.ratio.value == 500 / 700
    assert result.verification.status == "passed"
    assert any("mul_add_to_depthwise, by cost" in step for step in steps)


@pytest.mark.parametrize(
    ("meter", "reason"),
    [
        (PriceList({DEPTHWISE: 300}), "slower"),
        (PriceList({DEPTHWISE: 200}), "no faster"),
        (PriceList({DEPTHWISE: 190}, noise=0.03), "within the noise"),
        (PriceList({DEPTHWISE: 0}, on_cpu=(DEPTHWISE,)), "more CPU fallbacks (+2)"),
        (PriceList(refused=(DEPTHWISE,)), "unable to run: refused"),
    ],
)
def test_what_the_table_takes_is_left_out_unless_it_wins(tune, meter, reason):
    result = tune(meter)
    assert result.model is result.source
    assert decisions(result) == [("by cost", False, reason)]


def test_what_the_table_refuses_is_forced_if_it_wins(tune):
    result = tune(PriceList(), target=Table({DEPTHWISE: 10}), verify=True)
    assert kinds(result).count(DEPTHWISE) == 2
    assert decisions(result) == [("forced", True, "faster")]


def test_an_unsupported_op_is_never_forced_in_nor_left_in(tune):
    assert DEPTHWISE not in kinds(tune(PriceList(), target=Table(lacking=(DEPTHWISE,))))
    assert "MUL" not in kinds(tune(PriceList(refused=("MUL",)), target=Table(lacking=("MUL",))))


def test_a_rule_taken_on_trust_is_left_out_if_the_result_is_slower(tune):
    class SlowWithoutMul(PriceList):
        def _measure(self, kinds, index):
            return super()._measure(kinds if kinds[1] == "MUL" else [*kinds, *"xxxx"], index)

    y = Mul(Conv2D(tensor(1, 8, 8, 3), randn(4, 3, 3, 3), randn(4)), randn(4))
    result = tune(
        SlowWithoutMul(), model_of(Add(Mul(Tanh(y), randn(4)), randn(4))), only=["fold_affine", "mul_add_to_depthwise"]
    )
    assert kinds(result) == ["CONV_2D", "MUL", "TANH", DEPTHWISE]
    assert ("left out", True, "faster") in decisions(result)


def test_the_input_comes_back_if_the_last_measurement_goes_against_the_result(tune):
    class LuckyOnce(PriceList):
        def measure(self, models, worker):
            measurements, self.cycles = super().measure(models, worker), {DEPTHWISE: 300}
            return measurements

    result = tune(LuckyOnce(), verify=True)
    assert result.model is result.source
    assert (result.tuning.outcome.kept, result.tuning.outcome.reason) == (False, "slower")
    assert not result.report()["rewrites"]


def test_memory_limits_what_is_kept(tune):
    hungry = PriceList(memory={DEPTHWISE: 300})
    assert DEPTHWISE in kinds(tune(hungry, max_memory=900))
    assert decisions(tune(hungry, max_memory=899)) == [("by cost", False, "over the limit with 900 bytes of test")]
    assert DEPTHWISE in kinds(tune(PriceList({DEPTHWISE: 200}), max_memory=500))


@pytest.mark.parametrize(("meter", "limit"), [(PriceList(), 499), (PriceList({DEPTHWISE: 300}), 500)])
def test_it_is_an_error_if_nothing_fits_or_only_what_is_slower(tune, meter, limit):
    with pytest.raises(LimitError, match="the input is over the limit with 700 bytes"):
        tune(meter, max_memory=limit)


def test_a_model_that_does_not_run_cannot_be_tuned(tune):
    with pytest.raises(UsageError, match="cannot be tuned"):
        tune(PriceList(refused=("TANH",)))


@pytest.mark.parametrize("undoing", ["by cost", "forced"])
def test_forcing_ends_though_another_rule_undoes_it(undoing):
    @rule
    def expand(sub: Sub, m: Match) -> Value:
        return Add(sub.inputs[0], Neg(sub.inputs[1]))

    @rule
    def contract(add: Add, m: Match) -> Value:
        return Sub(add.inputs[0], m.absorb(add.inputs[1], Neg).x)

    pipeline = pipeline_in({"expand": "forced", "contract": undoing}, Pipeline((Greedy("lower", (expand, contract)),)))
    settings = Settings(pipeline, as_profile(Table()), max_rewrites=100)
    _, journal = rewrite(model_of(Sub(tensor(4), tensor(4))), settings)
    assert [patch.rule for patch in journal.patches] == ["expand", "contract"]


@pytest.mark.needs("ethosu")
def test_the_command_on_vela(testdata, cli, tmp_path):
    source, target = testdata / "convnet_int8.tflite", ("--target", "ethos-u55")
    options = "--requantize", "--tune", "--max-memory", "1M", "--report", "report.json"
    text = cli("optimize", source, "-o", "result.tflite", *target, *options).stdout
    tuning = json.loads((tmp_path / "report.json").read_text())["tuning"]
    measured = json.loads(cli("bench", source, "result.tflite", *target, "--json").stdout)
    assert tuning["outcome"]["ratio"] == measured["ratio"]
    assert measured["ratio"]["value"] < 1
    assert "Tuned on ethos-u55-128" in text
    assert all(attempt["reason"] in text for attempt in tuning["attempts"])


@pytest.mark.parametrize(
    ("options", "words"),
    [({"verify": False, "runtimes": [Delegate("a.so")]}, "nothing would run")],
)
def test_an_option_that_would_be_ignored_is_an_error(batch_norms, options, words):
    with pytest.raises(UsageError, match=words):
        optimize(batch_norms, **options)


def test_sizes():
    assert [byte_count(size) for size in ("400", "384K", "384 KiB", "1.5mb")] == [400, 393216, 393216, 1572864]
    with pytest.raises(UsageError, match="such as"):
        byte_count("-1")
