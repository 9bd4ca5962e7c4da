"""Faster forms of a recurrence: in chunks, or with the work on its inputs moved out of the loop or into it."""

from __future__ import annotations

from collections.abc import Sequence

from hypergraph.wire import Wire, children, walk
from rewrite.egraph.budget import Budget
from rewrite.egraph.saturation import refusal_of
from rewrite.optimising.cost import CostModel
from rules.laws import folds

_CHUNKS = (32, 64, 16, 128, 8, 4)
_SHORTEST_SUM = 128
"""A masked sum over fewer positions is about one chunk already."""


def recurrences_in(roots: Sequence[Wire], costs: CostModel) -> list[Wire]:
    """The folds, and the sums over earlier positions that may be folds."""
    sums = filter(None, map(folds.MaskedSum.of, walk(roots)))
    return [*folds.folds_in(roots), *(found.given for found in sums if costs.value(found.length) >= _SHORTEST_SUM)]


def faster_folds(wire: Wire, costs: CostModel, budget: Budget) -> tuple[list[folds.Rewritten], str | None]:
    """Forms that the checker accepts, and why a fold is not chunked, if it is not."""
    if masked := folds.MaskedSum.of(wire):
        # Most such sums, as those of softmax attention, are no folds. That needs no note.
        try:
            scan, as_fold = masked.as_fold()
            if refusal_of(as_fold.steps, as_fold.equal):
                return [], None
            return [as_fold, _best_chunks(scan, costs, budget)], None
        except folds.NoLaw:
            return [], None
    moved = (folds.unfused(wire), folds.fused(wire))
    found = [form for form in moved if form.equal and not refusal_of(form.steps, form.equal)]
    try:
        return [*found, _best_chunks(wire, costs, budget)], None
    except folds.NoLaw as obstacle:
        return found, str(obstacle)


def _best_chunks(scan: Wire, costs: CostModel, budget: Budget) -> folds.Rewritten:
    """Goes on doubling or halving the length of a chunk while that is predicted to pay."""
    priced: dict[int, tuple[float, folds.Rewritten]] = {}
    for length in _CHUNKS:
        best = min(priced, key=lambda n: priced[n][0], default=length)
        if not budget.exhausted and length in (best, 2 * best, best // 2):
            form = folds.chunked(scan, length)
            budget.spend(len(form.steps))
            priced[length] = costs.total([new for _, new in form.equal], children(scan)).seconds, form
    if not priced:
        raise folds.NoLaw(budget.exhausted)
    _, form = min(priced.values(), key=lambda pair: pair[0])
    if refusal := refusal_of(form.steps, form.equal):
        raise folds.NoLaw(refusal)
    return form
