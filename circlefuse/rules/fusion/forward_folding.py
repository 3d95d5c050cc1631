"""Batch norm folded into the linear op after it."""

from dataclasses import replace

import numpy as np

from circlefuse.ir import FLOAT32, Array, Const, Decline, Op, Tensor, Value, require
from circlefuse.ir.encoding import require_faithful
from circlefuse.ops import (
    Activation,
    Add,
    Conv2D,
    Convolution,
    DepthwiseConv2D,
    FullyConnected,
    Linear,
    Reshaping,
    activation_of,
    clamp,
)
from circlefuse.rewrite import Match, Replacement, follows, rule
from circlefuse.rules.common.affine import (
    AFFINE_OPS,
    LARGEST_SHIFT,
    Affine,
    AffineOp,
    affine_chain,
    require_epsilon_kept,
)
from circlefuse.rules.common.weights import parameters, peak
from circlefuse.rules.fusion.commuting import Commuting, require_commutes

_DEEPEST = 8
_MOST_SIBLINGS = 8
_LARGEST_NARROW_SHIFT = 8.0  # beside weights in float16 or int8, whose rounding it multiplies
_SMALLEST_SCALE = 1e-25  # XNNPACK reads a subnormal weight as zero


@rule(when=follows(AffineOp | Commuting))
def fold_affine_forward(f: Linear, m: Match) -> Replacement:
    """W∗g(x·s + t) + b  ⇒  (W·s)∗g(x) + (W∗t + b)

    Where g is any mix of reshapes, transposes, means, resizes and pools (a maximum needs s > 0).
    Padding must stay zero, so before an op that pads, and before a RELU as in a pre-activation block,
    only the scale goes: x·s + t = (x + t/s)·s.
    """
    between, op = _path_to_affine(f, m)
    chain, activation = affine_chain(op, m), activation_of(op)
    layers = _layers_reading(f, m)
    if activation is not Activation.NONE or (chain.shift.any() and any(map(_pads, layers.values()))):
        chain = Affine(_without_scale(chain, activation, op), chain.scale, np.zeros(1))
    for step in between:
        chain = _carried(chain, step)
    return {result: _taking_in(chain, layer) for result, layer in layers.items()}


def _layers_reading(f: Linear, m: Match) -> dict[Tensor, Linear]:
    """`f` by its result, and its siblings if all can take the affine, as an attention block's three do."""
    readers = m.readers(f.x)
    results = [tensor for op in readers for tensor in op.outputs] if len(readers) <= _MOST_SIBLINGS else []
    siblings = {result: op for result in results if (op := m.peek(result, Linear)) and op.x is f.x}
    return (siblings if len(siblings) == len(readers) else {}) | {m.root.outputs[0]: f}


def _taking_in(chain: Affine, f: Linear) -> Linear:
    w, b = parameters(f)
    if f.is_hybrid:  # the kernel quantizes its input with one scale, which other ranges would not suit
        is_uniform = not chain.shift.any() and np.ptp(np.abs(chain.scale)) == 0
        require(is_uniform, f"{f.name} quantizes its input at run time")
    scale, shift = _per_weight(chain.scale, f), _per_weight(chain.shift, f)
    weights, effective = _scaled_inputs(w, scale, f)
    offset = _summed(effective * shift, f) if shift.any() else np.zeros(1)
    require_epsilon_kept(b, offset)
    if f.x.type.quant is None:  # a quantized input has been rounded more coarsely already
        limit = LARGEST_SHIFT if w.storage.type.dtype is FLOAT32 else _LARGEST_NARROW_SHIFT
        is_small = peak(chain.shift) <= limit and peak(offset) <= LARGEST_SHIFT
        require(is_small, f"so large a shift would magnify the rounding in {f.name}")
    bias = None if f.bias is None and not offset.any() else Const(b + offset)
    return replace(f, x=chain.x, weights=weights, bias=bias)


def _path_to_affine(f: Linear, m: Match) -> tuple[list[Commuting], Op]:
    """The affine op before `f`, and the ops between them in execution order."""
    between: list[Commuting] = []
    for op in m.path(f.x, Op, longest=_DEEPEST):
        if not isinstance(op, Commuting):
            require(isinstance(op, AFFINE_OPS) and any(isinstance(value, Const) for value in op.inputs))
            for step in between:
                m.absorb(step.outputs[0], Op)
            return between[::-1], m.absorb(op.outputs[0], Op, activation=True)
        between.append(op)
    raise Decline


def _pads(f: Linear) -> bool:
    """A transposed convolution spreads zeros between its inputs."""
    return f.is_padded if isinstance(f, Convolution) else not isinstance(f, FullyConnected)


def _without_scale(chain: Affine, activation: Activation, op: Op) -> Value:
    """The y for which activation(x·s + t) = y·s."""
    require((chain.scale != 1).any(), "a shift alone cannot pass padding or an activation")
    require(activation in (Activation.NONE, Activation.RELU), f"a scale cannot pass the {activation.name} of {op.name}")
    require(
        activation is Activation.NONE or (chain.scale > 0).all(), f"a negative scale cannot pass the RELU of {op.name}"
    )
    require((np.abs(chain.scale) > _SMALLEST_SCALE).all(), "a scale is zero, or nearly")
    require(op.type.quant is None, "the shift that would remain has no known range")
    if not chain.shift.any():
        return clamp(chain.x, activation)
    return Add(chain.x, Const(chain.shift / chain.scale), activation)


def _carried(chain: Affine, op: Commuting) -> Affine:
    """Move the affine from before `op` to after it."""
    moved = op.with_inputs([chain.x, *op.inputs[1:]])
    period = max(len(chain.scale), len(chain.shift))
    width = op.type.shape[-1] if op.type.rank else 1
    if (
        isinstance(op, Reshaping) and period > 1 and width > 0 and width % period == 0
    ):  # flattening repeats the channels
        scale, shift = chain.per_channel(period)
        return Affine(moved, np.tile(scale, width // period), np.tile(shift, width // period))
    require_commutes(op, chain)
    return chain._replace(x=moved)


def _per_weight(vector: Array, f: Linear) -> Array:
    """For each weight, the entry of the input channel that it multiplies; shaped to broadcast."""
    if (vector == vector[0]).all():
        return vector[:1]
    shape = f.weights.type.shape
    if isinstance(f, DepthwiseConv2D):
        return np.repeat(vector, f.depth_multiplier)
    if isinstance(f, Conv2D) and f.groups > 1:
        return np.repeat(vector.reshape(f.groups, 1, 1, -1), shape[0] // f.groups, axis=0)
    require(shape[-1] % len(vector) == 0, f"the rows of {f.name} cut across the channels")
    return np.tile(vector, shape[-1] // len(vector))


def _scaled_inputs(w: Const, scale: Array, f: Linear) -> tuple[Const, Array]:
    """w·scale, and the w that this is after rounding: a shift goes through that one, so that it still cancels."""
    values, dtype = w.values, w.storage.type.dtype
    is_per_output = scale.size == 1 or isinstance(f, DepthwiseConv2D)
    scaled = w.scaled(scale, f.out_axis) if is_per_output else w.with_values(values * scale, f.out_axis)
    if f.x.type.quant is not None or dtype is FLOAT32:
        return scaled, values
    effective = np.divide(scaled.rounded_values, scale, out=values.copy(), where=scale != 0)
    require_faithful(values, effective, dtype, f.out_axis)  # a small scale usually meets a large input
    return scaled, effective


def _summed(products: Array, f: Linear) -> Array:
    return np.asarray(products.sum(axis=tuple(axis for axis in range(products.ndim) if axis != f.out_axis)))
