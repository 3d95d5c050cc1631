"""Activations that multiply x by a gate of x: GELU and HARD_SWISH.

Converters fold the outer constant into a neighbouring layer, so any constant is accepted. What is
left of it stays as a MUL, which the folds then move into that layer.
"""

import math
from dataclasses import replace

import numpy as np

from circlefuse.ir import FLOAT16, INT16, Array, Const, Value, require
from circlefuse.ops import Add, Erf, Gelu, HardSwish, Linear, Relu0To1, Relu6, Tanh
from circlefuse.rewrite.patterns import either, one_of, pattern
from circlefuse.rules.common.weights import parameters
from circlefuse.rules.functions.spellings import Factor, Real, clipped, polynomial, product

_TANH_SLOPE = math.sqrt(2 / math.pi)
_TANH_CUBE = 0.044715 * _TANH_SLOPE
_FLOAT32_WEIGHTS, _FLOAT16_WEIGHTS = 1e-6, 2e-3  # two roundings, relative to the channel's largest weight


def _gated(x: Value, sigmoid: Value, outer: Factor, slope: Factor, offset: Factor) -> Value:
    """outer·x·(slope·sigmoid + offset)"""
    return product(outer, x, Add(product(slope, sigmoid), product(offset)))


def _gelu(x: Value, approximate: bool, outer: Factor, slope: Factor, offset: Factor) -> Value:
    require(slope.times(1, offset.rounding).is_about(offset.value), "the gate does not fall to zero")
    return outer.times(2 * offset.value, offset.rounding).applied_to(Gelu(x, approximate))


@pattern
def _tanh_gelu(x: Real, outer: Factor, slope: Factor, offset: Factor) -> Value:
    return _gated(x, Tanh(polynomial(x, {"x": _TANH_SLOPE, "xxx": _TANH_CUBE})), outer, slope, offset)


@_tanh_gelu.replace
def _fuse_tanh_gelu(x: Value, outer: Factor, slope: Factor, offset: Factor) -> Value:
    return _gelu(x, True, outer, slope, offset)


@pattern
def _erf_gelu(x: Real, outer: Factor, slope: Factor, offset: Factor) -> Value:
    return _gated(x, Erf(polynomial(x, {"x": math.sqrt(0.5)})), outer, slope, offset)


@_erf_gelu.replace
def _fuse_erf_gelu(x: Value, outer: Factor, slope: Factor, offset: Factor) -> Value:
    return _gelu(x, False, outer, slope, offset)


@pattern
def _gelu_of_two_layers(f: Linear, g: Linear, outer: Factor, slope: Factor, offset: Factor) -> Value:
    return _gated(f, Erf(g), outer, slope, offset)


@_gelu_of_two_layers.replace
def _fuse_gelu_of_two_layers(f: Linear, g: Linear, outer: Factor, slope: Factor, offset: Factor) -> Value:
    """The converter has folded 1/√2 into a copy of the layer before, and perhaps 1/2 into the layer itself."""
    require(type(f) is type(g) and f.x is g.x and f.options == g.options and f.type == g.type)
    (w, b), root_two = parameters(g), np.array([math.sqrt(2)])
    ratio = _ratio(f, g)
    x = replace(g, weights=w.scaled(root_two, g.out_axis), bias=None if g.bias is None else Const(b * root_two))
    return _gelu(x, False, outer.times(ratio.value / math.sqrt(2), ratio.rounding), slope, offset)


def _ratio(f: Linear, g: Linear) -> Factor:
    """The number k for which f(x) = k·g(x)."""
    require(f.weights.type.shape == g.weights.type.shape)
    mine, theirs = _rows(f), _rows(g)
    require(np.isfinite(mine).all() and np.isfinite(theirs).all() and mine.any() and theirs.any())
    ratio = float(np.vdot(mine, theirs) / np.vdot(theirs, theirs))
    rounding = _FLOAT16_WEIGHTS if parameters(g)[0].storage.type.dtype is FLOAT16 else _FLOAT32_WEIGHTS
    allowed = rounding * np.abs(mine).max(axis=1, keepdims=True)
    require((np.abs(mine - ratio * theirs) <= allowed).all(), "the gate is that of another layer")
    return Factor(ratio, rounding)


def _rows(f: Linear) -> Array:
    """The weights and the bias of each output channel."""
    w, b = parameters(f)
    return np.column_stack([np.moveaxis(w.values, f.out_axis, 0).reshape(f.out_channels, -1), b])


fuse_gelu = one_of(
    "fuse_gelu",
    _fuse_tanh_gelu,
    _fuse_erf_gelu,
    _fuse_gelu_of_two_layers,
    doc="""x·(1 + erf(x/√2))/2  ⇒  gelu(x)

    Also with tanh(√(2/π)·(x + 0.044715·x³)) for the erf, however the terms are grouped, and where a
    converter has folded 1/√2 into a second copy of the layer before. The erf is the custom op Erf or FlexErf.
    """,
)


@pattern
def _relu6_gate(x: Real, scale: Factor) -> Value:
    shifted = polynomial(x, {"x": 1, "": 3})
    return product(scale, x, either(Relu6(shifted), clipped(shifted, 6)))


@_relu6_gate.replace
def _fuse_relu6_gate(x: Value, scale: Factor) -> Value:
    return _hard_swish(x, scale.times(6))


@pattern
def _hard_sigmoid_gate(x: Real, scale: Factor) -> Value:
    ramp = polynomial(x, {"x": 1 / 6, "": 0.5})
    return product(scale, x, either(Relu0To1(ramp), clipped(ramp, 1)))


@_hard_sigmoid_gate.replace
def _fuse_hard_sigmoid_gate(x: Value, scale: Factor) -> Value:
    return _hard_swish(x, scale)


def _hard_swish(x: Value, scale: Factor) -> Value:
    require(x.type.dtype is not INT16, "HARD_SWISH has no int16 kernel")
    return scale.applied_to(HardSwish(x))


fuse_hard_swish = one_of(
    "fuse_hard_swish",
    _fuse_relu6_gate,
    _fuse_hard_sigmoid_gate,
    doc="""x·relu6(x + 3)/6  ⇒  hard_swish(x)

    Also x·clip(x/6 + 1/2, 0, 1), which is how ONNX spells it.
    """,
)
