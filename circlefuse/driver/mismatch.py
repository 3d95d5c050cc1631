"""A refused result, kept for the page that shows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from circlefuse.driver.result import Result
from circlefuse.errors import VerificationError
from circlefuse.formats import finished
from circlefuse.rewrite import replay
from circlefuse.verify.outcome import Verification
from circlefuse.verify.verifier import WrongRewriteError


class MismatchError(VerificationError):
    def __init__(self, message: str, so_far: Result) -> None:
        super().__init__(message)
        self._so_far = so_far

    def html(self) -> str:
        """Where a rewrite is to blame, the model as it stood just after that."""
        cause, result = self.__cause__, self._so_far
        if isinstance(cause, WrongRewriteError):
            result = replace(
                result,
                model=finished(replay(result.source, cause.patches))[0],
                journal=replace(result.journal, patches=list(cause.patches)),
                verification=Verification((cause.check,)),
            )
        return result._page(mismatch=str(self), blames_last_rewrite=isinstance(cause, WrongRewriteError))

    def __reduce__(self) -> tuple[type[VerificationError], tuple[object, ...]]:
        """Only the message crosses to another process."""
        return VerificationError, self.args


@contextmanager
def shown_with(so_far: Result) -> Iterator[None]:
    """A mismatch in the block gets this result for its page."""
    try:
        yield
    except VerificationError as error:
        raise MismatchError(str(error), so_far) from error
