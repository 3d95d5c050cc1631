"""Running the rewrites of one source by themselves: which need it, and by which check."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from functools import cached_property

from circlefuse.errors import LimitError
from circlefuse.ir import Array, Const, Model, Tensor
from circlefuse.ir.origin import sources_of
from circlefuse.limits import current_limits
from circlefuse.rewrite import Patch, Tag
from circlefuse.runtimes.litert import BUILTIN
from circlefuse.runtimes.observing import capture
from circlefuse.runtimes.runnable import defined_ops
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.worker import RunError
from circlefuse.verify.baseline import Baseline
from circlefuse.verify.coverage import unwitnessed
from circlefuse.verify.outcome import Check, Verification
from circlefuse.verify.patches import Identity, check_patch, subject_of
from circlefuse.verify.requantized import check_in_steps, has_quantized_data
from circlefuse.verify.tolerance import FLOAT, rounding_of


class SingleRewrites:
    def __init__(self, cpu: Baseline, runtimes: Sequence[Runtime], each: bool) -> None:
        """With `each`, all are run. One that saves memory also runs on those of `runtimes` that plan an arena."""
        self._cpu, self._each = cpu, each
        self._with_arena = [runtime for runtime in runtimes if runtime.has_arena and not runtime.absence]
        self._known: dict[Identity, Check] = {}

    def check(self, patch: Patch) -> Check:
        """It is run once, though each veto makes the rewrites again."""
        identity = Identity.of(patch)
        if identity not in self._known:
            self._known[identity] = self._run(patch)
        return self._known[identity]

    def checks(self, result: Model, patches: Sequence[Patch], whole: Verification) -> Iterator[tuple[Patch, Check]]:
        """Those of the rewrites that the whole model says too little about."""
        deadline = time.monotonic() + current_limits().time
        for patch in self._in_doubt(result, patches, whole):
            if self._each or patch.requantizes or time.monotonic() < deadline:
                yield patch, self.check(patch)
            else:
                yield patch, Check.left_out(subject_of(patch), "", "the time limit was reached")

    def _run(self, patch: Patch) -> Check:
        worker = self._cpu.source.worker
        try:
            if patch.requantizes and has_quantized_data(patch):
                return check_in_steps(patch, self._activations, worker)
            return check_patch(patch, worker, self._with_arena if Tag.SAVES_MEMORY in patch.tags else ())
        except LimitError as error:
            return Check.left_out(subject_of(patch), "", error)

    def _in_doubt(self, result: Model, patches: Sequence[Patch], whole: Verification) -> list[Patch]:
        source, names = self._cpu.source.model, [runtime.name for runtime in self._cpu.runtimes]
        on_cpu = [check for check in whole.model if check.runtime in names]
        is_inexact = any((check.error or 0) > FLOAT.limit for check in on_cpu)
        is_unproven = not any(check.status == "passed" for check in on_cpu) or bool(whole.warnings)
        runnable = [patch for patch in patches if patch.results]
        if self._each or is_inexact or is_unproven or defined_ops(result):
            return runnable
        # Narrow weights need a tolerance so wide that a small mistake could hide in it.
        is_coarse = rounding_of(source.ops()) != FLOAT or whole.requantized
        unseen = unwitnessed(source, self._cpu.all_outputs())
        return [
            patch
            for patch in runnable
            if Tag.SAVES_MEMORY in patch.tags
            or (is_coarse and not patch.exact)
            or not unseen.isdisjoint(sources_of([patch.root.origin]))
        ]

    @cached_property
    def _activations(self) -> list[dict[Tensor, Array]]:
        """The real tensors of the source's main graph in its first two calls, if it runs."""
        source, trial = self._cpu.source, self._cpu.trials[0]
        graph = source.model.graphs[0]
        tensors = [*graph.inputs, *(tensor for op in graph.nodes() for tensor in op.outputs)]
        if not isinstance(self._cpu.outputs(trial, BUILTIN), str):
            calls = [call for call in trial.calls if call.signature is None][:2]
            with contextlib.suppress(LimitError, RunError):
                return capture(source, calls, (t for t in tensors if t.type.is_real and not isinstance(t, Const)))
        return []
