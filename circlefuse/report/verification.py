"""What verification showed, in words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType

from circlefuse.report.measurements import render_delegation
from circlefuse.report.terminal import counted, plain

_Data = Mapping[str, Any]

_STYLES = {"passed": "green", "failed": "red", "inconclusive": "yellow"}
_WORDS = {"passed": "Verified", "failed": "Mismatch", "inconclusive": "Not verified"}
_MOST_LINES = 10


def render_verification(verification: _Data) -> Iterator[RenderableType]:
    if verification["status"] == "skipped":
        yield plain("Not verified: verification is off.", "yellow")
    yield from map(_line, verification["model"])
    yield from _single_rewrites(verification["rewrites"])
    yield from map(plain, agreement(verification))
    yield from (plain(caveat, "yellow") for caveat in caveats(verification))
    for delegation in verification["delegates"]:
        yield ""
        yield from render_delegation(delegation)


def agreement(verification: _Data) -> Iterator[str]:
    """What the user's samples showed."""
    if (accuracy := verification["accuracy"]) is None:
        return
    arrays = ", ".join(accuracy["arrays"][:3]) + (", …" if accuracy["arrays"][3:] else "")
    for output in sorted(accuracy["outputs"], key=lambda output: output["cosine"])[:_MOST_LINES]:
        top_1 = "" if output["top_1"] is None else f"the same top-1 in {output['top_1']:.2%}, and "
        alike = f"{top_1}a cosine similarity of {output['cosine']:.6f}"
        yield f"On {counted(accuracy['samples'], 'sample')} from {arrays}, the output {output['output']!r} has {alike}."
    if accuracy["labels"]:
        yield f"Accuracy by {accuracy['labels']}: {accuracy['before']:.2%} before, {accuracy['after']:.2%} after."


def caveats(verification: _Data) -> Iterator[str]:
    """What a reader must know beside the verdict."""
    if verification["scope"] == "rewrites":
        yield "The model was not verified as a whole: only its rewrites were, each by itself."
    if verification["requantized"]:
        advice = (
            "" if (verification["accuracy"] or {}).get("labels") else " --inputs and --labels measure the accuracy."
        )
        yield f"Not bit-exact: quantized values are now rounded in other places.{advice}"
    yield from verification["warnings"]


def described(check: _Data) -> str:
    """What a check showed, and on which inputs."""
    inputs = f" (on {', '.join(check['probes'])})" if check["probes"] else ""
    return f"{check['detail']}{inputs}"


def _line(check: _Data) -> RenderableType:
    where = f" on {check['runtime']}" if check["runtime"] else ""
    return plain(f"{_WORDS[check['status']]}: {check['subject']}{where}: {described(check)}", _STYLES[check["status"]])


def _single_rewrites(checks: Sequence[_Data]) -> Iterator[RenderableType]:
    if passed := [check for check in checks if check["status"] == "passed"]:
        worst = max(passed, key=lambda check: (check["in_steps"], (check["error"] or 0) / (check["allowed"] or 1)))
        count = f"{len(passed)} of {len(checks)} rewrites that were run one by one"
        yield plain(f"Verified: {count}; at worst, {worst['detail']}", "green")
    others = [check for check in checks if check["status"] != "passed"]
    yield from map(_line, others[:_MOST_LINES])
    if others[_MOST_LINES:]:
        yield plain(f"Not verified: {len(others) - _MOST_LINES} more rewrites, which the report lists", "yellow")
