"""Rewriting under verification: check the result, and if it is off, find the rewrite to blame."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from circlefuse.errors import VerificationError
from circlefuse.formats import finished
from circlefuse.ir import Decline, Model, require
from circlefuse.rewrite import Journal, Patch, Settings, replay, rewrite
from circlefuse.rewrite.gates import gate_of
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.worker import Worker
from circlefuse.verify.baseline import Baseline
from circlefuse.verify.device import baselines
from circlefuse.verify.interface import interface_changes
from circlefuse.verify.outcome import Check, Verification
from circlefuse.verify.patches import Identity, subject_of
from circlefuse.verify.probes import Values
from circlefuse.verify.rewrites import SingleRewrites
from circlefuse.verify.samples import Samples, sample_calls
from circlefuse.verify.tolerance import Tolerance, allowed_between, for_encodings

_SINGLE_VETOES = 4  # after that many, everything that rounds from there on is declined at once


class WrongRewriteError(VerificationError):
    def __init__(self, patch: Patch, patches: Sequence[Patch], check: Check) -> None:
        self.patches, self.check = patches[: patches.index(patch) + 1], check
        where = f" on {check.runtime}" if check.runtime else ""
        super().__init__(
            f"rewrite {len(self.patches)}, {subject_of(patch)}, is wrong{where}: {check.detail}. "
            f"Nothing was written; --skip {patch.rule} leaves it out"
        )


class _Stage(NamedTuple):
    """One way to hold a whole model against the source."""

    compare: Callable[[Model, Tolerance], list[Check]]
    runtime: Runtime | None = None
    """The runtime that it stands for, if that is one beyond the CPU."""


class Verifier:
    """Holds results against one source: their interface, then their outputs on the CPU and on each of `runtimes`."""

    def __init__(
        self,
        source: Model,
        worker: Worker,
        samples: Samples | None = None,
        each: bool = False,
        runtimes: Iterable[Runtime] = (),
    ) -> None:
        if samples is not None:
            sample_calls(source, samples)  # wrong samples are an error even if nothing is rewritten
        cpu, further = Baseline(source, worker, samples=samples), list(runtimes)
        self._source = source
        self._others = baselines(cpu, further)
        self._stages = [
            _Stage(self._compare_interfaces),
            _Stage(cpu.compare),
            *(_Stage(other.compare, other.runtime) for other in self._others),
        ]
        self._single = SingleRewrites(cpu, further, each)
        self._vetoed: dict[Identity | str, str] = {}
        """Rewrites and whole rules that are declined from now on, each with the reason."""
        self._permitted: set[Identity] | None = None
        """After too many vetoes, the only rewrites that may still round."""
        self._left_out: list[Check] = []

    def compare(self, result: Model, requantized: bool = False) -> Verification:
        """Check any model as a whole."""
        return self._compare(result, allowed_between(self._source, result, requantized), requantized)[0]

    def rewrite(self, settings: Settings) -> tuple[Model, Journal, Verification]:
        """Raises VerificationError for a wrong rewrite. A right one that upsets the model is declined."""
        settings = replace(settings, gates=(*settings.gates, gate_of(self._gate)))
        while True:
            result, journal = rewrite(self._source, settings)
            if not journal.changed:
                return result, journal, self.unchanged()
            if verification := self._verified(finished(result)[0], journal.patches):
                return result, journal, verification

    def unchanged(self) -> Verification:
        """For a source that is given back as it is. The user's runtimes must still take some of it."""
        named = [other for other in self._others if other.runtime.is_requested or other.runtime.is_optional_device]
        allowed = for_encodings(self._source, self._source, False)
        checks = [check for other in named for check in other.compare(self._source, allowed)]
        if failure := Verification(tuple(checks)).failure:
            raise _off_from_the_start(failure)
        delegates = filter(None, (other.delegation(self._source) for other in named))
        return Verification((*checks, *self._left_out), delegates=tuple(delegates))

    def _verified(self, result: Model, patches: Sequence[Patch]) -> Verification | None:
        """None if a rewrite had to be vetoed."""
        requantized = any(patch.requantizes for patch in patches)
        allowed = allowed_between(self._source, result, requantized)
        whole, stage = self._compare(result, allowed, requantized)
        if failure := whole.failure:
            self._blame(patches, self._first_off(patches, stage, allowed, failure), failure, stage.runtime)
            return None
        rewrites = []
        for patch, check in self._single.checks(result, patches, whole):
            if check.status == "failed":
                self._blame(patches, patch, check, None)
                return None
            rewrites.append(check)
        return replace(whole, model=(*whole.model, *self._left_out), rewrites=tuple(rewrites))

    def _compare(self, result: Model, allowed: Tolerance, requantized: bool) -> tuple[Verification, _Stage]:
        """The checks of each stage until one fails, and the last stage."""
        whole = Verification(requantized=requantized)
        for stage in self._stages:
            whole = replace(whole, model=(*whole.model, *stage.compare(result, allowed)))
            if whole.failure:
                return whole, stage
        delegates = filter(None, (other.delegation(result) for other in self._others))
        return replace(whole, delegates=tuple(delegates)), stage

    def _compare_interfaces(self, result: Model, _: Tolerance) -> list[Check]:
        change = next(interface_changes(self._source, result), None)
        return [Check("the interface", "", "failed", change)] if change else []

    def _first_off(self, patches: Sequence[Patch], stage: _Stage, allowed: Tolerance, failure: Check) -> Patch:
        """The first rewrite after which the model fails in this stage."""

        def is_off(count: int) -> bool:
            checks = stage.compare(finished(replay(self._source, patches[:count]))[0], allowed)
            return any(check.status == "failed" for check in checks)

        if count := bisect_left(range(len(patches)), True, key=is_off):
            return patches[count - 1]
        raise _off_from_the_start(failure)

    def _blame(self, patches: Sequence[Patch], guilty: Patch, failure: Check, runtime: Runtime | None) -> None:
        """Raise if the rewrite is wrong, or on a runtime that the user named. Otherwise keep it out of the next run."""
        if runtime is not None:
            if runtime.is_requested or guilty.rule in self._vetoed:
                raise WrongRewriteError(guilty, patches, failure)
            detail = f"the rule was left out, since with it {failure.detail}"
            self._vetoed[guilty.rule] = f"on {failure.runtime}, {detail}"
            self._left_out.append(Check(guilty.rule, failure.runtime, "inconclusive", detail))
            return
        alone = self._single.check(guilty) if guilty.results else failure
        if alone.status == "passed":
            cause = "a runtime goes wrong on the model with it" if guilty.exact else "the model magnifies its rounding"
            reason = f"it is right by itself, but {cause}: on {failure.runtime}, {failure.detail}"
        else:
            shown = alone if alone.status == "failed" else failure
            if guilty.exact or not _is_on_further_probe(shown):
                raise WrongRewriteError(guilty, patches, shown)
            reason = f"on {shown.probes[0]}, {shown.detail}"
            self._left_out.append(Check.left_out(subject_of(guilty), shown.runtime, reason))
        self._vetoed[Identity.of(guilty)] = reason
        if len(self._vetoed) >= _SINGLE_VETOES:
            self._permitted = {Identity.of(patch) for patch in patches[: patches.index(guilty)]}

    def _gate(self, patch: Patch) -> None:
        if self._vetoed:
            identity = Identity.of(patch)
            if reason := self._vetoed.get(patch.rule) or self._vetoed.get(identity):
                raise Decline(reason)
            is_permitted = patch.exact or self._permitted is None or identity in self._permitted
            require(is_permitted, "the model magnifies the rounding of the rewrites before it")
        if patch.requantizes:
            check = self._single.check(patch)
            require(check.status != "failed", f"run by itself: {check.detail}")


def _is_on_further_probe(check: Check) -> bool:
    """Such inputs may never occur, so a rewrite that rounds badly on them is risky and not shown to be wrong."""
    return bool(check.probes) and check.probes[0] != Values.NORMAL.value


def _off_from_the_start(failure: Check) -> VerificationError:
    return VerificationError(f"the model is off before any rewrite, on {failure.runtime}: {failure.detail}")
