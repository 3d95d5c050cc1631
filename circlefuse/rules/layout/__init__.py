"""Transposes, padding, and the forms of linear ops."""

from circlefuse.rewrite import Rule

SIMPLIFY: tuple[Rule, ...] = ()
FOLD: tuple[Rule, ...] = ()
