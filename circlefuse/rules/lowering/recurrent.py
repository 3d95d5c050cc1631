"""Fused LSTMs as the ops of each step."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from circlefuse import ops
from circlefuse.ir import FLOAT32, INT8, Const, Opaque, Quantization, Shape, Tensor, TensorType, Value, require
from circlefuse.ir.build import variable
from circlefuse.ops.linear import product_scales
from circlefuse.ops.recurrent import LSTM_KINDS, Lstm
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.common.reshaping import in_shape
from circlefuse.rules.lowering.splits import nested

_MOST_STEPS = 128
_MOST_COPIED_BYTES = 4 << 20  # beyond that they no longer stay in the cache
_INTEGER_GATE_LIMIT = 8.0  # the integer kernel saturates W·x + b there, before it adds the recurrent term


@rule(effects=True, when=lambda op, _: op.kind in LSTM_KINDS, tags=Tag.TRADE_OFF | Tag.FITS_KERNELS)
def unroll_lstm(op: Opaque, m: Match) -> Value:
    """lstm(x)  ⇒  W·x for all steps at once, and then the gates of each step in float

    For up to 128 steps. The state stays in a variable tensor, so it lasts between calls until the variables are reset.
    """
    lstm = Lstm.of(op)
    steps, batch, units = lstm.steps, lstm.batch, lstm.units
    require(steps <= _MOST_STEPS, f"it has more than {_MOST_STEPS} steps")
    require(m.is_private(lstm.hidden) and m.is_private(lstm.cell), "something else reads its state")
    require(lstm.x.type.is_real and op.type.is_real and {lstm.hidden, lstm.cell}.isdisjoint(m.graph.inputs))

    is_hybrid = lstm.x.type.dtype is FLOAT32
    weights, recurrent_weights = (_stacked(each, is_hybrid) for each in (lstm.input_weights, lstm.recurrent_weights))
    is_small = (steps - 1) * recurrent_weights.type.nbytes <= _MOST_COPIED_BYTES
    require(is_small, "XNNPACK would hold a copy of its large recurrent weights for each step")
    dense = partial(ops.FullyConnected, asymmetric_quantize_inputs=lstm.asymmetric_quantize_inputs)
    x = ops.Dequantize(lstm.x) if lstm.x.type.quant else lstm.x
    projected: Value = dense(in_shape(x, (steps * batch, x.type.shape[-1])), weights, _bias(lstm, weights))
    projected = _limited(projected, _INTEGER_GATE_LIMIT if lstm.x.type.quant else np.inf)

    state = variable(TensorType((2 * batch * units, 1)), f"{op.name}/state")
    before = ops.Split(Const(0), _read(state, (2 * batch, units)), 2)
    hidden, cell = before.result(0), before.result(1)
    outputs: list[Value] = []
    for step in _by_step(projected, lstm):
        hidden, cell = _next_state(ops.Add(step, dense(hidden, recurrent_weights)), cell, _cell_limit(lstm))
        if op.type.quant:  # the next step reads it rounded
            outputs.append(ops.Quantize(hidden).typed(op.type.with_shape((batch, units))))
            hidden = ops.Dequantize(outputs[-1])
        else:
            outputs.append(hidden)
    m.perform(_write(state, ops.Concatenation((hidden, cell), 0)))
    return in_shape(nested(outputs, 0 if lstm.is_time_major else 1), (*x.type.shape[:-1], units))


def _stacked(matrices: Sequence[Const], is_hybrid: bool) -> Const:
    """The weights of all gates in one matrix, in their own encoding."""
    stored = [matrix.storage for matrix in matrices]
    quants = [matrix.type.quant for matrix in stored]
    require(len({matrix.type.dtype for matrix in stored}) == 1)
    raw, is_decoded = np.concatenate([matrix.raw for matrix in stored]), matrices[0].source is not None
    if not any(quants):
        return Const.from_raw(raw).decoded() if is_decoded else Const.from_raw(raw)
    scales = [quant.scale for quant in quants if quant and not quant.per_channel and not quant.zero_point]
    require(stored[0].type.dtype is INT8 and len(scales) == 4, "its weights are not int8 with one scale for each gate")
    joined = Const.from_raw(raw, Quantization.of(np.repeat(scales, len(raw) // 4)))
    return joined if is_hybrid and not is_decoded else joined.decoded()


def _bias(lstm: Lstm, weights: Const) -> Const:
    stored = np.concatenate([bias.raw for bias in lstm.biases])
    scales = product_scales(lstm.x, weights.storage)
    return Const(stored.astype(np.float32) if scales is None else stored * scales)


def _by_step(rows: Value, lstm: Lstm) -> list[Value]:
    """Cuts rows that are in the order of the input into a [batch, width] piece for each step."""
    steps, batch, width = lstm.steps, lstm.batch, rows.type.shape[1]
    if steps == 1:
        return [rows]
    if lstm.is_time_major or batch == 1:
        starts = [(step * batch, 0) for step in range(steps)]
    else:
        rows, starts = in_shape(rows, (batch, steps * width)), [(0, step * width) for step in range(steps)]
    size = ops.vector((batch, width))
    return [ops.Slice(rows, ops.vector(start), size) for start in starts]


def _next_state(gates: Value, cell: Value, limit: float) -> tuple[Value, Value]:
    split = ops.Split(Const(1), gates, 4)
    admit, retain, candidate, emit = map(split.result, range(4))
    cell = ops.Add(ops.Mul(ops.Logistic(retain), cell), ops.Mul(ops.Logistic(admit), ops.Tanh(candidate)))
    cell = _limited(cell, limit)
    # Typed here, or inference would later recurse through all the steps.
    return ops.Mul(ops.Logistic(emit), ops.Tanh(cell)).typed(cell.type), cell


def _limited(x: Value, limit: float) -> Value:
    return x if limit == np.inf else ops.Minimum(ops.Maximum(x, Const(-limit)), Const(limit))


def _cell_limit(lstm: Lstm) -> float:
    """A quantized cell may saturate before it is clipped."""
    return min(lstm.cell_clip or np.inf, lstm.cell.type.real_range[1])


def _read(state: Tensor, shape: Shape) -> Value:
    return Opaque((state, ops.vector(shape)), "RESHAPE", True).typed(TensorType(shape))


def _write(state: Tensor, value: Value) -> Opaque:
    """Only recurrent ops write to a variable tensor. This one has a single unit: state = 1·value + 0·state + 0."""
    one, zero = Const(np.ones((1, 1))), Const(np.zeros((1, 1)))
    operands = (in_shape(value, state.type.shape), one, zero, Const(np.zeros(1)), state)
    return Opaque(operands, "RNN", True).typed(state.type)
