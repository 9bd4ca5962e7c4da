"""In what sense two models are the same, and what one model's symmetries, receptive fields and cuts are."""

from rewrite.comparing.comparison import Comparison, compare
from rewrite.comparing.equivariance import equivariant
from rewrite.comparing.readouts import Access, accessibility
from rewrite.comparing.receptive_fields import Locality, locality

__all__ = ["Access", "Comparison", "Locality", "accessibility", "compare", "equivariant", "locality"]
