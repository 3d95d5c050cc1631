from circlefuse.ir import Const
from circlefuse.ops import Add, Mul
from circlefuse.rules.fusion.batch_norm import mul_add_to_depthwise
from circlefuse.testing import applies, declines, tensor


def test_scalars_become_a_depthwise_conv_at_any_size_but_not_on_a_colour_image():
    applies(mul_add_to_depthwise, Add(Mul(tensor(1, 32, 32, 8), Const(2.0)), Const(0.5)))
    declines(mul_add_to_depthwise, Add(Mul(tensor(1, 32, 32, 3), Const(2.0)), Const(0.5)), because="no faster")
