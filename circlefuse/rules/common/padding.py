"""Making a PAD, and telling when SAME padding does its work."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlefuse.ir import DYNAMIC, Const, Value
from circlefuse.ops import Pad, Padding, Pair, Window


def paddings(amounts: Sequence[Pair]) -> Const:
    return Const(np.array(amounts, np.int32))


def padded(x: Value, amounts: Sequence[Pair]) -> Value:
    return Pad(x, paddings(amounts)) if np.any(amounts) else x


def pads_as_same(window: Window, amounts: Pair) -> bool:
    """Whether a VALID window over the input padded by these amounts is this SAME one."""
    # SAME padding repeats with the stride, so one size of each remainder stands for all.
    sizes = range(window.span, window.span + window.stride) if window.size == DYNAMIC else [window.size]
    for size in sizes:
        same = replace(window, size=size, padding=Padding.SAME)
        valid = replace(window, size=size + sum(amounts), padding=Padding.VALID)
        if same.pads[0] != amounts[0] or same.output_size != valid.output_size:
            return False
    return True
