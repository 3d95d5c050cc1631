"""Reading and rebuilding a linear op's parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from circlefuse.ir import FLOAT32, Array, Const, Decline, Quantization, TensorType, Value, constant, require
from circlefuse.ops import Activation, BatchMatMul, Linear, Pair, TransposeConv, clamp
from circlefuse.ops.linear import product_scales


def peak(values: Array) -> float:
    """The greatest magnitude, or NaN if there is one. On a short vector, `max` takes four times as long."""
    sizes = np.abs(values)
    return float(sizes.item(sizes.argmax())) if sizes.size else 0.0


def parameters(f: Linear) -> tuple[Const, Array]:
    """A linear op's weights, and its bias in real numbers."""
    weights, bias, x, result = f.weights, f.bias, f.x.type, f.type
    if not isinstance(weights, Const):
        raise Decline(f"the weights of {f.name} are computed at run time")
    require(result.is_real and x.is_real and result.dtype is x.dtype)
    if bias is None:
        return weights, np.zeros(f.out_channels)
    if not isinstance(bias, Const):
        raise Decline(f"the bias of {f.name} is computed at run time")
    if (scales := product_scales(f.x, weights)) is None:
        require(bias.type.dtype is FLOAT32)
        values = bias.values.ravel()
        if not math.isfinite(peak(values)):  # kernels clamp it to a number
            raise Decline(f"the bias of {f.name} is not finite")
        return weights, values
    require(len(scales) in (1, f.out_channels))
    return weights, bias.raw.ravel() * scales


def sums_exactly(f: Linear | BatchMatMul) -> bool:
    """Integer sums do not depend on their order. Float sums do, and the order follows the shapes."""
    return f.type.quant is not None


def is_per_channel(weights: Value) -> bool:
    return weights.type.quant is not None and weights.type.quant.per_channel


def with_outputs(f: Linear, select: Callable[[Array], Array]) -> Linear:
    """`f` with its output channels picked or reordered by a function of an array's first axis."""
    weights = constant(f.weights).rearranged(select)
    bias = None if f.bias is None else constant(f.bias).rearranged(lambda array: select(array.ravel()))
    return replace(f, weights=weights, bias=bias)


def with_zeros(weights: Const, amounts: Sequence[Pair]) -> Const:
    """Padded with real zeros along each axis, in their own encoding."""
    if weights.source is not None:
        return with_zeros(weights.storage, amounts).decoded()
    raw, quant, zero = weights.raw, weights.type.quant, 0
    if quant is not None and quant.per_channel:
        require(0 <= quant.axis < len(amounts) and not any(quant.zero_points))
        quant = Quantization.of(np.pad(quant.scales, amounts[quant.axis], mode="edge"), axis=quant.axis)
    elif quant is not None:
        zero, (least, greatest) = quant.zero_point, weights.type.dtype.limits
        require(least <= zero <= greatest)
    wider = Const.from_raw(np.pad(raw, amounts, constant_values=zero), quant)
    return wider._standing_for(np.pad(weights.values, amounts)) if weights.is_narrowed else wider


def clamped(f: Linear, activation: Activation, type: TensorType) -> Value:
    """`f`, which has no activation, with this one and this result type."""
    if isinstance(f, TransposeConv):  # few runtimes fuse its activation; `fuse_activation` asks the target
        return clamp(f.typed(type), activation)
    return replace(f, activation=activation).typed(type)


def are_stored_alike(a: Const, b: Const) -> bool:
    return a.storage.type.dtype is b.storage.type.dtype and a.type.dtype is b.type.dtype
