"""The one way in which a rewrite is refused."""


class Decline(Exception):  # noqa: N818 - control flow, not an error
    """The rewrite does not apply here.

    With a reason it nearly did, and `explain` shows why. Without one, the shape that the rule
    looks for is simply absent. `flag` is the option that would allow it, if there is one.
    """

    def __init__(self, reason: str = "", flag: str | None = None) -> None:
        self.reason = reason
        self.flag = flag


def require(condition: object, reason: str = "", flag: str | None = None) -> None:
    """Decline the current rewrite unless `condition` holds."""
    if not condition:
        raise Decline(reason, flag)
