"""Whether a pad could be left to the op that reads it. GPU back ends do that without asking."""

from collections.abc import Callable

from circlefuse import ops
from circlefuse.analysis.ranges import GREATEST_HALF, constant_range
from circlefuse.ir import Const, Op, Tensor, Value

_Producer = Callable[[Tensor], Op | None]
_LONGEST_PATH = 8


def differs_from_own_padding(pad: Op | None, reader: Op, producer: _Producer) -> bool:
    """Whether `reader` has a way to pad what `pad` does, and would compute something else by it.

    A convolution pads with zeros, and so does a sum of tensors that differ in channels. A pool leaves padding out.
    """
    if not isinstance(pad, ops.Pad | ops.PadV2) or pad.type.rank != 4 or not isinstance(pad.paddings, Const):
        return False
    if pad.type.quant:  # a GPU rounds between the two, which keeps them apart
        return False
    low, high = constant_range(pad.fill)[:2] if isinstance(pad, ops.PadV2) else (0.0, 0.0)
    axes, is_zero = pad.padded_axes.keys(), low == high == 0
    if isinstance(reader, ops.Add):
        return axes == {3} and not is_zero and not any(isinstance(operand, Const) for operand in reader.inputs)
    if not isinstance(reader, ops.Windowed) or not axes or not axes <= {1, 2}:
        return False
    if isinstance(reader, ops.MaxPool2D):
        margins = zip(pad.amounts[1:3], reader.kernel, strict=True)
        sees_input = reader.padding is ops.Padding.VALID and all(max(amounts) < size for amounts, size in margins)
        return high > -GREATEST_HALF and not (sees_input and high <= 0 and _is_rectified(pad.x, producer))
    return isinstance(reader, ops.Pool) or not is_zero


def _is_rectified(x: Value, producer: _Producer) -> bool:
    for _ in range(_LONGEST_PATH):
        if not isinstance(x, Tensor) or (op := producer(x)) is None:
            break
        if (op.bounds if isinstance(op, ops.Clamp) else ops.activation_of(op)).low >= 0:
            return True
        if not isinstance(op, ops.Movement | ops.MaxPool2D) or isinstance(op, ops.PadV2):
            break
        x = op.x
    return False
