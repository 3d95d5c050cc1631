"""What the rules of this family do to a linear op's parameters."""

from collections.abc import Callable
from dataclasses import replace

from circlefuse.ir import Array, Const, TensorType, Value, constant
from circlefuse.ops import Activation, Linear, TransposeConv, clamp


def is_per_channel(weights: Value) -> bool:
    return weights.type.quant is not None and weights.type.quant.per_channel


def with_outputs(f: Linear, select: Callable[[Array], Array]) -> Linear:
    """`f` with its output channels picked or reordered by a function of an array's first axis."""
    weights = constant(f.weights).rearranged(select)
    bias = None if f.bias is None else constant(f.bias).rearranged(lambda array: select(array.ravel()))
    return replace(f, weights=weights, bias=bias)


def clamped(f: Linear, activation: Activation, type: TensorType) -> Value:
    """`f`, which has no activation, with this one and this result type."""
    if isinstance(f, TransposeConv):  # few runtimes fuse its activation; `fuse_activation` asks the target
        return clamp(f.typed(type), activation)
    return replace(f, activation=activation).typed(type)


def are_stored_alike(a: Const, b: Const) -> bool:
    return a.storage.type.dtype is b.storage.type.dtype and a.type.dtype is b.type.dtype
