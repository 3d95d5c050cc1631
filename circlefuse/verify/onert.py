"""Samsung's onert, which runs Circle files as they are."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from circlefuse.verify import extras
from circlefuse.verify.native import native_log
from circlefuse.verify.runtimes import Call, Runtime

if TYPE_CHECKING:
    from circlefuse.ir import Array


class _Session:
    def __init__(self, path: str) -> None:
        self._path = path
        self._session = None

    def run(self, call: Call) -> "list[Array]":
        from onert import infer

        with native_log() as log:
            try:
                self._session = session = self._session or infer.session(self._path, "cpu")
                return [output.copy() for output in session.infer(list(call.inputs.values()))]
            except Exception as error:  # its own say no more than that something failed
                raise RuntimeError(log().strip().rpartition(" : ")[2] or str(error)) from None

    def repeat(self) -> None:
        assert self._session is not None
        self._session.session.run()


@dataclass(frozen=True)
class Onert(Runtime):
    name = "onert"
    format = "circle"
    extra = extras.ONERT
    is_static = True
    lacks_ops = True

    def open(self, path: str) -> _Session:
        return _Session(path)


ONERT = Onert()
