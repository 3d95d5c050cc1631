"""A job in up to three steps: rewrites on the user's word, edits of the interface, and the verified rules."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from circlefuse.api.editing import edit_interface
from circlefuse.api.files import load, save
from circlefuse.api.optimizing import optimize
from circlefuse.compat import forms
from circlefuse.compat.assumptions import RESOLVABLE
from circlefuse.compat.job import Job
from circlefuse.compat.switches import SWITCHES
from circlefuse.driver.result import Result
from circlefuse.errors import UsageError
from circlefuse.formats import finished
from circlefuse.formats.files import format_of, require_writable
from circlefuse.ir import DYNAMIC, Decode, Model, Op
from circlefuse.ir.sealed import assign
from circlefuse.rewrite import Greedy, Pipeline, Settings, rewrite
from circlefuse.targets.circle import ANY_CIRCLE
from circlefuse.targets.portable import GENERIC
from circlefuse.targets.profile import Profile
from circlefuse.verify.samples import Samples

_EXPANDING = {"fold_dequantize": "DEQUANTIZE", "fold_densify": "DENSIFY"}


def run_job(job: Job, *, requantize: bool = False, verify: bool = True, inputs: Samples | None = None) -> Result:
    """Write the output, as Circle unless its extension says TFLite. The result is that of the last step."""
    require_writable(job.output)
    format = format_of(job.output) or "circle"
    target = ANY_CIRCLE if format == "circle" else GENERIC
    model = load(job.source)
    _require_within_reach(job, model)
    notes = [f"Only one-optimize was run, not {', '.join(job.other_steps)}."] if job.other_steps else []
    if model._copy_only is None:
        model = _assume(job, model, target, notes)
        model = _expand_constants(job, model, notes)
    if edits := _edits(job, model):
        edited = edit_interface(model, verify=verify, inputs=inputs, **edits)
        status = "off" if edited.verification is None else edited.verification.status
        notes += [f"The interface was changed as asked (verification: {status}).", *edited.notes]
        model, inputs = edited.model, None  # the samples fit the old interface

    switches = [SWITCHES[name] for name in job.switches]
    own = list(dict.fromkeys(switch.form for switch in switches if switch.form))
    names = {*(name for switch in switches for name in switch.rules), *(rule.name for rule in own)}
    result = optimize(
        model,
        target=_refusing(target, lambda op: forms.is_unwanted(op, names)),
        requantize=requantize,
        rules=own,
        only=names,
        max_rewrites=None if names else 0,
        embed_origin="generate_profile_data" in job.named,
        verify=verify,
        inputs=inputs,
        format=format,
    )
    save(result.model, job.output, format=format)
    return replace(result, notes=() if "mute_warnings" in job.named else (*notes, *result.notes))


def _require_within_reach(job: Job, model: Model) -> None:
    for name in job.switches:
        if op := next(filter(SWITCHES[name].is_beyond_us, model.compute_ops()), None):
            raise UsageError(f"circlefuse does not do --{name}, which could change the {op.kind} {op.name!r}")


def _refusing(target: Profile, is_unwanted: Callable[[Op], bool]) -> Profile:
    return target.derive(target.name, limits=[lambda op: "a switch replaces it" if is_unwanted(op) else None])


def _assume(job: Job, model: Model, target: Profile, notes: list[str]) -> Model:
    asked_by = {rule: name for name in job.switches if (rule := SWITCHES[name].assumption)}
    if not asked_by:
        return model
    pure = load(model)
    for op in pure.ops():
        assign(op, has_effect=op.has_effect and op.kind not in RESOLVABLE)
    pipeline = Pipeline((Greedy("assume", tuple(asked_by)),))
    result, journal = rewrite(pure, Settings(pipeline, _refusing(target, lambda op: op.kind in RESOLVABLE), True))
    switch_of = {rule.name: name for rule, name in asked_by.items()}
    counts = Counter(switch_of[patch.rule] for patch in journal.patches if patch.rule in switch_of)
    notes += [f"--{switch_of[d.rule]} left {d.op!r}: {d.reason}." for d in journal.declined]
    if not counts:
        return model
    done = ", ".join(f"--{name} ×{count}" for name, count in counts.items())
    notes.append(f"Not verified: {done}. The figures and checks here start from the model after that.")
    return _finish(job, result, notes)


def _expand_constants(job: Job, model: Model, notes: list[str]) -> Model:
    """O1 alone does not, since that would double a float16 file."""
    kinds = {kind for name, kind in _EXPANDING.items() if name in job.named}
    if job.includes_o1:
        stored = {op.kind for op in model.ops() if isinstance(op, Decode)} - kinds
        unnamed = [name for name, kind in _EXPANDING.items() if kind in stored]
        notes += [f"Weights stay as compact as they were stored; name --{name} to expand them." for name in unnamed]
    result = forms.with_plain_constants(model, kinds)
    if result is None:
        return model
    notes.append("Stored weights were replaced by what the interpreter expands them to; the figures start there.")
    return _finish(job, result, notes)


def _finish(job: Job, model: Model, notes: list[str]) -> Model:
    model, dropped = finished(model, embed_origin="generate_profile_data" in job.named)
    notes += dropped
    return load(model)


def _edits(job: Job, model: Model) -> dict[str, Any]:
    """Arguments for `edit_interface`. As in ONE, every input or output of rank 4 counts as NCHW."""
    main, edits = model.graphs[0], dict[str, Any]()
    for side, tensors in (("input", main.inputs), ("output", main.outputs)):
        is_asked = {"convert_nchw_to_nhwc", f"nchw_to_nhwc_{side}_shape"} <= job.named.keys()
        if is_asked and any(tensor.type.rank == 4 for tensor in tensors):
            edits |= {f"{side}_layout": "nhwc", "assume_nchw": True}
    if "dynamic_batch_to_single_batch" in job.named and any(t.type.shape[:1] == (DYNAMIC,) for t in main.inputs):
        edits["batch"] = 1
    if "change_outputs" in job.named:
        edits["cut_outputs"] = [name.strip() for name in job.named["change_outputs"].split(",")]
    return edits
