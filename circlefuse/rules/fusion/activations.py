"""Activations moved into the op before them."""

from dataclasses import replace

from circlefuse.ir import Decline, Value, require
from circlefuse.ops import Clamp, Fusable, Pool
from circlefuse.rewrite import Match, rule


@rule
def fuse_activation(op: Clamp, m: Match) -> Value:
    """relu(f(x))  ⇒  f(x) with a fused activation

    RELU, RELU6 and RELU_N1_TO_1, into convolutions, dense layers, arithmetic and pools.
    """
    return absorb_with_clamp(op.x, op, m)


def absorb_with_clamp(value: Value, op: Clamp, m: Match) -> Fusable:
    """The producer of `value`, with the bounds and the quantization parameters of `op`."""
    f = m.absorb(value, Fusable, activation=True)
    require(f.type.is_real)
    both = f.activation.then(op.bounds)
    if both is None:
        raise Decline(f"no one activation is {f.activation.name} and then {op.bounds.name}")
    m.exact = f.type.quant == op.type.quant
    require(m.exact or not isinstance(f, Pool), f"{f.name} cannot change scale")
    return replace(f, activation=both).typed(f.type.with_quant(op.type.quant))
