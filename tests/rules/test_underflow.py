"""Two small factors may suit a large input, though their product is no float32."""

import numpy as np
import pytest

from circlefuse.ir import Const
from circlefuse.ops import Conv2D, Div, Mul
from circlefuse.rules.fusion.batch_norm import fold_affine, mul_add_to_depthwise
from circlefuse.rules.fusion.forward_folding import fold_affine_forward
from circlefuse.rules.layout.chains import merge_linear_chain
from circlefuse.rules.simplify.arithmetic import merge_constant_operands, merge_reciprocal
from circlefuse.testing import applies, declines, positive, tensor


def tiny(*shape):
    return Const(positive(*shape).values * 1e-25)


def conv(x):
    return Conv2D(x, tiny(4, 1, 1, 4), Const(np.zeros(4)))


PRODUCTS = {
    fold_affine: lambda x: Mul(conv(x), tiny(4)),
    fold_affine_forward: lambda x: conv(Mul(x, tiny(4))),
    mul_add_to_depthwise: lambda x: Mul(Mul(x, tiny(4)), tiny(4)),
    merge_linear_chain: lambda x: conv(conv(x)),
    merge_constant_operands: lambda x: Mul(Mul(x, tiny(6, 1)), tiny(6, 1)),
    merge_reciprocal: lambda x: Div(tiny(4), Mul(x, Const(1e25))),
}


@pytest.mark.parametrize("rule", PRODUCTS, ids=lambda rule: rule.name)
def test_a_constant_that_would_become_zero_is_declined(rule):
    declines(rule, PRODUCTS[rule](tensor(1, 6, 6, 4)), because="underflows float32")


def test_one_dead_channel_may_underflow():
    dying = np.array([1, 1, 1, 1e-25])
    y = Conv2D(tensor(1, 6, 6, 4), Const(positive(4, 1, 1, 4).values * dying.reshape(4, 1, 1, 1)), positive(4))
    applies(fold_affine, Mul(y, Const(dying)), leaving=[Conv2D])
