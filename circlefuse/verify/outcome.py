"""What was checked, and what it showed."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

from circlefuse.runtimes.placement import Placement

Status: TypeAlias = Literal["passed", "failed", "inconclusive"]


@dataclass(frozen=True)
class Check:
    """One comparison of a result with its source, on one runtime."""

    subject: str
    """What was compared: the whole model, its interface, or one rewrite."""
    runtime: str
    status: Status
    """A check that could not run, or whose outputs were constant, is inconclusive."""
    detail: str
    error: float | None = None
    """Relative to the output's size, or in quantization steps if `in_steps`."""
    in_steps: bool = False
    allowed: float | None = None
    """The most that `error` could have been."""
    probes: tuple[str, ...] = ()
    """The kinds of input that it passed on, or the one that it failed on. Empty for the user's samples."""
    warning: str | None = None
    """What it showed to be wrong that no rewrite is to blame for."""

    @classmethod
    def left_out(cls, subject: str, runtime: str, why: object) -> "Check":
        return cls(subject, runtime, "inconclusive", f"left out, since {why}")

    def to_data(self) -> dict[str, Any]:
        return asdict(self) | {"probes": list(self.probes)}


@dataclass(frozen=True)
class Delegation:
    """What a delegate took of the source and of the result."""

    runtime: str
    before: Placement
    after: Placement

    def to_data(self) -> dict[str, Any]:
        return {"runtime": self.runtime, "before": self.before.to_data(), "after": self.after.to_data()}


@dataclass(frozen=True)
class Agreement:
    """How alike one output of two models is."""

    output: str
    top_1: float | None
    """The share of samples with the same highest score, if the output is a row of scores."""
    cosine: float
    """The mean cosine similarity."""


@dataclass(frozen=True)
class Accuracy:
    """What the user's samples showed."""

    samples: int
    arrays: tuple[str, ...]
    """Those of the sample file that were fed to the model."""
    outputs: tuple[Agreement, ...]
    labels: str | None = None
    """The array that held them."""
    before: float | None = None
    after: float | None = None
    """The share of samples that the source and the result get right."""
    output: str | None = None
    """The one that was compared with the labels."""

    def to_data(self) -> dict[str, Any]:
        return asdict(self) | {"arrays": list(self.arrays), "outputs": list(map(asdict, self.outputs))}


@dataclass(frozen=True)
class Verification:
    """All the checks of a result, and their verdict."""

    model: tuple[Check, ...] = ()
    """Checks of the model as a whole."""
    rewrites: tuple[Check, ...] = ()
    """Checks of single rewrites."""
    delegates: tuple[Delegation, ...] = ()
    requantized: bool = False
    """Quantized values are rounded in other places than the source's, so they are no longer bit-exact."""
    accuracy: Accuracy | None = None

    @property
    def failure(self) -> Check | None:
        return next((check for check in (*self.model, *self.rewrites) if check.status == "failed"), None)

    @property
    def scope(self) -> Literal["model", "rewrites", "none"]:
        """What passed: the whole model, or else every rewrite by itself, or neither."""
        if any(check.status == "passed" for check in self.model):
            return "model"
        return "rewrites" if self.rewrites and all(check.status == "passed" for check in self.rewrites) else "none"

    @property
    def status(self) -> Status:
        return "failed" if self.failure else "inconclusive" if self.scope == "none" else "passed"

    @property
    def warnings(self) -> list[str]:
        return list({check.warning: None for check in (*self.model, *self.rewrites) if check.warning})

    def to_data(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "scope": self.scope,
            "requantized": self.requantized,
            "warnings": self.warnings,
            "accuracy": self.accuracy and self.accuracy.to_data(),
            "model": [check.to_data() for check in self.model],
            "rewrites": [check.to_data() for check in self.rewrites],
            "delegates": [delegation.to_data() for delegation in self.delegates],
        }


def described(verification: Verification | None) -> dict[str, Any]:
    """As every report has it. None stands for a verification that was turned off."""
    return Verification().to_data() | {"status": "skipped"} if verification is None else verification.to_data()
