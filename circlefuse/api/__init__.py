"""The public functions. `circlefuse` itself exports them."""

from circlefuse.api.comparing import compare
from circlefuse.api.explaining import explain
from circlefuse.api.files import load, save, to_bytes
from circlefuse.api.optimizing import optimize
from circlefuse.api.result import Result
from circlefuse.api.tracing import trace
from circlefuse.ir import Model
from circlefuse.rewrite import Declined
from circlefuse.verify.outcome import Check, Verification

__all__ = [
    "Check",
    "Declined",
    "Model",
    "Result",
    "Verification",
    "compare",
    "explain",
    "load",
    "optimize",
    "save",
    "to_bytes",
    "trace",
]
