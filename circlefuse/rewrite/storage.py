"""Rules compute in real numbers. This stores their literals as each op's kernel needs them.

For a float op that is float32, in a float16 model too: a merged constant may have to cancel a large input.
"""

from typing import TypeGuard

import numpy as np

from circlefuse.ir import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Const,
    DType,
    Op,
    Quantization,
    Value,
    encoding,
    require,
)
from circlefuse.ir.sealed import assign
from circlefuse.ops import Add, Convolution, FullyConnected, Linear, Sub
from circlefuse.ops.linear import product_scales

# XNNPACK refuses a whole model if input scale × weight scale ÷ output scale leaves this range.
_REQUANTIZATION_RANGE = (2.0**-32, 256.0)
# Kernels add the products to the bias in the same accumulator, so leave them room.
_BIAS_LIMITS = {INT32: 2**30, INT64: 2**39}


def store_literals(op: Op) -> Op:
    """`op` is placed. Declines if its constants cannot be stored faithfully."""
    if isinstance(op, Linear):
        op = _with_bias(op)
        if op.x.type.quant is not None:
            return _store_parameters(op)
    elif quantized := [t.type.dtype for t in op.input_tensors if t.type.quant and t.type.is_real]:
        op = op._rewired([_per_tensor(v, quantized[0]) if _is_literal(v) else v for v in op.inputs], op.outputs)
        if isinstance(op, Add | Sub) and op.pot_scale_int16 and quantized[0] is INT16 and op.type.quant:
            # The kernel for power-of-two scales refuses a result whose scale is not that of its coarser operand.
            assign(
                op,
                pot_scale_int16=op.type.quant.scale
                == max(t.type.quant.scale for t in op.input_tensors if t.type.quant),
            )
    return op


def _is_literal(value: Value | None) -> TypeGuard[Const]:
    return isinstance(value, Const) and value.is_literal and value.type.dtype is FLOAT32


def _per_tensor(literal: Const, dtype: DType) -> Const:
    values = literal.values
    require(np.isfinite(values).all(), "a new constant is not finite")
    return Const.quantized(values, Quantization.covering(float(values.min()), float(values.max()), dtype), dtype)


def _with(op: Linear, **operands: Value) -> Linear:
    return op._rewired(list(map(operands.get, op.operand_names, op.inputs)), op.outputs)


def _with_bias(op: Linear) -> Linear:
    """Convolution kernels refuse a missing bias, or crash on it."""
    return _with(op, bias=Const(np.zeros(op.out_channels))) if op.bias is None and isinstance(op, Convolution) else op


def _store_parameters(op: Linear) -> Linear:
    x, weights, bias = op.x.type, op.weights, op.bias
    require(op.type.quant is not None, "the range of a new intermediate result is unknown")
    if _is_literal(weights):
        dtype = UINT8 if x.dtype is UINT8 else INT8
        # Older runtimes have per-channel scales only for convolutions, and never for uint8.
        axis = None if dtype is UINT8 or isinstance(op, FullyConnected) else op.out_axis
        values = weights.values
        require(np.isfinite(values).all(), "the new weights are not finite")
        weights = Const.quantized(values, encoding.weight_quantization(values, dtype, axis), dtype)
        encoding.require_faithful(values, weights.rounded_values, dtype, op.out_axis)
    if (scales := product_scales(op.x, weights)) is None or op.type.quant is None:
        return op
    (low, high), ratios = _REQUANTIZATION_RANGE, scales / op.type.quant.scale
    # Files have dead channels with smaller scales, and a stored bias shows that the scales are the file's.
    is_new = _is_literal(bias) or (bias is None and isinstance(weights, Const) and weights._wire is None)
    is_accepted = ratios.max() < high and (not is_new or low <= ratios.min())
    require(is_accepted, "XNNPACK would refuse the new requantization scale")
    if not _is_literal(bias):
        return _with(op, weights=weights)
    is_wide = x.dtype is INT16 and getattr(op, "quantized_bias_type", None) is not INT32
    dtype = INT64 if is_wide else INT32
    require(np.all(np.abs(bias.values / scales) < _BIAS_LIMITS[dtype]), f"the new bias overflows {dtype}")
    return _with(op, weights=weights, bias=Const.quantized(bias.values, Quantization.of(scales), dtype))
