"""Trades that the table of one CPU favours, and that lose on another."""

from collections.abc import Sequence

from circlefuse.ir import Model, require
from circlefuse.ops import Arithmetic
from circlefuse.rewrite import Patch, Tag
from circlefuse.rewrite.gates import Gate
from circlefuse.targets.profile import Limit, objection


class LoneArithmeticGate(Gate):
    """A quantized ADD, SUB or MUL within these limits does not give way to a convolution or a float op of its own.

    Those took up to 2.7 times as long on XNNPACK with a Zen 1's kernels. Longer rows serve it better, and exactly.
    """

    def __init__(self, model: Model, limits: Sequence[Limit]) -> None:
        super().__init__(model)
        self._limits = limits

    def check(self, patch: Patch) -> None:
        op = patch.root
        is_lone = len(patch.old) == 1 and isinstance(op, Arithmetic) and op.type.quant
        if is_lone and patch.tags & Tag.TRADE_OFF and not patch.exact:
            require(patch.forced or objection(self._limits, op), "it is not clearly faster on the xnnpack target")
