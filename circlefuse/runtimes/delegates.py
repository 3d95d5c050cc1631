"""External delegates: how the Edge TPU, NXP's and Arm's NPUs and Mesa's Teflon are loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from circlefuse.errors import UsageError
from circlefuse.runtimes.litert import BUILTIN, InterpreterSession
from circlefuse.runtimes.placement import Placement
from circlefuse.runtimes.runtime import Call, Runtime
from circlefuse.runtimes.worker import RunError, Worker


@dataclass(frozen=True, eq=False)
class Delegate(Runtime):
    """A shared library that exports `tflite_plugin_create_delegate`, and the options to give it."""

    library: str | os.PathLike[str]
    options: Mapping[str, str] = field(default_factory=dict)

    is_requested = True

    @property
    def name(self) -> str:
        return os.path.basename(self.library)

    def open(self, path: str) -> InterpreterSession:
        # Without XNNPACK, whose partitions would pass for this delegate's.
        return BUILTIN.open(path, experimental_delegates=[self._load()])

    def place(self, path: str, call: Call) -> Placement:
        return self.open(path).placement(call)

    def require_loadable(self, worker: Worker) -> None:
        try:
            worker.call(self._try_loading)
        except RunError as error:
            raise UsageError(f"nothing can run on {self.name}, since {error}") from None

    def _try_loading(self) -> None:
        self._load()  # what it returns cannot leave the worker

    def _load(self) -> Any:
        from ai_edge_litert.interpreter import load_delegate

        # The loader would look for a bare name everywhere but in the current folder.
        library = os.path.abspath(self.library) if os.path.exists(self.library) else os.fspath(self.library)
        try:
            return load_delegate(library, dict(self.options))
        except (OSError, AttributeError, ValueError) as error:
            cause = str(error).removeprefix(f"Failed to load delegate from {library}").removeprefix(f"{library}:")
            raise RuntimeError(f"it cannot be loaded: {cause.strip() or 'it gave no reason'}") from None
