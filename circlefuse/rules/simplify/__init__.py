"""Constants, shapes, no-ops and chains."""

from circlefuse.rewrite import Rule
from circlefuse.rules.simplify import constants

SIMPLIFY: tuple[Rule, ...] = (constants.fold_constants,)
