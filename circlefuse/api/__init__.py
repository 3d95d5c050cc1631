"""The public functions. `circlefuse` itself exports them."""

from circlefuse.api.comparing import compare
from circlefuse.api.files import load, save, to_bytes
from circlefuse.api.optimizing import optimize
from circlefuse.api.result import Result
from circlefuse.ir import Model
from circlefuse.verify.outcome import Check, Verification

__all__ = ["Check", "Model", "Result", "Verification", "compare", "load", "optimize", "save", "to_bytes"]
