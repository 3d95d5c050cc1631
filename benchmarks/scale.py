"""Whole-process time and memory at any size, each beside its peer in the same run.

    python benchmarks/scale.py [ROW ...] [--peer PYTHON] [--models FOLDER] [--keep FOLDER]

`--peer` is an interpreter that has litert-converter. The exit status is 1 if a figure misses its goal.
This script imports nothing large: a child's peak memory is never below that of its parent.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CONVERTER = """
import sys
from litert_converter.tools import model_utils
module, context = model_utils.read_flatbuffer(sys.argv[1])
with context:
    model_utils.passes.tfl.OptimizePass()(module)
    module.cleanup()
    model_utils.write_flatbuffer(module, sys.argv[2])
"""
FLATBUFFER_UTILS = """
import sys
from ai_edge_litert.tools import flatbuffer_utils
flatbuffer_utils.write_model(flatbuffer_utils.read_model(sys.argv[1]), sys.argv[2])
"""
LINEAR = 1.5
"""How much more each op may cost in the larger of two models, for the growth to count as linear."""


class Cost(NamedTuple):
    cpu: float
    """Seconds, with those of child processes."""
    wall: float
    mebibytes: float
    succeeded: bool

    def __str__(self):
        figures = f"{self.cpu:7.2f} s CPU {self.wall:7.2f} s wall {self.mebibytes:7,.0f} MiB"
        return figures if self.succeeded else f"{figures}, and fails"


def cost_of(*command):
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    peak = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, peak, status == 0)


class Bench:
    def __init__(self, folder, peer, models, repeats):
        self.folder, self.peer, self.models, self.repeats = folder, peer, models, repeats
        self.output = folder / "output.tflite"
        self.missed = 0
        tiny = self.model("chain", 3)
        cost_of(*self.optimize(tiny))  # to fill the caches
        cost_of(*self.script(sys.executable, FLATBUFFER_UTILS, tiny))
        if peer:
            cost_of(*self.script(peer, CONVERTER, tiny))

    def model(self, kind, size):
        path = self.folder / f"{kind}-{size}.tflite"
        if not path.exists():
            script = Path(__file__).with_name("synthetic.py")
            subprocess.run([sys.executable, script, kind, str(size), path], check=True)
        return path

    def optimize(self, model, *options):
        return sys.executable, "-m", "circlefuse", "optimize", model, "-o", self.output, *options

    def script(self, python, code, model):
        return python, "-c", code, model, self.output

    def measure(self, commands, repeats=None):
        """The best of a few runs of each command, taken in turns. Each writes a new file."""
        runs = {label: [] for label in commands}
        for _ in range(repeats or self.repeats):
            for label, command in commands.items():
                self.output.unlink(missing_ok=True)
                runs[label].append(cost_of(*command))
        best = {label: min(costs) for label, costs in runs.items()}
        for label, cost in best.items():
            print(f"  {label:42}{cost}", flush=True)
        return best.values()

    def goal(self, what, figure, most, *costs):
        holds = figure <= most and all(cost.succeeded for cost in costs)
        self.missed += not holds
        print(f"  {'holds ' if holds else 'MISSED'} {what}: {figure:.3g}, at most {most:g}", flush=True)

    def growth(self, kind, sizes):
        """Compare the cost per op of neighbouring sizes. What a tiny model costs is taken off first."""
        start, *costs = self.measure(
            {f"{kind} {size:,}": self.optimize(self.model(kind, size), "--no-verify") for size in (3, *sizes)}
        )
        for figure in ("cpu", "mebibytes"):
            each = [(getattr(c, figure) - getattr(start, figure)) / size for c, size in zip(costs, sizes, strict=True)]
            self.goal(f"{figure} per op, largest ÷ the size before", each[-1] / each[-2], LINEAR, *costs)


def chain(bench):
    """30,000 ops of conv → mul → add, without verification: 3×3 convs, and 1×1 convs, which also merge"""
    for kind in ("chain", "pointwise_chain"):
        model = bench.model(kind, 30_000)
        peers = {"flatbuffer_utils, read and write": (bench.script(sys.executable, FLATBUFFER_UTILS, model), 0.7)}
        if bench.peer:
            peers["litert-converter"] = bench.script(bench.peer, CONVERTER, model), 0.15
        commands = {label: command for label, (command, _) in peers.items()}
        ours, *theirs = bench.measure({f"circlefuse, {kind}": bench.optimize(model, "--no-verify"), **commands})
        for (label, (_, most)), cost in zip(peers.items(), theirs, strict=True):
            bench.goal(f"CPU ÷ {label}", ours.cpu / cost.cpu, most, ours, cost)


def linear(bench):
    """Growth with the number of ops and of subgraphs, without verification"""
    bench.growth("chain", (3_000, 30_000, 150_000))
    bench.growth("fan_out", (6_000, 30_000))
    bench.growth("wide_split", (6_000, 30_000))
    bench.growth("region", (6_000, 30_000))
    bench.growth("subgraphs", (200, 1_000))


def weights(bench):
    """1 GiB of weights with one small fold, without verification"""
    model = bench.model("weights", 1024)
    ours, copy = bench.measure(
        {"circlefuse": bench.optimize(model, "--no-verify"), "cp": ("cp", model, bench.output)}, 2 * bench.repeats
    )
    bench.measure({"flatbuffer_utils, read and write": bench.script(sys.executable, FLATBUFFER_UTILS, model)}, 1)
    bench.goal("CPU ÷ cp", ours.cpu / copy.cpu, 3, ours, copy)
    bench.goal("MiB", ours.mebibytes, 200, ours)


def huge(bench):
    """2.25 GiB of weights, with verification"""
    model, report = bench.model("weights", 2304), bench.folder / "report.json"
    capped = f"import resource; resource.setrlimit(resource.RLIMIT_CPU, (30, 30)){FLATBUFFER_UTILS}"
    bench.measure({"flatbuffer_utils, stopped after 30 s": bench.script(sys.executable, capped, model)}, 1)
    (ours,) = bench.measure({"circlefuse": bench.optimize(model, "--report", report)}, 1)
    run = json.loads(report.read_text()) if ours.succeeded else {}
    steps = {
        "rewritten": run.get("rewrites"),
        "verified": run and run["verification"]["status"] == "passed",
        "written": bench.output.exists() and bench.output.stat().st_size > 2**31,
        "equal when read back": cost_of(sys.executable, "-m", "circlefuse", "verify", model, bench.output).succeeded,
    }
    bench.goal(f"steps that fail, of {', '.join(steps)}", sum(not step for step in steps.values()), 0, ours)


def median(bench):
    """The median model of a folder: ours with verification, the peer's without"""
    if not (bench.peer and bench.models):
        print("  left out: it needs --peer and --models")
        return
    paths = sorted(bench.models.rglob("*.tflite"), key=lambda path: path.stat().st_size)
    pairs = [
        (cost_of(*bench.optimize(path)), cost_of(*bench.script(bench.peer, CONVERTER, path)))
        for path in paths[:: math.ceil(len(paths) / (10 * bench.repeats))]  # evenly over the sizes
    ]
    medians = []
    for label, costs in zip(("circlefuse", "litert-converter"), zip(*pairs, strict=True), strict=True):
        done = [cost for cost in costs if cost.succeeded]
        medians.append(Cost(*map(statistics.median, zip(*done, strict=True))))
        print(f"  {f'{label}, {len(done)} of {len(costs)} models':42}{medians[-1]}")
    bench.goal("CPU ÷ litert-converter", medians[0].cpu / medians[1].cpu, 1)


def startup(bench):
    """circlefuse --help"""
    command = (sys.executable, "-X", "importtime", "-m", "circlefuse", "--help")
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    heavy = {line.rpartition("|")[2].strip() for line in lines} & {"numpy", "ai_edge_litert", "tensorflow"}
    ours, _ = bench.measure({"circlefuse": command[:1] + command[3:], "python alone": (sys.executable, "-c", "")})
    bench.goal("imports of numpy or a runtime", len(heavy), 0, ours)


ROWS = {row.__name__: row for row in (chain, linear, weights, huge, median, startup)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="real models, for the row `median`")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the synthetic models here for another run")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        # Every program runs from cached bytecode, as an installed one does.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        bench = Bench(folder, arguments.peer, arguments.models, arguments.repeats)
        for name in arguments.rows or ROWS:
            print(f"{name}: {ROWS[name].__doc__}", flush=True)
            ROWS[name](bench)
        bench.output.unlink(missing_ok=True)
    sys.exit(bench.missed > 0)


if __name__ == "__main__":
    main()
