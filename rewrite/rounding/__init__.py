"""Where floats part from the reals, and how rounding and quantisation errors add up. See docs/precision.md."""

from rewrite.rounding.estimating import precision
from rewrite.rounding.results import Overflow, Precision, Source

__all__ = ["Overflow", "Precision", "Source", "precision"]
