"""The facts about a model, as schema/inspection.schema.json has them."""

from typing import Any

from circlefuse.formats.downgrading import is_unreadable
from circlefuse.formats.interface import described_interface
from circlefuse.formats.origin_tables import stale_notes
from circlefuse.formats.tail import attached_files
from circlefuse.ir import Model
from circlefuse.ops.releases import Release, spelled
from circlefuse.report.inventory import cost_of, weights_by_encoding
from circlefuse.report.summary import census
from circlefuse.targets import Profile
from circlefuse.targets.fit import fit_of

INSPECTION_VERSION = 1


def facts_of(model: Model, target: Profile | None, ops: bool, release: Release | None) -> dict[str, Any]:
    entries = sorted({0, *(signature.subgraph for signature in model.signatures)})
    return {
        "format": "circlefuse-inspection",
        "version": INSPECTION_VERSION,
        **outline(model),
        "subgraphs": len(model.graphs),
        "frozen": model._copy_only,
        "weights": weights_by_encoding(model),
        "costs": [{"subgraph": index, **cost_of(model.graphs[index])} for index in entries],
        "metadata": [{"name": entry.name, "bytes": entry.blob.size} for entry in model._metadata],
        "attached_files": attached_files(model._tail),
        "target": None if target is None else fit_of(model, target),
        "notes": stale_notes(model) + storage_notes(model, release),
        "graphs": list(map(str, model.graphs)) if ops else None,
    }


def outline(model: Model) -> dict[str, Any]:
    """The size, ops and interface of a model that was read from a file."""
    assert model._source is not None
    return {"file_format": model.format, **census(model, model._source.blob.size), **described_interface(model)}


def storage_notes(model: Model, release: Release | None) -> list[str]:
    if release is None or not is_unreadable(model, release):
        return []
    return [f"LiteRT {spelled(release)} cannot read its weights, which lie behind the flatbuffer."]
