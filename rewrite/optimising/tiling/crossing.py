"""Sums of one large array along two different axes, in one parallel nest of loops.

The gradients of both sides of a product are such sums. The longer axis is cut into shares. Each share's loop gives
its own rows of one sum, and a partial total of the other. The totals are added in a fixed order, so no result depends
on how the threads run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.passes.axes import keep, spread
from hypergraph.wire import Array, Wire, replace, walk
from rewrite.egraph.saturation import refusal_of, steps_of
from rewrite.optimising.candidates import Candidate
from rewrite.optimising.cost import CostModel
from rewrite.optimising.scheduling import is_loop
from rewrite.optimising.tiling.loops import Plan, tile
from rewrite.optimising.tiling.regions import Region
from rewrite.optimising.tiling.split_k import shares
from rules.proof import Lemma, Step
from rules.signs import SignAnalysis

_STEP = 128
"""Each step reads the whole of the other axis, so a shorter one waits for memory."""
Kept = Mapping[tuple[int, ...], int]
"""For some axes of the large array, the axis of a result that runs along them."""


class _Aligned(NamedTuple):
    """`wire` has the shares and then the common axes first, and `back` is the result as made from it."""

    wire: Wire
    back: Wire


def crossed(
    totals: Mapping[Wire, Kept], rows: Mapping[Wire, Kept], inside: frozenset[Wire], peak: Wire, costs: CostModel
) -> Candidate | None:
    """Wires equal to `totals` and then `rows`, from one C kernel. The loop runs along an axis that only `rows` keep."""
    results = [*totals, *rows]
    ours, theirs = set(next(iter(totals.values()))), set(next(iter(rows.values())))
    common, own = sorted(ours & theirs), theirs - ours
    if len(own) != 1 or not all(isinstance(w.op, ops.Contract) and w.dtype in ("float32", "float64") for w in results):
        return None
    (along,) = own
    first, kept = next(iter(rows.items()))
    extent, programs = first.shape[kept[along]], costs.count(first.shape[kept[axes]] for axes in common)
    count = math.ceil(costs.target.units / programs)
    if not isinstance(extent, int) or extent % count or any(w.targets != (extent,) for w in totals):
        return None
    aligned = [_partial(w, [kept[axes] for axes in common], count) for w, kept in totals.items()]
    aligned += [_in_shares(w, [kept[axes] for axes in (along, *common)], count) for w, kept in rows.items()]
    roots = [x.wire for x in aligned]
    region = Region(roots[0], inside | set(roots), peak, frozenset())
    plan = Plan(tuple((k, 1) for k in range(1 + len(common)) if roots[0].shape[k] != 1), _STEP)
    riders = dict.fromkeys(roots[len(totals) :], 1 + len(common))
    made, derivation = tile(roots, region, plan, costs, SignAnalysis(), riders)
    outside = {w for v in inside for w in v.inputs} - inside
    nests = [w for w in walk(made, outside.__contains__) if is_loop(w) and not w.in_loop and w not in outside]
    if not nests or not all(map(costs.is_native, nests)):
        return None
    steps: list[Step] = list(steps_of(*derivation.steps))
    for result, x in zip(results, aligned, strict=True):
        cuts = frozenset(result.inputs if result in totals else [result])
        steps.append(Lemma("associativity: share reduction", result, x.back, cuts))
    found = tuple(replace([x.back], {x.wire: new})[x.back] for x, new in zip(aligned, made, strict=True))
    return None if refusal_of(steps, zip(results, found, strict=True)) else Candidate(found, tuple(steps))


def _order(leading: Sequence[int], rank: int) -> list[int]:
    return [*leading, *(k for k in range(rank) if k not in leading)]


def _partial(total: Wire, common: Sequence[int], count: int) -> _Aligned:
    order, rank = _order(common, total.batch_rank), total.batch_rank
    operands = [shares(keep(x, [*order, rank]), rank, count) for x in total.operands]
    partial = Wire(total.op, operands, rank + 1)
    return _Aligned(partial, b.materialise(spread(b.reduce("sum", partial.array, [0]), order, total.shape)))


def _in_shares(result: Wire, leading: Sequence[int], count: int) -> _Aligned:
    """The first of the `leading` axes is the one that is shared out. Each share of it comes after the others."""
    order, place = _order(leading, len(result.shape)), len(leading)
    x: Array = keep(result.array, order)
    wire = b.materialise(shares(x, 0, count).move(1, place))
    return _Aligned(wire, b.materialise(spread(wire.array.move(place, 1).reshape(x.shape), order, result.shape)))
