"""The last steps of `optimize`, which change how a result is stored or check it once more."""

from dataclasses import replace

from circlefuse.driver.mismatch import MismatchError, shown_with
from circlefuse.driver.result import Result
from circlefuse.errors import ConversionError
from circlefuse.formats.downgrading import downgraded
from circlefuse.formats.stripping import stripped
from circlefuse.importers.converter import Converted
from circlefuse.ir import Format
from circlefuse.ops.releases import Release
from circlefuse.verify.accuracy import with_accuracy
from circlefuse.verify.labels import Labels
from circlefuse.verify.outcome import Verification
from circlefuse.verify.reading_back import reads_back
from circlefuse.verify.samples import Samples


def as_file(
    result: Result, format: Format, strip_names: bool, release: Release | None, samples: Samples | None
) -> Result:
    """Where the file will differ in more than its rewrites, say so, and run it as it will be written."""
    source, model, is_rewritten = result.source, result.model, result.journal.changed
    if format == source.format != result.format:
        raise ConversionError(
            f"for the {result.target} target the result has ops that only Circle has; write it to a .circle file"
        )
    changes = [] if format == source.format else [f"The format changes from {source.format} to {format}."]
    if not is_rewritten and model is not source:
        changes.append("Origin tables were added.")
    if strip_names and model._copy_only is None:
        model = stripped(model)
        changes.append("The names of inner tensors were stripped.")
    if release is not None and model._copy_only is None:
        model, downgrades = downgraded(model, release)
        changes += downgrades
    if not changes:
        return replace(result, format=format)
    reference = result.model if is_rewritten else source
    with shown_with(result):
        if result.verification is not None and reads_back(model, format, reference, samples):
            changes.append("Reading the file back gives identical outputs.")
    return replace(result, model=model, format=format, notes=(*result.notes, " ".join(changes)))


def held_against_framework(result: Result, converted: Converted) -> Result:
    """For a model that was converted from Keras or a SavedModel."""
    result = replace(result, notes=(*converted.notes, *result.notes))
    if result.verification is None:
        return result
    checks = (*result.verification.model, *converted.checks(result.model))
    return _passing(result, replace(result.verification, model=checks), "; --no-verify writes it all the same")


def scored(result: Result, samples: Samples, labels: Labels | None, max_drop: float | None) -> Result:
    """With how well source and result agree on the user's samples, and how often each is right."""
    if result.verification is None or not (result.journal.changed or labels is not None):
        return result
    models = result.source, result.model
    return _passing(result, with_accuracy(result.verification, models, samples, labels, max_drop))


def _passing(result: Result, verification: Verification, advice: str = "") -> Result:
    result = replace(result, verification=verification)
    if failure := verification.failure:
        raise MismatchError(f"{failure.subject}: {failure.detail}. Nothing was written{advice}", result)
    return result
