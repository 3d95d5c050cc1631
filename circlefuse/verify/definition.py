"""What ops are defined to compute, as models that run on float kernels.

A kernel for narrow types may be noisy or plainly wrong. When two sides differ, these say which is right.
"""

import contextlib

import numpy as np

from circlefuse import ops
from circlefuse.ir import FLOAT32, Const, Decline, Decode, Graph, Model, Op, Tensor, TensorType, Value
from circlefuse.ir.build import build_graph, free_tensors, variable
from circlefuse.ops.linear import product_scales
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify.excerpts import excerpt
from circlefuse.verify.probes import Style, probe_calls
from circlefuse.verify.tolerance import CAP, INTEGER_WEIGHTS

_MOST_WEIGHTS = 1 << 26  # they are held as float64 on the way


def with_float_weights(model: Model) -> Model | None:
    """The model with the weights of its hybrid ops as float32, so that no kernel quantizes its input.

    A rewrite's new weights are those that it meant, before they were rounded. Packed weights cannot be read, and
    stay. None if there are too many, or if a composite's body is not among the model's graphs.
    """
    narrow = {weights for op in model.ops() if (weights := hybrid_weights(op))}
    bodies = {op.body._identity for op in model.ops() if isinstance(op, ops.Composite)}
    if sum(weights.type.size for weights in narrow) > _MOST_WEIGHTS or bodies - {g._identity for g in model.graphs}:
        return None
    wide: dict[Value | None, Value] = {}
    for weights in narrow:
        with contextlib.suppress(Decline):
            wide[weights] = Const.from_raw(weights.values.astype(np.float32))
    if not wide:
        return model
    model = model._copy()
    for graph in model.graphs:
        for op in graph.nodes():
            if hybrid_weights(op) in wide:
                widened = op._rewired([wide.get(value, value) for value in op.inputs], op.outputs)
                graph._replace([op], {widened: graph.position(op)})
    return model


def miscomputed_op(model: Model, runtime: Runtime, worker: Worker) -> Op | None:
    """A hybrid op that the runtime, given it alone, computes wrongly. One op of each form is tried."""
    forms = {
        (op.kind, weights.type.dtype, weights.type.quant and weights.type.quant.per_channel): op
        for op in sorted(model.ops(), key=lambda op: op.type.shape[-1:] if op.outputs else ())  # the most channels win
        if (weights := hybrid_weights(op))
    }
    for op in forms.values():
        alone = excerpt([op], free_tensors([op]), op.outputs)
        with contextlib.suppress(RunError):
            calls = probe_calls(alone, Style(size=8), rounds=1)
            sides = (with_float_weights(alone) or alone, alone)
            [defined], [computed] = (Runnable(side, "op", worker).run(runtime, calls) for side in sides)
            if INTEGER_WEIGHTS.error(defined, computed) > CAP:
                return op
    return None


def hybrid_weights(op: Op) -> Const | None:
    """The integer weights of an op whose activations are float."""
    weights = op.weights if isinstance(op, ops.Linear) else op.b if isinstance(op, ops.BatchMatMul) else None
    return weights if isinstance(weights, Const) and weights.type.quant and op.type.dtype is FLOAT32 else None


def in_real_numbers(graph: Graph) -> Model:
    """The same ops in float32: no rounding, and of the saturation only what stands for an activation."""
    inputs = [Tensor(TensorType(t.type.shape), t.name) if t.type.quant else t for t in graph.inputs]
    real: dict[Value | None, Value | None] = dict(zip(graph.inputs, inputs, strict=True))

    def operand(value: Value | None) -> Value | None:
        if isinstance(value, Const) and value.storage.type.quant is not None:
            return Const(value.rounded_values)
        if isinstance(value, Tensor) and value.is_variable and value not in real:
            real[value] = variable(TensorType(value.type.shape), value.name)
        return real.get(value, value)

    for op in graph.nodes():
        if not isinstance(op, Decode):
            value = _real_op(op, [operand(value) for value in op.inputs])
            for index, tensor in enumerate(op.outputs):
                result = value.result(index) if index and isinstance(value, Op) else value
                real[tensor] = _with_hidden_clamp(result, tensor.type)
    built = build_graph([real[tensor] or tensor for tensor in graph.outputs])
    return Model([Graph(inputs, built.outputs, built.nodes())])


def _real_op(op: Op, operands: list[Value | None]) -> Value:
    if isinstance(op, ops.Quantize | ops.Dequantize) and operands[0] is not None:
        return operands[0]
    if isinstance(op, ops.Linear) and isinstance(op.bias, Const):
        scales = product_scales(op.x, op.weights)
        if scales is not None:
            operands[op.operand_names.index("bias")] = Const(op.bias.raw * scales)
    return op.with_inputs(operands).typed(*(TensorType(type.shape) if type.quant else type for type in op.types))


def _with_hidden_clamp(value: Value, type: TensorType) -> Value:
    """Decided from the range alone, so that a mistake in the rules' own analysis shows."""
    low, high = type.real_range
    if type.quant is None or low != 0:
        return value
    return ops.Relu6(value) if abs(high - 6) < 2 * type.quant.scale else ops.Relu(value)
