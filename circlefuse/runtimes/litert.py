"""LiteRT's interpreter, with its builtin kernels alone and behind XNNPACK."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from circlefuse.runtimes.placement import Node, Placement, placement_of_nodes
from circlefuse.runtimes.runtime import Call, Runtime

if TYPE_CHECKING:
    from circlefuse.ir import Array


class InterpreterSession:
    def __init__(self, path: str, resolver: str, **options: Any) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kind = OpResolverType[resolver]
        self.interpreter = Interpreter(path, experimental_op_resolver_type=kind, num_threads=1, **options)
        self._inputs: list[tuple[int, Array]] = []

    @property
    def _native(self) -> Any:
        """The public wrapper fails on odd names and types. It also refuses to run while this is held elsewhere."""
        return self.interpreter._interpreter

    def run(self, call: Call) -> "list[Array]":
        interpreter = self.interpreter
        if call.signature is not None:
            outputs = interpreter.get_signature_runner(call.signature)(**call.inputs)
            return [outputs[name] for name in sorted(outputs)]
        self._allocate(call)
        self.repeat()
        return [interpreter.get_tensor(index) for index in self._native.OutputIndices().tolist()]

    def repeat(self) -> None:
        for index, value in self._inputs:  # a run may overwrite its inputs
            self.interpreter.set_tensor(index, value)
        self.interpreter.invoke()

    def placement(self, call: Call) -> Placement:
        self._allocate(call)  # default delegates are applied only now
        native, nodes = self._native, []
        for index in range(native.NumNodes()):
            kind, outputs = native.NodeName(index), native.NodeOutputs(index).tolist()
            name = (self._tensor_name(outputs[0]) if outputs else "") or kind
            nodes.append(Node(kind, name, frozenset(native.NodeInputs(index).tolist()) - {-1}, frozenset(outputs)))
        return placement_of_nodes(nodes, [index for index, _ in self._inputs])

    def _tensor_name(self, index: int) -> str:
        try:
            return str(self._native.TensorName(index, 0))
        except UnicodeDecodeError as error:  # the bindings give the bytes in no other way
            return error.object.decode(errors="surrogateescape")

    def _allocate(self, call: Call) -> None:
        self._inputs = list(zip(self._native.InputIndices().tolist(), call.inputs.values(), strict=True))
        for index, value in self._inputs:
            if tuple(self._native.TensorSize(index, 0)) != value.shape:
                self.interpreter.resize_tensor_input(index, value.shape)
        self.interpreter.allocate_tensors()


@dataclass(frozen=True)
class BuiltinKernels(Runtime):
    name = "builtin kernels"

    def open(self, path: str, **options: Any) -> InterpreterSession:
        return InterpreterSession(path, "BUILTIN_WITHOUT_DEFAULT_DELEGATES", **options)


@dataclass(frozen=True)
class Xnnpack(Runtime):
    name = "XNNPACK"

    def open(self, path: str, **options: Any) -> InterpreterSession:
        return InterpreterSession(path, "AUTO", **options)

    def place(self, path: str, call: Call) -> Placement:
        return self.open(path).placement(call)


BUILTIN = BuiltinKernels()
XNNPACK = Xnnpack()
