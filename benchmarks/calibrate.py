"""Measure single ops on each back end, and write the tables in circlefuse/targets/tables/.

    python -m benchmarks.calibrate [TABLE...] [--kinds KIND...] [--cpu NAME]

It needs scipy and the ethos-u and tflm extras. The builtin table comes first, since the others are
measured on the ops that it has.
"""

import argparse
import json
import platform
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from importlib.metadata import version
from itertools import product
from statistics import median

import numpy as np
from scipy.optimize import nnls

from benchmarks import single_op_meters as meters
from benchmarks.single_ops import TILED, TIMED, results_of, single_op
from circlefuse.ir import Op
from circlefuse.ir.sealed import assign
from circlefuse.measure import meter_for
from circlefuse.runtimes.litert import BUILTIN, XNNPACK
from circlefuse.runtimes.micro import MICRO
from circlefuse.runtimes.worker import Worker
from circlefuse.targets.table import FORMAT_VERSION, Row, Table
from circlefuse.targets.work import PRECISIONS, Work, kernel_of, work_of
from circlefuse.testing import model_of

_RUNTIMES = {
    "builtin": (BUILTIN, "ai-edge-litert"),
    "xnnpack": (XNNPACK, "ai-edge-litert"),
    "tflm": (MICRO, "tflite-micro"),
}
_NPUS = ("ethos-u55", "ethos-u65", "ethos-u85")
_BUILTIN = Table("builtin")
_IMAGES = ((2, 8), (4, 256), (8, 160), (14, 64), (28, 24), (48, 16), (40, 4))  # size and channels
_NPU_IMAGES = (*_IMAGES, (24, 128), (32, 64))  # below these, an NPU waits for weights more than it computes
_TILED_IMAGES = (*_IMAGES, (48, 1), (56, 3), (40, 8), (32, 12), (24, 32), (10, 2), (20, 6), (6, 21))
_LANES = (1, 4, 8, 16, 32)
_DEPTHS = (1, 8)
_NPU_LANES = (8, 16, 32)  # an NPU convolves whole blocks of channels, which few of the sizes above show
_REFITS = 4
_TURNS = 3  # a machine's speed drifts, so each op is timed in several turns
_RESOLUTION = 100  # nanoseconds or cycles; no error is judged relative to less

Sample = tuple[Op, float]
Kernels = dict[str, dict[str, Row]]
Measure = Callable[[Sequence[Op]], list[float | None]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join([*_RUNTIMES, *_NPUS]))
    parser.add_argument("--kinds", nargs="+", default=(), metavar="KIND", help="keep the rows of all other ops")
    parser.add_argument("--cpu", metavar="NAME", help="write a runtime's table for a further CPU, as TABLE-NAME")
    arguments = parser.parse_args()
    for name in arguments.tables or [*_RUNTIMES, *_NPUS]:
        kinds = arguments.kinds
        with Worker() as worker:
            _calibrate_npu(name, kinds) if name in _NPUS else _calibrate_runtime(name, arguments.cpu, kinds, worker)


def _calibrate_runtime(name: str, cpu: str | None, kinds: Collection[str], worker: Worker) -> None:
    runtime, package = _RUNTIMES[name]
    table = Table(name, cpu)
    kernels = _kernels(table, kinds, PRECISIONS, lambda ops: [meters.nanoseconds(runtime, op, worker) for op in ops])
    method = f"nanoseconds on one {platform.machine()} thread, with {package} {version(package)}"
    _write(table, method, _op_versions(worker) if runtime is BUILTIN else {}, kernels)


def _calibrate_npu(name: str, kinds: Collection[str]) -> None:
    accelerator = meter_for(name).name
    kernels = _kernels(Table(name), kinds, ("int8", "int16"), partial(meters.mean_cycles, accelerator))
    for rows in kernels.values():
        if "int8" in rows:
            rows["uint8"] = rows["int8"]  # the same data path
    method = f"cycles on an {accelerator}, as Vela {version('ethos-u-vela')} estimates them"
    _write(Table(name), method, {}, kernels)


def _kernels(table: Table, kinds: Collection[str], precisions: tuple[str, ...], measure: Measure) -> Kernels:
    """With `kinds`, only those are measured anew."""
    name = table.name
    samples: dict[tuple[str, str], list[Sample]] = defaultdict(list)
    for precision in precisions * (1 if name in _NPUS else _TURNS):
        for batch in _batches(name, precision):
            batch = [op for op in batch if not kinds or op.kind in kinds]
            if name != "builtin":
                batch = [op for op in batch if not _BUILTIN.lacks_precision(op)]
            for op, time in zip(batch, measure(batch), strict=True):
                if time is not None:
                    samples[kernel_of(op), precision].append((op, time))
    kept = {k: rows for k, rows in table.rows.items() if k.partition("/")[0] not in kinds} if kinds else {}
    kernels: Kernels = defaultdict(dict, kept)
    errors = []
    for (kernel, precision), seen in sorted(samples.items()):
        row = kernels[kernel][precision] = _fit(seen, _NPU_LANES if name in _NPUS and "DEPTHWISE" in kernel else _LANES)
        errors += [abs(row.price(op) - time) / (time + _RESOLUTION) for op, time in seen]
    print(f"{name}: {len(errors)} times in {len(samples)} rows, with a median error of {median(errors):.0%}")
    return dict(sorted(kernels.items()))


def _batches(name: str, precision: str) -> list[list[Op]]:
    """The ops to measure, a list for each size of image."""
    images = [(TIMED, image) for image in (_NPU_IMAGES if name in _NPUS else _IMAGES)]
    if name in ("builtin", "xnnpack"):
        images += [(TILED, image) for image in _TILED_IMAGES]
    return [[op for build in ops.values() if (op := single_op(build, *image, precision))] for ops, image in images]


def _fit(samples: Sequence[Sample], choices: Sequence[int]) -> Row:
    """The rates, none negative, and the lanes and depth that leave the least relative error."""
    times = np.array([time for _, time in samples])

    def fit(lanes: int, depth: int) -> tuple[float, Row]:
        work = np.array([work_of(op, lanes, depth) for op, _ in samples], float)
        sizes = work.sum(axis=1)
        for _ in range(_REFITS):  # relative to the fit too, or one time near zero would outweigh all others
            rates, residual = nnls(work / sizes[:, None], times / sizes)
            sizes = np.maximum(work @ rates, times) + _RESOLUTION
        return residual, Row(lanes, depth, Work(*(float(f"{rate:.3g}") for rate in rates)))

    return min(fit(lanes, depth) for lanes, depth in product(choices, _DEPTHS))[1]


def _op_versions(worker: Worker) -> dict[str, int]:
    """The newest version of each op that LiteRT loads."""
    newest: dict[str, int] = {}
    for build in TIMED.values():
        op = single_op(build, 4, 8, "float32")
        if op is not None and op.kind not in newest:
            model = model_of(results_of(op))._copy()
            (placed,) = model.ops()
            while meters.takes(BUILTIN, model, worker):
                newest[op.kind] = placed.version
                assign(placed, version=placed.version + 1)
    return dict(sorted(newest.items()))


def _write(table: Table, method: str, versions: dict[str, int], kernels: Kernels) -> None:
    """One line for each kernel, so that a new calibration makes a readable diff."""
    columns = ["lanes", "depth", *Work._fields]
    head = {"version": FORMAT_VERSION, "method": method, "row": columns, "op_versions": versions}
    lines = [
        f'  "{kernel}": '
        + json.dumps({p: [row.lanes, row.depth, *(rate or 0 for rate in row.rates)] for p, row in rows.items()})
        for kernel, rows in kernels.items()
    ]
    fields = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    fields.append(' "kernels": {\n' + ",\n".join(lines) + "\n }")
    table.path.write_text("{\n" + ",\n".join(fields) + "\n}\n")


if __name__ == "__main__":
    main()
