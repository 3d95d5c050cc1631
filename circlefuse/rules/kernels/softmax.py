"""XNNPACK's SOFTMAX makes three kernel calls for each row, however short that is."""

from circlefuse.ir import Const, Value, require
from circlefuse.ops import Dequantize, Div, Exp, Mul, Quantize, ReduceMax, Softmax, Sub, Sum, Transpose, vector
from circlefuse.rewrite import Match, rule
from circlefuse.rules.kernels.filters import FOR_VECTORS

_MOST_CLASSES = 12
_FEWEST_QUANTIZED = 5


def _has_few_classes(op: Softmax, _: object) -> bool:
    return op.x.type.rank > 1 and 1 < op.x.type.shape[-1] <= _MOST_CLASSES


@rule(when=_has_few_classes, tags=FOR_VECTORS)
def transpose_softmax(op: Softmax, m: Match) -> Value:
    """softmax(x), of up to 12 classes  ⇒  (e/Σe)ᵀ, with e = exp(xᵀ − max xᵀ)

    For the classes of each pixel or anchor. Each step then runs along a row of pixels. A quantized one is computed
    in float, from 5 classes up.
    """
    require(op.beta > 0 and op.type.is_real)
    is_too_few = op.x.type.quant and op.x.type.shape[-1] < _FEWEST_QUANTIZED
    require(not is_too_few, "the quantized kernel is as fast on so few classes")
    *outer, pixels, classes = range(op.x.type.rank)
    swap, axis = vector((*outer, classes, pixels)), vector((pixels,))
    x = Transpose(Dequantize(op.x) if op.x.type.quant else op.x, swap)
    below = Sub(x, ReduceMax(x, axis, keep_dims=True))
    powers = Exp(below if op.beta == 1 else Mul(below, Const(op.beta)))
    result = Transpose(Div(powers, Sum(powers, axis, keep_dims=True)), swap)
    return Quantize(result).typed(op.type) if op.type.quant else result
