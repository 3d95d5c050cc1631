"""One rewrite by itself. A patch's two sides are two tiny models, which run even if the whole cannot."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlefuse.ir import Array, Const, Decline, Model, Op, SourceOp, TensorType
from circlefuse.ir.build import free_tensors
from circlefuse.ir.origin import sources_of
from circlefuse.rewrite import Patch
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.runtime import Call, Runtime
from circlefuse.runtimes.worker import Worker
from circlefuse.verify import tolerance
from circlefuse.verify.baseline import Baseline
from circlefuse.verify.definition import hybrid_weights
from circlefuse.verify.excerpts import excerpt
from circlefuse.verify.outcome import Check
from circlefuse.verify.probes import Style, Values
from circlefuse.verify.tolerance import Tolerance
from circlefuse.verify.trials import CONSTANT

_STYLES = (Style(batch=2), Style(), Style(size=32), Style(indices=1))
# Not zeros or ones: a rule may know from the ops before the patch that its inputs are never that.
_FURTHER = (Values.UNIT, Values.PIXELS, Values.SHIFTED, Values.IDS)


class Identity(NamedTuple):
    """Names a rewrite across runs. A rule may be tried on the same ops in several forms, so its new ops count too."""

    rule: str
    sources: tuple[SourceOp, ...]
    matched: tuple[tuple[str, str], ...]
    new: tuple[tuple[str, tuple[TensorType, ...]], ...]

    @classmethod
    def of(cls, patch: Patch) -> "Identity":
        return cls(
            patch.rule,
            tuple(sources_of(op.origin for op in patch.matched)),
            tuple((op.kind, op.name) for op in patch.matched),
            tuple((op.kind, tuple(op.types)) for op in patch.new),
        )


def subject_of(patch: Patch) -> str:
    return f"{patch.rule} on {patch.root.name!r}"


def sides_of(patch: Patch) -> tuple[Model, Model]:
    """The old and the new ops as models with the same inputs."""
    old = set(patch.old)
    before, after = patch.matched, [*(op for op in patch.matched if op not in old), *patch.new]
    sides = (before, list(patch.results)), (after, list(patch.results.values()))
    inputs = list(dict.fromkeys(tensor for ops, outputs in sides for tensor in free_tensors(ops, outputs)))
    first, second = (Model([*excerpt(ops, inputs, outputs).graphs, *patch.callees]) for ops, outputs in sides)
    return first, second


def check_patch(patch: Patch, worker: Worker, also: Sequence[Runtime] = ()) -> Check:
    """Run both sides of a patch that keeps every quantized value: on the CPU, and `also` at its stored shapes."""
    before, after = sides_of(patch)
    styles = (Style(),) if also else _STYLES
    baseline = Baseline(before, worker, [*also, BUILTIN], styles=styles, further=_FURTHER, name="old")
    both = [*patch.matched, *patch.new]
    by_definition = _allowed(patch, [op for op in both if not hybrid_weights(op)]) if _is_comparable(patch) else None
    checks = baseline.compare(after, _allowed(patch, both), by_definition)
    first = next((check for check in checks[: len(also)] if check.status == "passed"), checks[len(also)])
    check = next((check for check in checks if check.status == "failed"), first)
    # A constant is all there is to compare when the rewrite's very purpose was to compute one.
    if check.detail == CONSTANT and all(isinstance(result, Const) for result in patch.results.values()):
        check = replace(check, status="passed", detail="the constant is right")
    return replace(check, subject=subject_of(patch))


def run_side(side: Model, calls: Sequence[Call], worker: Worker) -> list[list[Array]]:
    return Runnable(side, "side", worker).run(BUILTIN, calls)


def _allowed(patch: Patch, rounding_ops: Sequence[Op]) -> Tolerance:
    allowed = tolerance.FLOAT if patch.exact else tolerance.rounding_of(rounding_ops)
    return tolerance.ONE_REWRITE.get(allowed, allowed)._replace(exact_integers=True)


def _is_comparable(patch: Patch) -> bool:
    """Whether float copies of the hybrid weights must give both sides the same outputs.

    Not if an earlier rewrite rounded the weights, since this one may have started from either value.
    """
    try:
        weights = filter(None, map(hybrid_weights, patch.matched))
        return all(np.array_equal(each.values, each.rounded_values) for each in weights)
    except Decline:
        return False
