"""Pools as other ops, for back ends that lack them in some form."""

import math

import numpy as np

from circlefuse.ir import Const, Value, require
from circlefuse.ops import AveragePool2D, DepthwiseConv2D, Mean, Pool, vector
from circlefuse.rewrite import Match, Tag, rule
from circlefuse.rules.lowering.subsampling import subsampled

_MOST_WEIGHTS = 1 << 20


@rule(exact=True, tags=Tag.TRADE_OFF)
def point_pool_to_depthwise(pool: Pool, m: Match) -> Value:
    """pool₁ₓ₁(x), with a stride  ⇒  depthwise₁ₓ₁(x, 1), with that stride

    Such a pool only drops pixels, as in the shortcuts of ResNetV2. XNNPACK leaves it to the CPU.
    """
    require(pool.kernel == (1, 1) and pool.stride != (1, 1))
    _require_same_quantization(pool)
    return subsampled(pool.x, pool.stride)


@rule(tags=Tag.TRADE_OFF)
def global_pool_to_mean(pool: AveragePool2D, m: Match) -> Value:
    """average_pool(x), over the whole image  ⇒  mean(x, [1, 2])

    XNNPACK has a quantized MEAN, but no quantized average pool.
    """
    require(pool.x.type.quant and pool.kernel == pool.x.type.shape[1:3] and pool.type.shape[1:3] == (1, 1))
    _require_same_quantization(pool)
    require(not pool.is_padded)
    return Mean(pool.x, vector((1, 2)), keep_dims=True)


@rule(tags=Tag.TRADE_OFF)
def average_pool_to_depthwise(pool: AveragePool2D, m: Match) -> Value:
    """average_pool(x)  ⇒  depthwise(x, 1/n)

    For quantized pools, which XNNPACK leaves to the CPU.
    """
    require(pool.x.type.quant and pool.kernel != (1, 1))
    return as_depthwise(pool)


def as_depthwise(pool: AveragePool2D) -> Value:
    channels = pool.x.type.shape[3]
    require(math.prod(pool.kernel) <= _MOST_WEIGHTS / max(channels, 1) and channels > 0)
    _require_same_quantization(pool)
    require(not pool.is_padded, "the pool leaves its padding out of the average, and a convolution would not")
    weights = Const(np.full((1, *pool.kernel, channels), 1 / math.prod(pool.kernel)))
    return DepthwiseConv2D(pool.x, weights, None, pool.stride, pool.padding)


def _require_same_quantization(pool: Pool) -> None:
    """Pool kernels work on the stored integers, whatever the scales say."""
    require(pool.type.is_real and pool.x.type.quant == pool.type.quant, "the pool changes scale")
