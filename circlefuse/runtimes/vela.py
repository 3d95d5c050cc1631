"""Cycles, SRAM and CPU fallbacks on an Ethos-U, as Arm's compiler estimates them."""

import csv
import math
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from circlefuse.errors import ModelError, UsageError
from circlefuse.formats import read_model
from circlefuse.ir import Blob, Model, Source
from circlefuse.limits import current_limits, exceeded
from circlefuse.runtimes import extras
from circlefuse.runtimes.compiler import Compiler, Estimate
from circlefuse.runtimes.placement import Placement, placement_in_compiled
from circlefuse.runtimes.profiler import Event
from circlefuse.runtimes.runnable import stage
from circlefuse.runtimes.worker import RunError, Worker

_PARTITION = "CUSTOM:ethos-u"
_OPTIONS = frozenset(["arena-cache-size", "config", "memory-mode", "optimise", "system-config", "tensor-allocator"])


@dataclass(frozen=True)
class Vela(Compiler):
    accelerator: str
    """As Vela's --accelerator-config takes it."""
    options: tuple[tuple[str, str], ...] = ()
    """Its other flags without their dashes, each with its value."""

    method = "Vela's estimate; ops on the CPU count for nothing"
    memory_name = "SRAM"
    extra = extras.ETHOS_U

    @property
    def name(self) -> str:
        return self.accelerator

    @property
    def command(self) -> str:
        """What compiles a model to the figures that are estimated here."""
        return shlex.join(["vela", "MODEL.tflite", *self._flags(self.options)])

    def with_options(self, options: Mapping[str, str]) -> "Vela":
        given = {name.lstrip("-").replace("_", "-"): str(value) for name, value in options.items()}
        if unknown := sorted(given.keys() - _OPTIONS):
            raise UsageError(f"Vela takes no option {unknown[0]!r} here; choose from {', '.join(sorted(_OPTIONS))}")
        if "optimise" in given:
            given["optimise"] = given["optimise"].capitalize()
        return replace(self, options=tuple((dict(self.options) | given).items()))

    def _flags(self, options: Iterable[tuple[str, str]]) -> list[str]:
        return [f"--{name}={value}" for name, value in (("accelerator-config", self.accelerator), *options)]

    def estimate(self, model: Model, worker: Worker) -> Estimate:
        with tempfile.TemporaryDirectory(prefix="circlefuse-") as folder:
            self._compile(Path(stage(model, "tflite", "compiled", worker)), Path(folder))
            return _read_results(model, Path(folder))

    def estimate_layers(self, model: Model, worker: Worker) -> tuple[list[Event], Placement]:
        """The cycles of each of Vela's own ops, with the kind and the index of the op that it was made from."""
        with tempfile.TemporaryDirectory(prefix="circlefuse-") as folder:
            self._compile(Path(stage(model, "tflite", "compiled", worker)), Path(folder), "--enable-debug-db")
            return _read_layers(Path(folder)), _read_results(model, Path(folder)).placement

    def _compile(self, path: Path, folder: Path, *flags: str) -> None:
        (folder / "model.tflite").symlink_to(path.resolve())  # Vela tells the format by the extension
        command = [sys.executable, "-P", "-m", "ethosu.vela", "model.tflite", "--output-dir", ".", *flags]
        # A configuration that is no file here is one of Vela's own, such as Arm/vela.ini.
        command += self._flags(
            (k, os.path.abspath(v) if k == "config" and os.path.isfile(v) else v) for k, v in self.options
        )
        timeout = current_limits().time if math.isfinite(current_limits().time) else None
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=timeout)
        except subprocess.TimeoutExpired:
            raise exceeded("time", "Vela took too much time") from None
        if done.returncode:
            lines = (done.stderr.strip() or done.stdout.strip()).splitlines() or [""]
            how = f"crashed (signal {-done.returncode})" if done.returncode < 0 else "failed"
            raise RunError(f"Vela {how}: {lines[-1].strip()[:300]}")


def _read_results(source: Model, folder: Path) -> Estimate:
    try:
        compiled = read_model(Source(Blob((folder / "model_vela.tflite").read_bytes())))
        with next(folder.glob("model_summary_*.csv")).open(newline="") as file:
            summary = next(csv.DictReader(file))
        memory, cycles = round(float(summary["sram_memory_used"]) * 1024), round(float(summary["cycles_total"]))
    except (OSError, StopIteration, KeyError, ValueError, ModelError) as error:
        raise RunError(f"Vela's results cannot be read: {error!r}") from None
    return Estimate(cycles, memory, placement_in_compiled(source, compiled, _PARTITION))


def _read_layers(folder: Path) -> list[Event]:
    """The debug database is XML around tables of CSV."""
    try:
        root = ElementTree.parse(folder / "model_debug.xml").getroot()
        tables = {table.get("name"): csv.DictReader((table.text or "").strip().splitlines()) for table in root}
        sources = {row["id"]: (row["operator"], int(row["ext_key"])) for row in tables["source"]}
        rows = ((sources.get(row["source_id"], ("", None)), row["op_cycles"]) for row in tables.get("perf", ()))
        return [Event(kind, int(cycles), node) for (kind, node), cycles in rows]
    except (OSError, KeyError, TypeError, ValueError, ElementTree.ParseError) as error:
        raise RunError(f"Vela's results cannot be read: {error!r}") from None
