"""Linear layers in a row, multiplied out."""

from dataclasses import replace
from typing import NamedTuple

from circlefuse.analysis.ranges import GREATEST_FLOAT
from circlefuse.ir import FLOAT32, Array, Const, Decline, Value, constant, require
from circlefuse.ops import Activation, Conv2D, FullyConnected, Linear
from circlefuse.rewrite import Match, rule
from circlefuse.rewrite.match import LONGEST_PATH
from circlefuse.rules.common.affine import require_epsilon_kept
from circlefuse.rules.common.weights import are_stored_alike, parameters, peak

_SMALL_BYTES = 8 << 10  # larger weights may be shared, and the size gate would then decline the whole chain


class _Product(NamedTuple):
    """Some layers as one, in real numbers. It has the input and the options of the first."""

    first: Linear
    weights: Array
    bias: Array

    def after(self, inner: Linear) -> "_Product":
        w, b = parameters(inner)
        require(are_stored_alike(w, constant(self.first.weights)), "the weights are stored differently")
        mix = self.weights.reshape(len(self.weights), -1)
        weights = mix.dot(w.values.reshape(len(b), -1)).reshape(len(mix), *w.type.shape[1:])
        moved = mix.dot(b)
        require_epsilon_kept(self.bias, moved)
        return _Product(inner, weights, moved + self.bias)


def _only_mixes_channels(f: Linear) -> bool:
    return isinstance(f, FullyConnected) or (isinstance(f, Conv2D) and f.is_pointwise)


@rule(when=lambda outer, _: _only_mixes_channels(outer))
def merge_linear_chain(outer: FullyConnected | Conv2D, m: Match) -> Value:
    """W₂·(W₁∗x + b₁) + b₂  ⇒  (W₂·W₁)∗x + (W₂·b₁ + b₂)

    A dense layer after another, or a 1×1 convolution after any, if the product has fewer weights
    than the two. A bottleneck has more, and stays. A longer chain of small float32 layers goes at once.
    """
    inner = _absorb_layer_before(outer, outer.out_channels, m)
    w, b = parameters(outer)
    product = _Product(outer, w.values, b).after(inner)
    # Narrower weights go in pairs, since each pair may be the last that they can hold.
    for _ in range(LONGEST_PATH if w.storage.type.dtype is FLOAT32 else 0):
        if (longer := m.attempt(_lengthened, product)) is None:
            break
        product = longer
    first, weights, bias = product
    merged = first.with_parameters(constant(first.weights).with_values(weights, 0), Const(bias))
    return replace(merged, keep_num_dims=outer.type.rank != 2) if isinstance(merged, FullyConnected) else merged


def _lengthened(product: _Product, m: Match) -> _Product:
    require(_only_mixes_channels(product.first))
    inner = _absorb_layer_before(product.first, len(product.weights), m)
    require(inner.weights.type.nbytes <= _SMALL_BYTES)
    longer = product.after(inner)
    require(peak(longer.weights) + peak(longer.bias) < GREATEST_FLOAT)
    return longer


def _absorb_layer_before(outer: Linear, channels: int, m: Match) -> Linear:
    """`channels` is how many outputs the product has."""
    inner = m.peek(outer.x, type(outer))
    if inner is None or (isinstance(inner, Conv2D) and inner.groups > 1):
        raise Decline
    require(0 < channels <= inner.out_channels == outer.weights.type.shape[-1] and m.is_private(outer.x))
    require(inner.activation is Activation.NONE and not inner.is_hybrid and not outer.is_hybrid)
    return m.absorb(outer.x, type(outer))
