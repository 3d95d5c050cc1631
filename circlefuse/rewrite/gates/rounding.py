"""Patches whose rounding would not stay small."""

from collections.abc import Iterable, Sequence

import numpy as np

from circlefuse.analysis.hazards import BARE_POLE, EXACT_POINT, LARGEST_NARROW_SHIFT, MAGNIFIER, STEP, TIE
from circlefuse.analysis.reach import Hazard, Reach
from circlefuse.ir import Const, Model, Op, constant, require
from circlefuse.ir.encoding import channel_norms
from circlefuse.ops import Arithmetic, BatchMatMul, Linear
from circlefuse.rewrite.gates.gate import Gate
from circlefuse.rewrite.patch import Patch
from circlefuse.rewrite.rule import Tag

REQUANTIZE = "--requantize"

_LAYERS = Linear, BatchMatMul


class RoundingGate(Gate):
    """Declines a patch that is not bit-exact, if something further on would make much of the difference."""

    def __init__(self, model: Model, requantize: bool) -> None:
        super().__init__(model)
        self._requantize = requantize
        self._reaches: dict[Hazard, Reach] = {}

    def check(self, patch: Patch) -> None:
        if patch.exact:
            return
        require(not self._feeds(patch, TIE), "a tie in a later arg-max pool could break the other way")
        constants = _new_constants(patch)
        if _regroups(patch, constants):
            hazard = BARE_POLE if _folds_learned_constants(patch) else EXACT_POINT
            require(not self._feeds(patch, hazard), "it could move the zero of a later pole, or a threshold")
        if rounded := [const for const in constants if const.is_narrowed]:
            require(not self._feeds(patch, MAGNIFIER), "a later op would magnify the rounding of the new weights")
            require(
                not _meets_large_shift(patch, rounded), "so large a shift would magnify the new constants' rounding"
            )
        is_quantized = Tag.REQUANTIZES in patch.tags or _touch_quantized(patch.matched)
        patch.requantizes = is_quantized or self._feeds(patch, STEP)
        require(self._requantize or not patch.requantizes, "quantized values would change", REQUANTIZE)

    def commit(self, patch: Patch) -> None:
        self._update(patch.subgraph, patch.entering, patch.leaving)

    def revert(self, patch: Patch) -> None:
        self._update(patch.subgraph, patch.leaving, patch.entering)

    def _update(self, subgraph: int, come: Sequence[Op], gone: Sequence[Op]) -> None:
        for reach in self._reaches.values():
            reach.update(self.model.graphs[subgraph], come, gone)

    def _feeds(self, patch: Patch, hazard: Hazard) -> bool:
        if hazard not in self._reaches:
            self._reaches[hazard] = Reach(self.model, hazard)
        return self._reaches[hazard].holds(patch.results)


def _touch_quantized(ops: Iterable[Op]) -> bool:
    for op in ops:
        for tensor in op.input_tensors + op.outputs:
            if tensor.type.quant and not isinstance(tensor, Const):
                return True
    return False


def _new_constants(patch: Patch) -> list[Const]:
    """Those of float results and of the ops that write them. Quantized ones are `--requantize`'s concern."""
    known = {tensor for op in patch.matched for tensor in op.input_tensors}
    read = [tensor for op in patch.new if not _touch_quantized([op]) for tensor in op.input_tensors]
    return [t for t in (*read, *patch.results.values()) if isinstance(t, Const) and t.type.is_real and t not in known]


def _regroups(patch: Patch, constants: list[Const]) -> bool:
    """Whether it merges the constants of several ops, so that a result of exactly zero may no longer be one."""
    arithmetic = sum(isinstance(op, (Arithmetic, *_LAYERS)) for op in patch.matched)
    return arithmetic > 1 and bool(constants or not patch.new)


def _folds_learned_constants(patch: Patch) -> bool:
    """A batch norm and its layer hit no value by design. Scalar constants are a formula's, which may."""
    operands = [tensor for op in patch.matched if isinstance(op, Arithmetic) for tensor in op.input_tensors]
    is_per_channel = any(isinstance(tensor, Const) and tensor.type.size > 1 for tensor in operands)
    return is_per_channel and any(isinstance(op, _LAYERS) for op in patch.matched)


def _meets_large_shift(patch: Patch, rounded: list[Const]) -> bool:
    """Whether a rounded constant is large itself, or is weights whose bias is there to cancel a large product."""
    for op in patch.new:
        if isinstance(op, Linear) and op.weights in rounded and isinstance(op.bias, Const):
            sizes = np.maximum(channel_norms(constant(op.weights).values, op.out_axis), 1)
            if np.any(np.abs(op.bias.values.ravel()) > LARGEST_NARROW_SHIFT * sizes):
                return True
    folded = [const for const in rounded if const in patch.results.values()]
    return any(np.abs(const.values).max() > LARGEST_NARROW_SHIFT for const in folded)
