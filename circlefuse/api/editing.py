"""Changing a model's interface on purpose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from circlefuse.api.files import ModelLike, load, save, to_bytes
from circlefuse.driver.inspection import outline
from circlefuse.edit import Request, apply_plan, check_edit, make_plan
from circlefuse.errors import VerificationError
from circlefuse.formats.files import StrPath
from circlefuse.ir import Format, Model
from circlefuse.runtimes.worker import Worker
from circlefuse.verify.outcome import Verification, described
from circlefuse.verify.patches import check_patch
from circlefuse.verify.samples import Samples

EDIT_VERSION = 1


@dataclass(frozen=True)
class Edited:
    """A model with changed inputs or outputs, and how the change was verified."""

    source: Model = field(repr=False)
    model: Model = field(repr=False)
    verification: Verification | None
    """None if it was turned off."""
    notes: tuple[str, ...]
    """What was dropped, or left as it was."""

    def report(self) -> dict[str, Any]:
        """The edit as data, in the format of schema/edit.schema.json."""
        return {
            "format": "circlefuse-edit",
            "version": EDIT_VERSION,
            "before": outline(self.source),
            "after": outline(self.model),
            "notes": list(self.notes),
            "verification": described(self.verification),
        }

    def save(self, path: StrPath) -> None:
        """Replace the file at `path` atomically. Its extension picks the format."""
        save(self.model, path)


def edit_interface(
    model: ModelLike,
    *,
    format: Format | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch: int | None = None,
    rename: Mapping[str, str] | None = None,
    input_order: Sequence[str] = (),
    output_order: Sequence[str] = (),
    cut_inputs: Sequence[str] = (),
    cut_outputs: Sequence[str] = (),
    input_type: str | None = None,
    output_type: str | None = None,
    input_layout: str | None = None,
    output_layout: str | None = None,
    assume_nchw: bool = False,
    verify: bool = True,
    inputs: Samples | None = None,
) -> Edited:
    """Change a model's inputs and outputs, and check the result against it through the matching change.

    Names, shapes and samples are those of the source model. Raises VerificationError on a mismatch.
    """
    request = Request(
        input_shapes or {},
        batch,
        rename or {},
        cut={"input": cut_inputs, "output": cut_outputs},
        order={"input": input_order, "output": output_order},
        types={"input": input_type, "output": output_type},
        layouts={"input": input_layout, "output": output_layout},
        assume_nchw=assume_nchw,
    )
    source = load(model)
    plan = make_plan(source, request)
    verification = None
    with Worker() as worker:
        edited, journal, notes = apply_plan(load(source), plan, worker)
        result = load(to_bytes(edited, format=format))  # what is checked is what will be written
        if verify:
            checks = check_edit(load(source), result, plan, worker, inputs)
            if Verification(tuple(checks)).status == "inconclusive":
                # Right rewrites do not make a right edit, so only a wrong one is of interest.
                alone = (check_patch(patch, worker) for patch in journal.patches if patch.results)
                checks += [check for check in alone if check.status == "failed"]
            verification = Verification(tuple(checks))
    if verification is not None and (failure := verification.failure):
        where = f" on {failure.runtime}" if failure.runtime else ""
        raise VerificationError(f"the edit is wrong in {failure.subject}{where}: {failure.detail}. Nothing was written")
    return Edited(source, result, verification, (*plan.notes, *notes))
