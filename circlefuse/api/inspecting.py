"""The facts about a model."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from circlefuse.api.arguments import TargetLike, listed, release_named, target_of
from circlefuse.api.files import ModelLike, load
from circlefuse.bundles.walking import is_bundle, walk_bundle
from circlefuse.formats import read_model
from circlefuse.formats.downgrading import is_unreadable
from circlefuse.formats.files import open_source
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


def inspect(
    model: ModelLike,
    *,
    target: TargetLike | None = None,
    ops: bool = False,
    without_ops: Iterable[str] = (),
    runtime_version: str | None = None,
) -> dict[str, Any]:
    """The facts about a model, in the format of schema/inspection.schema.json. Nothing is run.

    With `ops`, each subgraph is also given as text, with one line for each op. For a bundle, the facts about
    each model are listed as schema/bundle.schema.json says. With `runtime_version`, the ops that this release of
    LiteRT cannot run count as unsupported.
    """
    kinds, release = listed(without_ops), release_named(runtime_version)
    chosen = target_of("portable" if target is None else target, kinds, release=release)
    is_judged = target is not None or kinds or release
    facts = partial(_facts, chosen=chosen if is_judged else None, ops=ops, release=release)
    if is_bundle(model):
        return walk_bundle(model, lambda path, _: {"inspection": facts(read_model(open_source(path)))})
    return facts(load(model))


def _facts(loaded: Model, chosen: Profile | None, ops: bool, release: Release | None) -> dict[str, Any]:
    entries = sorted({0, *(signature.subgraph for signature in loaded.signatures)})
    return {
        "format": "circlefuse-inspection",
        "version": INSPECTION_VERSION,
        **outline(loaded),
        "subgraphs": len(loaded.graphs),
        "frozen": loaded._copy_only,
        "weights": weights_by_encoding(loaded),
        "costs": [{"subgraph": index, **cost_of(loaded.graphs[index])} for index in entries],
        "metadata": [{"name": entry.name, "bytes": entry.blob.size} for entry in loaded._metadata],
        "attached_files": attached_files(loaded._tail),
        "target": None if chosen is None else fit_of(loaded, chosen),
        "notes": stale_notes(loaded) + storage_notes(loaded, release),
        "graphs": list(map(str, loaded.graphs)) if ops else None,
    }


def outline(model: Model) -> dict[str, Any]:
    """The size, ops and interface of a model that was read from a file."""
    assert model._source is not None
    return {"file_format": model.format, **census(model, model._source.blob.size), **described_interface(model)}


def storage_notes(model: Model, release: Release | None) -> list[str]:
    if release is None or not is_unreadable(model, release):
        return []
    return [f"LiteRT {spelled(release)} cannot read its weights, which lie behind the flatbuffer."]
