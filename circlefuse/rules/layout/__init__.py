"""Transposes, padding, and the forms of linear ops."""

from circlefuse.rewrite import Rule
from circlefuse.rules.layout import regions, transposes

SIMPLIFY: tuple[Rule, ...] = (
    transposes.merge_transposes,
    transposes.transpose_to_reshape,
    regions.remove_transposes,
    regions.remove_transposes_across_sums,
)
FOLD: tuple[Rule, ...] = (transposes.fold_affine_through_transpose, transposes.fuse_activation_through_transpose)
