"""Faster forms of a recurrence: in chunks, or with the work on its inputs done ahead of the loop."""

from __future__ import annotations

from hypergraph.wire import Wire, children
from rewrite.egraph.budget import Budget
from rewrite.egraph.saturation import refusal_of
from rewrite.optimising.cost import CostModel
from rules.laws import folds
from rules.laws.chunking import chunked

_CHUNKS = (32, 64, 16, 128, 8, 4)


def faster_folds(scan: Wire, costs: CostModel, budget: Budget) -> tuple[list[folds.Rewritten], str | None]:
    """Forms that the checker accepts, and why none is chunked, if none is."""

    def price(form: folds.Rewritten) -> float:
        return costs.total([new for _, new in form.equal], children(scan)).seconds

    found = [form for form in [folds.unfused(scan)] if form.equal and not refusal_of(form.steps, form.equal)]
    prices: dict[int, tuple[float, folds.Rewritten]] = {}
    try:
        for length in _CHUNKS:
            best = min(prices, key=lambda n: prices[n][0], default=length)
            if not budget.exhausted and length in (best, 2 * best, best // 2):
                form = chunked(scan, length)
                budget.spend(len(form.steps))
                prices[length] = price(form), form
    except folds.NoLaw as obstacle:
        return found, str(obstacle)
    if not prices:
        return found, budget.exhausted
    _, form = min(prices.values(), key=lambda pair: pair[0])
    refusal = refusal_of(form.steps, form.equal)
    return found + [form] * (refusal is None), refusal
