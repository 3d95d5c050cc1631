"""Constants, shapes, no-ops and chains."""

from circlefuse.rewrite import Rule
from circlefuse.rules.simplify import constants, duplicates, shapes

SIMPLIFY: tuple[Rule, ...] = (
    constants.fold_constants,
    shapes.fold_shape,
    shapes.fold_reshape_shape,
    duplicates.merge_duplicates,
)
