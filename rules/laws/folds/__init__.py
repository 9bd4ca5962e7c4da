"""The laws of recurrences. Each gives steps for the checker, which trusts none of them."""

from rules.laws.folds.chunking import chunked
from rules.laws.folds.closing import closed
from rules.laws.folds.common import NoLaw, Rewritten, folds_in
from rules.laws.folds.fusion import fused, unfused
from rules.laws.folds.masked_sums import MaskedSum
from rules.laws.folds.unrolling import unrolled

__all__ = ["MaskedSum", "NoLaw", "Rewritten", "chunked", "closed", "folds_in", "fused", "unfused", "unrolled"]
