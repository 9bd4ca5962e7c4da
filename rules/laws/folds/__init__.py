"""The laws of recurrences. Each gives steps for the checker, which trusts none of them."""

from rules.laws.folds.chunking import chunked
from rules.laws.folds.closing import Decays, closed
from rules.laws.folds.common import NoLaw, Rewritten, folds_in
from rules.laws.folds.doubling import doubled
from rules.laws.folds.fusion import fused, unfused
from rules.laws.folds.masked_sums import MaskedSum
from rules.laws.folds.unrolling import split, unpeeled, unrolled

__all__ = [
    "Decays",
    "MaskedSum",
    "NoLaw",
    "Rewritten",
    "chunked",
    "closed",
    "doubled",
    "folds_in",
    "fused",
    "split",
    "unfused",
    "unpeeled",
    "unrolled",
]
