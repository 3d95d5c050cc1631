"""A transposed convolution as an ordinary one."""

from circlefuse.ir import Value, constant, require
from circlefuse.ops.linear import Conv2D, TransposeConv
from circlefuse.ops.movement import reshape, vector
from circlefuse.ops.pads import Pad
from circlefuse.ops.slicing import Slice
from circlefuse.ops.window import Padding, Pair


def as_convolution(op: TransposeConv) -> Value:
    """Zeros go between the input's pixels and around them, and the flipped filter slides over that."""
    require(op.x.type.is_static and op.type.is_static, "its sizes are not fixed")
    spread, weights = _spread(op.x, op.stride), constant(op.weights)
    amounts = []
    for axis, window in enumerate(op.windows, 1):
        cropped, _ = window.pads
        amounts.append((window.kernel - 1 - cropped, max(window.size + cropped - spread.type.shape[axis], 0)))
    flipped = weights.rearranged(lambda array: array[:, ::-1, ::-1])
    conv = Conv2D(_padded(spread, (0, 0), *amounts, (0, 0)), flipped, op.bias, padding=Padding.VALID)
    conv = conv.typed(op.type.with_shape(conv.type.shape))
    return conv if conv.type == op.type else Slice(conv, vector((0, 0, 0, 0)), vector(op.type.shape))


def _spread(x: Value, stride: Pair) -> Value:
    """Each pixel at the top left of a block of zeros, without a tensor of rank 5."""
    (batch, height, width, channels), (down, across), none = x.type.shape, stride, (0, 0)
    if across > 1:
        x = reshape(_padded(x, none, none, none, (0, (across - 1) * channels)), (batch, height, -1, channels))
    if down > 1:
        x = reshape(
            _padded(x, none, none, (0, (down - 1) * across * width), none), (batch, height * down, -1, channels)
        )
    return x


def _padded(x: Value, *amounts: Pair) -> Value:
    return Pad(x, vector(sum(amounts, ())).reshaped((4, 2))) if any(map(any, amounts)) else x
