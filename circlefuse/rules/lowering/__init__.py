"""Rewrites whose worth depends on the target."""

from circlefuse.rewrite import Rule

LOWER: tuple[Rule, ...] = ()
