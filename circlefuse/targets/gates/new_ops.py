"""For firmware that registers a fixed list of ops."""

from circlefuse.ir import Model, require
from circlefuse.ops.versions import newest_versions, stored_version
from circlefuse.rewrite import Patch
from circlefuse.rewrite.gates import Gate


class NoNewOpsGate(Gate):
    """Keeps to the kinds of op that the source has, and to its highest version of each."""

    judges_forms = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._newest = newest_versions(model.ops())

    def check(self, patch: Patch) -> None:
        for op in patch.entering:
            require(op.kind in self._newest, f"the source has no {op.kind}, and new ops are not wanted")
            version = stored_version(op)
            require(
                version <= self._newest[op.kind],
                f"the source has no {op.kind} of version {version}, and new ops are not wanted",
            )
