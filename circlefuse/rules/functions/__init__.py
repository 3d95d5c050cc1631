"""Functions that an exporter has spelled out."""

from circlefuse.rewrite import Rule

RECOGNIZE: tuple[Rule, ...] = ()
LOWER: tuple[Rule, ...] = ()
