"""The facts about a model."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from circlefuse.api.arguments import TargetLike, listed, release_named, target_of
from circlefuse.api.files import ModelLike, load
from circlefuse.bundles.walking import is_bundle, walk_bundle
from circlefuse.driver.inspection import facts_of
from circlefuse.formats import read_model
from circlefuse.formats.files import open_source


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
    facts = partial(facts_of, target=chosen if is_judged else None, ops=ops, release=release)
    if is_bundle(model):
        return walk_bundle(model, lambda path, _: {"inspection": facts(read_model(open_source(path)))})
    return facts(load(model))
