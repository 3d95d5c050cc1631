"""Running an edited model against its source."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from circlefuse.edit import translation
from circlefuse.edit.plan import Entry, Plan, entry_graphs
from circlefuse.errors import UsageError
from circlefuse.formats.declarations import declared_type, declares_rank
from circlefuse.ir import Array, Graph, Model, Tensor, TensorType
from circlefuse.ir.sealed import assign
from circlefuse.ir.types import may_be_equal
from circlefuse.runtimes.litert import BUILTIN, XNNPACK
from circlefuse.runtimes.observing import Interpreting, capture, shapes_after
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.runtime import Call
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify import probes
from circlefuse.verify.outcome import Check
from circlefuse.verify.samples import Samples, sample_trial
from circlefuse.verify.tolerance import Tolerance, for_encodings
from circlefuse.verify.trials import Outputs, Trial, by_output, judge

_Values = list[dict[Tensor, Array]]
"""For each call, what the source's tensors held."""


def check_edit(source: Model, result: Model, plan: Plan, worker: Worker, samples: Samples | None) -> list[Check]:
    """Both models are fresh readings of their files. The source's inputs are given the pinned shapes here."""
    if fault := next(translation.interface_faults(source, result, plan), None):
        return [Check("the interface", "", "failed", fault)]
    try:
        return list(_Checker(source, result, plan, worker).checks(samples))
    except RunError as error:
        return [Check("the model", "", "inconclusive", f"the source does not run: {error}")]


class _Checker:
    def __init__(self, source: Model, result: Model, plan: Plan, worker: Worker) -> None:
        self._source, self._result, self._plan = source, result, plan
        self._before, self._after = Runnable(source, "source", worker), Runnable(result, "result", worker)
        self._before.path(BUILTIN)  # written before its inputs are pinned

    def checks(self, samples: Samples | None) -> Iterator[Check]:
        for trial, values in self._trials(samples):
            yield self._compare(trial, values, BUILTIN)
            if not self._plan.entries[0].is_cut:  # a delegate keeps its inner tensors to itself
                yield self._compare(trial, values, XNNPACK)
            if self._plan.pins_shapes and (check := self._check_shapes(self._translated(trial, values))):
                yield check

    def _trials(self, samples: Samples | None) -> list[tuple[Trial, _Values]]:
        """Each with what the source computes in it on the builtin kernels."""
        source, unpinned = self._source, probes.probe_calls(self._source, probes.Style())
        for index, entry in self._plan.entries.items():
            for place, shape in entry.shapes.items():
                tensor = source.graphs[index]._declared[place]
                assign(tensor, type=tensor.type.with_shape(shape))
        trials = []
        try:
            if samples is not None:
                trials.append(self._observed(sample_trial(source, samples)))
            if samples is None or len(self._plan.entries) > 1:
                trials.append(probes.first_that_runs(source, probes.STORED_SHAPES, partial(self._probed, "the model")))
        except RunError as error:
            if not any(entry.shapes for entry in self._plan.entries.values()):
                raise
            self._observe(unpinned, BUILTIN)  # raises if the shapes are not to blame
            raise UsageError(f"the model cannot take that shape: {error}") from None
        if samples is None:
            resized = partial(self._probed, "the model at other sizes")
            with contextlib.suppress(RunError):
                trials.append(
                    probes.first_that_runs(source, probes.other_shapes(probes.Style()), resized, probes.Style())
                )
        return trials

    def _probed(self, subject: str, style: probes.Style) -> tuple[Trial, _Values]:
        return self._observed(Trial(subject, probes.probe_calls(self._source, style)), np.random.default_rng(0))

    def _observed(self, trial: Trial, rng: "np.random.Generator | None" = None) -> tuple[Trial, _Values]:
        calls = [self._representable(call, rng) for call in trial.calls]
        return replace(trial, calls=calls), self._observe(calls, BUILTIN)

    def _representable(self, call: Call, rng: "np.random.Generator | None") -> Call:
        """The source gets only numbers that a newly quantized input can hold; with `rng`, from all of its range."""
        graph, entry = self._entry(self._source, call)
        planned, inputs = {graph._declared[port.source]: port for port in entry.ports["input"]}, dict(call.inputs)
        for key, tensor in _fed(self._source, call).items():
            if (port := planned.get(tensor)) and port.quant is not None and tensor.type.quant is None:
                held = translation.to_result(inputs[key], tensor.type, port)
                if rng is not None:
                    held = probes.probe(Tensor(TensorType(held.shape, port.dtype, port.quant)), probes.Style(), rng)
                inputs[key] = np.array(translation.to_source(held, port, tensor.type), order="C")
        return Call(call.signature, inputs)

    def _observe(self, calls: Sequence[Call], runtime: Interpreting) -> _Values:
        """The source's inputs, and the tensors that the result's inputs and outputs stand for."""
        planned = [
            tensor
            for index, entry in self._plan.entries.items()
            for port in (*entry.ports["input"], *entry.ports["output"])
            if (tensor := self._source.graphs[index]._declared[port.source]) not in self._source.graphs[index].inputs
        ]
        return [
            values | {tensor: call.inputs[key] for key, tensor in _fed(self._source, call).items()}
            for call, values in zip(calls, capture(self._before, calls, planned, runtime), strict=True)
        ]

    def _translated(self, trial: Trial, values: _Values) -> list[Call]:
        calls = []
        for call, held in zip(trial.calls, values, strict=True):
            (before, entry), (after, _) = self._entry(self._source, call), self._entry(self._result, call)
            planned, inputs = dict(zip(after.inputs, entry.ports["input"], strict=True)), {}
            for key, tensor in _fed(self._result, call).items():
                origin = before._declared[planned[tensor].source]
                inputs[key] = translation.to_result(held[origin], origin.type, planned[tensor])
            calls.append(Call(call.signature, inputs))
        return calls

    def _compare(self, trial: Trial, on_builtin: _Values, runtime: Interpreting) -> Check:
        entries = [self._entry(self._source, call) for call in trial.calls]
        tensors = [[graph._declared[port.source] for port in entry.ports["output"]] for graph, entry in entries]

        def outputs(values: _Values) -> Outputs:
            return by_output(tensors, ([held[t] for t in ports] for ports, held in zip(tensors, values, strict=True)))

        def judged(got: Outputs) -> Check:
            return judge(trial, runtime, outputs(wanted), got, self._allowed, lambda: [outputs(on_builtin)])

        try:
            wanted = on_builtin if runtime is BUILTIN else self._observe(trial.calls, runtime)
        except RunError as error:
            return Check(trial.subject, runtime.name, "inconclusive", f"the source does not run: {error}")
        try:
            calls = self._translated(trial, on_builtin)
            check = judged(by_output(tensors, self._result_outputs(calls, runtime, wanted)))
        except RunError as error:
            return Check(trial.subject, runtime.name, "failed", f"the source runs and the result does not: {error}")
        if check.status == "failed" and judged(outputs(self._observe(trial.calls, runtime))).status == "failed":
            return Check(trial.subject, runtime.name, "inconclusive", "its outputs differ from run to run")
        return check

    def _result_outputs(self, calls: Sequence[Call], runtime: Interpreting, wanted: _Values) -> Iterator[list[Array]]:
        """For each call, in the source's types and layout."""
        outputs = [tensor for graph in entry_graphs(self._result).values() for tensor in graph.outputs]
        for call, got, held in zip(calls, capture(self._after, calls, outputs, runtime), wanted, strict=True):
            (before, entry), (after, _) = self._entry(self._source, call), self._entry(self._result, call)
            ports = [(port, before._declared[port.source]) for port in entry.ports["output"]]
            yield [
                translation.to_source(got[tensor], port, origin.type, held[origin])
                for tensor, (port, origin) in zip(after.outputs, ports, strict=True)
            ]

    @cached_property
    def _allowed(self) -> Tolerance:
        # Values from the inside of the source cannot be chosen to suit new quantization parameters.
        graph = self._source.graphs[0]
        inputs = [(graph._declared[port.source], port) for port in self._plan.entries[0].ports["input"]]
        is_rounded = any(t not in graph.inputs and t.type.quant is None and p.quant is not None for t, p in inputs)
        return for_encodings(self._source, self._result, is_rounded)

    def _check_shapes(self, calls: Sequence[Call]) -> Check | None:
        """LiteRT works shapes out afresh, so right outputs say nothing of those that the file declares."""
        try:
            runs = shapes_after(self._after, calls)
        except RunError:
            return None  # comparing the outputs has shown that
        for tensor in (tensor for op in self._result.ops() for tensor in op.outputs if declares_rank(tensor)):
            for shape in {run[tensor] for run in runs if tensor in run}:
                if not may_be_equal(declared_type(tensor).shape, shape):
                    detail = f"{tensor.name!r} is declared as {declared_type(tensor)}, and runs as {list(shape)}"
                    return Check("the declared shapes", BUILTIN.name, "failed", detail)
        return None

    def _entry(self, model: Model, call: Call) -> tuple[Graph, Entry]:
        index = self._source.graphs.index(entry_graphs(self._source)[call.signature])
        return entry_graphs(model)[call.signature], self._plan.entries[index]


def _fed(model: Model, call: Call) -> dict[str, Tensor]:
    """The tensor behind each key of a call's inputs."""
    signature = next((s for s in model.signatures if s.key == call.signature), None)
    return {str(i): t for i, t in enumerate(model.graphs[0].inputs)} if signature is None else dict(signature.inputs)
