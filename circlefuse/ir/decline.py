"""The one way in which a rewrite is refused."""

from typing import TYPE_CHECKING


class Decline(Exception):  # noqa: N818 - control flow, not an error
    """The rewrite does not apply here.

    With a reason it nearly did, and `explain` shows why. Without one, the shape that the rule
    looks for is simply absent. `flag` is the option that would allow it, if there is one.
    """

    if TYPE_CHECKING:  # most attempts end in one of these, and a constructor of our own would double their cost

        def __init__(self, reason: str = "", flag: str | None = None, /) -> None: ...

    @property
    def reason(self) -> str:
        return str(self.args[0]) if self.args else ""

    @property
    def flag(self) -> str | None:
        return str(self.args[1]) if len(self.args) > 1 and self.args[1] else None


def require(condition: object, reason: str = "", flag: str | None = None) -> None:
    """Decline the current rewrite unless `condition` holds."""
    if not condition:
        raise Decline(reason, flag) if reason else Decline
