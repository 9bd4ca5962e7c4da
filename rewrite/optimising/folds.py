"""Faster forms of a recurrence: in chunks, or with the work on its inputs done ahead of the loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hypergraph import ops
from hypergraph.build import materialise, through_copy
from hypergraph.wire import Array, Wire, children, replace, walk
from rewrite.egraph.budget import Budget
from rewrite.egraph.saturation import refusal_of
from rewrite.optimising.cost import CostModel
from rules.laws import folds

_CHUNKS = (64, 32, 128, 16, 256)


def faster_folds(
    scan: Wire, costs: CostModel, improved: Callable[[Sequence[Wire]], Sequence[Wire]], budget: Budget
) -> tuple[list[folds.Rewritten], str | None]:
    """Forms that the checker accepts, and why none is chunked, if none is. `improved` searches some wires."""

    def improve(arrays: list[Array]) -> list[Array]:
        # To the search a carry is an input. The induction then proves the chunk as it comes back.
        roots = list(map(materialise, arrays))
        blanks = {w: Wire(ops.Input(w.type, f"carry {w.op.slot}")) for w in walk(roots) if isinstance(w.op, ops.Carry)}
        blanks = {w: blank for w, blank in blanks.items() if any(s.name == "chunk" for s in w.free)}
        better = improved(list(map(replace(roots, blanks).__getitem__, roots)))
        image = replace(better, {blank: w for w, blank in blanks.items()})
        return [through_copy(image[w]) for w in better]

    def price(form: folds.Rewritten) -> float:
        return costs.total([new for _, new in form.equal], children(scan)).seconds

    found = [form for form in [folds.unfused(scan)] if form.equal and not refusal_of(form.steps, form.equal)]
    prices: dict[int, tuple[float, folds.Rewritten]] = {}
    try:
        for length in _CHUNKS:
            best = min(prices, key=lambda n: prices[n][0], default=length)
            if not budget.exhausted and length in (best, 2 * best, best // 2):
                form = folds.chunked(scan, length, improve)
                budget.spend(len(form.steps))
                prices[length] = price(form), form
    except folds.NoLaw as obstacle:
        return found, str(obstacle)
    if not prices:
        return found, budget.exhausted
    _, form = min(prices.values(), key=lambda pair: pair[0])
    refusal = refusal_of(form.steps, form.equal)
    return found + [form] * (refusal is None), refusal
