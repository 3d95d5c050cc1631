"""The compute ops that circlefuse leaves in each model, beside those that other optimizers leave.

    python benchmarks/peers.py FOLDER [--table FILE.tsv] [--peer PYTHON] [--requantize] [--no-verify]

`--table` holds results measured before: the columns `file` (relative to FOLDER) and `compute_ops`, and one for each
optimizer, with the ops left or a word such as "failed". Only its files are then measured.
`--peer` is an interpreter that has litert-converter. Its result counts if it computes what the source does.
The exit status is 1 if circlefuse fails on a model.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

from scale import CONVERTER

import circlefuse
from circlefuse.errors import CirclefuseError

OURS, LIVE_PEER = "circlefuse", "litert_converter"
PEER_SECONDS = 300


def compute_ops(model):
    return sum(1 for _ in circlefuse.load(model).compute_ops())


def read_table(path):
    """For each file, what each optimizer left."""
    with path.open(encoding="utf-8-sig", newline="") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    if not rows or "file" not in rows[0]:
        sys.exit(f"{path} has no column named file, or no rows")
    return {
        row["file"]: {
            name: int(left) if left.isdigit() else left
            for name, left in row.items()
            if name not in ("file", "compute_ops") and name and left
        }
        for row in rows
    }


def left_by_us(path, options):
    try:
        result = circlefuse.optimize(path, requantize=options.requantize, verify=options.verify)
    except CirclefuseError as error:
        print(f"{path}: {error}", file=sys.stderr)
        return "failed"
    return compute_ops(result.model)


def left_by_converter(path, python, requantize):
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "source.tflite"), Path(folder, "output.tflite")
        try:
            circlefuse.save(path, source)
            command = [python, "-c", CONVERTER, source, output]
            subprocess.run(command, check=True, capture_output=True, timeout=PEER_SECONDS)
            status = circlefuse.compare(source, output, requantize=requantize).status
        except (CirclefuseError, subprocess.SubprocessError):
            return "failed"
        return {"failed": "wrong", "inconclusive": "unchecked"}.get(status) or compute_ops(output)


def measure(path, known, options):
    """The model's compute ops and what each optimizer leaves; None if it is no model."""
    try:
        before = compute_ops(path)
    except CirclefuseError as error:
        print(error, file=sys.stderr)
        return None
    live = {LIVE_PEER: left_by_converter(path, options.peer, options.requantize)} if options.peer else {}
    return before, {OURS: left_by_us(path, options)} | known | live


def removed(before, left):
    """An optimizer that fails, or adds ops, is taken to have left the model as it was."""
    return max(before - left, 0) if isinstance(left, int) else 0


def summarize(results, names):
    peers = [name for name in names if name != OURS]
    print(f"\n{len(results)} models with {sum(before for before, _ in results.values()):,} compute ops. Removed:")
    for name in names:
        print(f"  {sum(removed(before, left.get(name)) for before, left in results.values()):7,}  {name}")
    if peers:
        best = {file: max(removed(before, left.get(p)) for p in peers) for file, (before, left) in results.items()}
        behind = [file for file, (before, left) in results.items() if removed(before, left[OURS]) < best[file]]
        print(f"  {sum(best.values()):7,}  the best peer on each model")
        print(f"Behind the best peer on {len(behind)}{': ' if behind else '.'}{', '.join(behind)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--table", type=Path)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--requantize", action="store_true")
    parser.add_argument("--no-verify", dest="verify", action="store_false")
    options = parser.parse_args()

    if options.table:
        files = read_table(options.table)
    else:
        paths = sorted(path for path in options.folder.rglob("*") if path.suffix.lower() in (".tflite", ".circle"))
        files = {path.relative_to(options.folder).as_posix(): {} for path in paths}
    if not files:
        sys.exit(f"there are no models in {options.folder}")
    names = [OURS, *(name for known in files.values() for name in known), *([LIVE_PEER] if options.peer else [])]
    names = list(dict.fromkeys(names))

    print("file", "compute_ops", *names, sep="\t")
    results = {}
    for file, known in files.items():
        if result := measure(options.folder / file, known, options):
            before, left = results[file] = result
            print(file, before, *(left.get(name, "-") for name in names), sep="\t", flush=True)
    summarize(results, names)
    return len(results) < len(files) or any(left[OURS] == "failed" for _, left in results.values())


if __name__ == "__main__":
    sys.exit(main())
