"""How many planted faults verification catches, for each encoding.

    python benchmarks/faults.py FOLDER [--models N] [--faults N] [--most-products N]

A fault is one changed weight, bias, option or activation in one op of a model, which `verify` must then tell from the
original. A wrong rule is such a fault in the ops that one real rewrite makes, which `optimize` must then refuse or
decline. Only faults that change an output count. The exit status is 1 if under 95% are caught in some encoding.
"""

import argparse
import contextlib
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import circlefuse
from circlefuse import ops
from circlefuse.api.settings import all_rules, settings_for
from circlefuse.formats import finished
from circlefuse.ir import FLOAT16, Const, Decline
from circlefuse.ir.build import decoder_of
from circlefuse.ir.sealed import assign
from circlefuse.rewrite import rewrite
from circlefuse.rewrite.gates import gate_of
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.runtime import Call
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.targets.portable import PORTABLE
from circlefuse.verify.verifier import Verifier

GOAL = 0.95
LEAST_CHANGE = 1e-3  # of an output's peak
WRONG_RULE = "wrong rule"


def encoding_of(model):
    if any(tensor.type.quant for op in model.compute_ops() for tensor in op.outputs):
        return "quantized"
    stored = [t.storage.type for op in model.compute_ops() for t in op.input_tensors if isinstance(t, Const)]
    if any(type.quant or type.dtype.numpy is None for type in stored):
        return "hybrid"
    return "float16" if any(type.dtype is FLOAT16 for type in stored) else "float32"


def moved(const, rng):
    """The constant with one element moved towards zero, or past it, by half of the largest."""
    storage = const.storage
    raw = storage.raw.copy()
    place, zero = rng.integers(raw.size), storage.type.quant.zero_point if storage.type.quant else 0
    values = raw.astype(np.float64).ravel() - zero
    amount = np.abs(values).max() / 2 or (0.1 if raw.dtype.kind == "f" else 100)
    value = values[place] - np.copysign(amount, values[place]) + zero
    raw.flat[place] = value if raw.dtype.kind == "f" else np.clip(value, *storage.type.dtype.limits)
    new = Const.from_raw(raw, storage.type.quant)
    return new if storage is const else new.decoded()


def weight(op, rng):
    if isinstance(op, ops.Linear) and isinstance(op.weights, Const):
        return replace(op, weights=moved(op.weights, rng))
    return None


def bias(op, rng):
    shift = op.bias if isinstance(op, ops.Linear) else op.inputs[1] if isinstance(op, ops.Add | ops.Sub) else None
    if isinstance(shift, Const) and op.type.is_real:
        return op.with_inputs([moved(shift, rng) if value is shift else value for value in op.inputs])
    return None


def option(op, _):
    if isinstance(op, ops.Convolution) and op.padding is ops.Padding.SAME and op.kernel[1] > 1 and op.stride == (1, 1):
        return replace(op, dilation=(op.dilation[0], op.dilation[1] + 1))
    if isinstance(op, ops.Softmax):
        return replace(op, beta=op.beta * 1.05)
    if isinstance(op, ops.LeakyRelu):
        return replace(op, alpha=op.alpha * 1.05)
    if isinstance(op, ops.Gelu):
        return replace(op, approximate=not op.approximate)
    if isinstance(op, ops.Resize):
        return replace(op, half_pixel_centers=not op.half_pixel_centers, align_corners=False)
    return None


def activation(op, _):
    if isinstance(op, ops.Fusable) and op.type.is_real:
        is_relu6 = op.activation is ops.Activation.RELU6
        wrong = ops.Activation.RELU6 if op.activation is ops.Activation.RELU else ops.Activation.RELU
        return replace(op, activation=ops.Activation.RELU if is_relu6 else wrong)
    return None


FAULTS = (weight, bias, option, activation)


def planted(fault, positions, seed):
    """One of the ops, and the ops that take its place with their positions; None if the fault fits none."""
    rng = np.random.default_rng(seed)
    for op in rng.permutation(np.array(list(positions), object)):
        with contextlib.suppress(Decline):  # packed weights
            if (wrong := fault(op, rng)) is not None:
                wrong = wrong._rewired(wrong.inputs, op.outputs)
                assign(wrong, version=op.version, origin=op.origin)
                fresh = [t for t in wrong.input_tensors if t not in op.input_tensors and t.source is not None]
                return op, {new: (*positions[op], i) for i, new in enumerate([*map(decoder_of, fresh), wrong])}
    return None


class Subject:
    """A model to plant faults in. Whether one changes an output is seen on inputs that the verifier never uses."""

    def __init__(self, model, worker):
        self.model, self.worker = model, worker
        rng = np.random.default_rng(1)
        draws = (rng.standard_normal, rng.random, lambda shape: rng.uniform(0, 255, shape))
        inputs = model.graphs[0].inputs
        self.calls = [Call(None, {str(i): self._input(t, draw, rng) for i, t in enumerate(inputs)}) for draw in draws]
        self.outputs = self._run(model)
        self.verifier = Verifier(model, worker)
        self.settings = settings_for(all_rules(()), PORTABLE, False, (), (), (), False)

    def with_fault(self, fault, seed):
        """Whether it is caught; None if it cannot be planted, or changes nothing."""
        faulty = self.model._copy()
        graph = faulty.graphs[0]
        if (change := planted(fault, {op: graph.position(op) for op in graph.nodes()}, seed)) is None:
            return None
        graph._replace([change[0]], change[1])
        faulty = circlefuse.load(circlefuse.to_bytes(faulty))
        return self.verifier.compare(faulty).status == "failed" if self._differs(self.outputs, faulty) else None

    def with_wrong_rule(self, seed):
        sound, journal = rewrite(self.model, self.settings)
        rng = np.random.default_rng(seed)
        choices = [(p.rule, p.root.name, f) for p in journal.patches for f in FAULTS if planted(f, p.new, seed)]
        if not choices:
            return None
        *victim, fault = choices[rng.integers(len(choices))]
        spoiled = []

        def spoil(patch):
            if [patch.rule, patch.root.name] == victim and (change := planted(fault, patch.new, seed)):
                pieces = (change[1] if op is change[0] else {op: place} for op, place in patch.new.items())
                patch.new = {op: place for piece in pieces for op, place in piece.items()}
                spoiled.append(patch)

        settings = replace(self.settings, gates=(*self.settings.gates, gate_of(spoil)))
        if not self._differs(self._run(finished(sound)[0]), finished(rewrite(self.model, settings)[0])[0]):
            return None
        try:
            _, journal, _ = Verifier(self.model, self.worker).rewrite(settings)
        except circlefuse.VerificationError:
            return True
        return not any(patch in spoiled for patch in journal.patches)

    def _differs(self, outputs, faulty):
        try:
            pairs = zip(outputs, self._run(faulty), strict=True)
        except RunError:
            return False  # a model that does not run is too easy to catch
        with np.errstate(invalid="ignore"):
            return any(
                a.shape == b.shape and (abs(a - b) > LEAST_CHANGE * abs(a).max(initial=0)).any() for a, b in pairs
            )

    def _run(self, model):
        runs = Runnable(model, "planted", self.worker).run(BUILTIN, self.calls)
        return [output.astype(np.float64) for run in runs for output in run if output.dtype.kind in "biuf"]

    @staticmethod
    def _input(tensor, draw, rng):
        dtype = tensor.type.dtype.numpy
        shape = [size if size >= 0 else 32 if axis else 1 for axis, size in enumerate(tensor.type.shape)]
        if dtype is None:
            raise RunError("it takes text")
        if dtype.kind == "f":
            return np.asarray(draw(shape), dtype)
        bounds = tensor.type.dtype.limits if tensor.type.quant or dtype == np.uint8 else (0, 1)
        return np.asarray(rng.integers(*bounds, shape, endpoint=True), dtype)


def subjects(folder, count, most_products, worker):
    """Up to `count` models of each encoding that have weights and a fixed size, and run, in a seeded order."""
    paths = sorted(folder.rglob("*.tflite"))
    taken = Counter()
    for path in np.random.default_rng(0).permutation(paths):
        with contextlib.suppress(circlefuse.CirclefuseError, RunError):
            model = circlefuse.load(path)
            encoding = encoding_of(model)
            products = [op.multiply_accumulates for op in model.ops() if isinstance(op, ops.Linear)]
            is_small = sum(products) <= most_products and all(
                -1 not in t.type.shape[1:] for t in model.graphs[0].inputs
            )
            if taken[encoding] < count and len(products) > 1 and is_small:
                subject = Subject(model, worker)
                taken[encoding] += 1
                yield path, encoding, subject


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", type=int, default=8, help="of each encoding")
    parser.add_argument("--faults", type=int, default=4, help="of each kind, in each model")
    parser.add_argument("--most-products", type=float, default=2e8, help="models that multiply more are left out")
    options = parser.parse_args()
    caught, kinds = defaultdict(lambda: defaultdict(list)), [*(fault.__name__ for fault in FAULTS), WRONG_RULE]
    models = Counter()
    with Worker() as worker:
        for path, encoding, subject in subjects(options.folder, options.models, options.most_products, worker):
            models[encoding] += 1
            for seed in range(options.faults):
                outcomes = [*(subject.with_fault(fault, seed) for fault in FAULTS), subject.with_wrong_rule(seed)]
                for kind, outcome in zip(kinds, outcomes, strict=True):
                    caught[encoding][kind] += [] if outcome is None else [outcome]
                    if outcome is False:
                        print(f"missed: {kind} {seed} in {path} ({encoding})", file=sys.stderr)
    if not models:
        sys.exit(f"{options.folder} holds no model to plant faults in")
    print("encoding", "models", *kinds, "all", sep="\t")
    shares = []
    for encoding, by_kind in sorted(caught.items()):
        every = [outcome for kind in kinds for outcome in by_kind[kind]]
        shares.append(sum(every) / max(len(every), 1))
        counts = (f"{sum(each)} of {len(each)}" for each in (*by_kind.values(), every))
        print(encoding, models[encoding], *counts, f"{shares[-1]:.1%}", sep="\t")
    sys.exit(min(shares) < GOAL)


if __name__ == "__main__":
    main()
