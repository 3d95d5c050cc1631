"""The runtimes that a model can be run on. Their methods are called in the worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from circlefuse.ir import Array, Format


class Call(NamedTuple):
    """One invocation: of a signature with its inputs by name, or of the main graph with them in order."""

    signature: str | None
    inputs: "dict[str, Array]"


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def format(self) -> "Format":
        """The format that it must be given."""

    def run(self, path: str, calls: Sequence[Call]) -> "list[list[Array]]":
        """Make the calls on one instance, so that state carries over. Returns the outputs of each."""


@dataclass(frozen=True)
class LiteRT:
    name: str
    resolver: str
    format: "Format" = "tflite"

    def interpreter(self, path: str, **options: Any) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        return Interpreter(path, experimental_op_resolver_type=OpResolverType[self.resolver], num_threads=1, **options)

    def run(self, path: str, calls: Sequence[Call]) -> "list[list[Array]]":
        interpreter = self.interpreter(path)
        return [invoke(interpreter, call) for call in calls]

    def capture(self, path: str, calls: Sequence[Call], indices: Sequence[int]) -> "list[dict[int, Array]]":
        """The values that some tensors of the main graph take in each call."""
        interpreter = self.interpreter(path, experimental_preserve_all_tensors=True)
        captured = []
        for call in calls:
            invoke(interpreter, call)
            captured.append({index: interpreter.get_tensor(index) for index in indices})
        return captured


def invoke(interpreter: Any, call: Call) -> "list[Array]":
    if call.signature is not None:
        outputs = interpreter.get_signature_runner(call.signature)(**call.inputs)
        return [outputs[name] for name in sorted(outputs)]
    inputs = list(zip(interpreter.get_input_details(), call.inputs.values(), strict=True))
    for detail, value in inputs:
        if tuple(detail["shape"]) != value.shape:
            interpreter.resize_tensor_input(detail["index"], value.shape)
    interpreter.allocate_tensors()
    for detail, value in inputs:
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


BUILTIN = LiteRT("builtin kernels", "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
XNNPACK = LiteRT("XNNPACK", "AUTO")
