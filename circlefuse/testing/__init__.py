"""Testing a rule on the real interpreter. docs/writing-a-rule.md shows how."""

from circlefuse.testing.checks import applies, catches, declines
from circlefuse.testing.encodings import ENCODINGS
from circlefuse.testing.graphs import model_of, positive, randn, reseed, tensor

__all__ = ["ENCODINGS", "applies", "catches", "declines", "model_of", "positive", "randn", "reseed", "tensor"]
