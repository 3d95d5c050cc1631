"""Functions that an exporter has spelled out."""

from circlefuse.rewrite import Rule
from circlefuse.rules.functions import arithmetic, clamps, gated_activations, norms, rectifiers, softmax

NORMS: tuple[Rule, ...] = (norms.fuse_instance_norm, norms.fuse_rms_norm, norms.simplify_norm)
"""These come before all else: even the removal of a no-op can take a piece out of a norm."""

RECOGNIZE: tuple[Rule, ...] = (
    gated_activations.fuse_gelu,
    gated_activations.fuse_hard_swish,
    rectifiers.fuse_prelu,
    softmax.fuse_softmax,
    softmax.fuse_logistic,
    clamps.fuse_bounds,
    clamps.merge_clamps,
    arithmetic.sum_to_mean,
    norms.fold_affine_into_norm,
)

LOWER: tuple[Rule, ...] = (
    arithmetic.fuse_rsqrt,
    arithmetic.fuse_squared_difference,
    arithmetic.drop_abs_before_square,
    arithmetic.simplify_power,
)
"""Pieces of larger functions, which must have had their turn."""
