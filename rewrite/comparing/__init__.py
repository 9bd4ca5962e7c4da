"""In what sense two models are the same, and what one model's symmetries, fields and cuts are."""

from rewrite.comparing.comparison import Comparison, compare
from rewrite.comparing.equivariance import equivariant
from rewrite.comparing.fields import Locality, locality
from rewrite.comparing.readouts import Access, accessibility

__all__ = ["Access", "Comparison", "Locality", "accessibility", "compare", "equivariant", "locality"]
