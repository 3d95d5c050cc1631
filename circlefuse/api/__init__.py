"""The public functions. `circlefuse` itself exports them."""

from circlefuse.api.batch import optimize_many
from circlefuse.api.bundles import optimize_bundle
from circlefuse.api.checking import check
from circlefuse.api.comparing import compare
from circlefuse.api.differences import diff
from circlefuse.api.editing import Edited, edit_interface
from circlefuse.api.explaining import explain
from circlefuse.api.files import load, save, to_bytes
from circlefuse.api.firmware import save_c_array
from circlefuse.api.inspecting import inspect
from circlefuse.api.measurements import bench
from circlefuse.api.optimizing import optimize
from circlefuse.api.profiling import profile
from circlefuse.api.tracing import trace
from circlefuse.batch.execution import Outcome
from circlefuse.driver.result import Result
from circlefuse.ir import Graph, Model, Origin, Tensor, TensorType
from circlefuse.limits import limited
from circlefuse.rewrite import Declined
from circlefuse.runtimes.accelerators import Accelerator
from circlefuse.runtimes.delegates import Delegate
from circlefuse.verify.outcome import Check, Verification

__all__ = [
    "Accelerator",
    "Check",
    "Declined",
    "Delegate",
    "Edited",
    "Graph",
    "Model",
    "Origin",
    "Outcome",
    "Result",
    "Tensor",
    "TensorType",
    "Verification",
    "bench",
    "check",
    "compare",
    "diff",
    "edit_interface",
    "explain",
    "inspect",
    "limited",
    "load",
    "optimize",
    "optimize_bundle",
    "optimize_many",
    "profile",
    "save",
    "save_c_array",
    "to_bytes",
    "trace",
]
