"""Other ways to write a graph, which cost more as they stand and pay only once they are tiled.

The e-graph would never extract them, so each gets a search of its own, and the cheapest result wins.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import along
from hypergraph.dtypes import LOWEST
from hypergraph.passes.offsets import on_a_line
from hypergraph.wire import Array, Wire, walk
from rewrite.egraph.saturation import refusal_of
from rewrite.optimising.candidates import Candidate
from rewrite.optimising.cost import CostModel
from rewrite.optimising.exploring import Explorer
from rules import theorems
from rules.block_masks import is_intricate, with_tables
from rules.declare import lemma
from rules.normal.terms import work_limit
from rules.proof import Lemma, Step

Rewrite = Callable[[Wire, CostModel], Lemma | None]
_LONG = 256
"""Nothing is gained by skipping or grouping along a shorter axis."""
_QUICK = 5000
"""The steps of the normal form that showing that no row of a mask is empty may take."""
_WORTH = 0.9
"""A variant must be predicted to take at most this share of the time."""


def explore(explorer: Explorer, roots: Sequence[Wire]) -> list[Candidate]:
    """As `Explorer.explore`, with the best variant's result in the first place."""
    best, *others = explorer.explore(roots)
    start, total = Candidate(tuple(roots), ()), explorer.preferences(roots).total
    for rewrites in _VARIANTS:
        variant = start
        for rewrite in rewrites:
            variant = rewritten(variant, rewrite, explorer)
        if variant.roots == start.roots or explorer.is_late():
            continue
        own = explorer.anew()
        found = own.explore(variant.roots)[0]
        if total(found.roots) < _WORTH * total(best.roots):
            best, start = Candidate(found.roots, variant.steps + found.steps), variant
            explorer.log.include(own.log)
            explorer.log.untiled = {}
    return [best, *others]


def rewritten(candidate: Candidate, rewrite: Rewrite, explorer: Explorer) -> Candidate:
    """With a rewrite made at every edge outside loops where it applies and the checker accepts it."""
    image: dict[Wire, Wire] = {}
    steps: list[Step] = []
    for old in walk(candidate.roots):
        wire = image[old] = old.with_inputs(image[w] for w in old.inputs)
        step = None if wire.in_loop or not wire.operands else rewrite(wire, explorer.costs)
        if step is not None and explorer.trusts([step]) and refusal_of([step], []) is None:
            image[old] = step.right
            steps.append(step)
    return Candidate(tuple(image[w] for w in candidate.roots), (*candidate.steps, *steps))


def _by_offset(wire: Wire, costs: CostModel) -> Lemma | None:
    """A table or a costly function that is looked up by `i − j` is worked out once for each offset."""
    is_costly = isinstance(wire.op, ops.Gather) or (isinstance(wire.op, ops.Map) and wire.op.function.flops > 4)
    long = [k for k in range(wire.batch_rank) if costs.value(wire.shape[k]) >= _LONG]
    if not is_costly or len(long) != 2 or (line := on_a_line(wire.array, *long)) is None:
        return None
    return lemma("Yoneda sliding: one entry for each offset", wire, b.materialise(line))


def _spelled_out(wire: Wire, costs: CostModel) -> Lemma | None:
    """The library's attention under any mask, as a softmax that can be tiled.

    The library gives zeros for a row that sees nothing. Here such a row sees everything and is zeroed afterwards, so
    that its gradient is no NaN either.
    """
    if not isinstance(wire.op, ops.Defined) or wire.op.name != "attention" or len(wire.operands) != 4:
        return None
    (q, k, v, mask), params = wire.operands, dict(wire.op.params)
    if params["causal"] or costs.value(mask.shape[-1]) < _LONG:
        return None
    scores = b.mul(b.matmul(q, k.move(-1, -2)), params["scale"])
    scores = b.cast(scores, "float64" if q.dtype == "float64" else "float32")
    cuts = {w for w in wire.inputs if w.dtype != "bool"}
    if mask.dtype == "bool":
        blind = b.pointwise("not", b.reduce("max", mask, [-1], keep=True))
        with work_limit(_QUICK):
            is_never_empty = theorems.is_never_empty(mask)
        if is_never_empty:
            blind = b.constant(0, "bool", blind.shape)
        else:
            cuts.update(filter(is_intricate, walk([mask.wire])))
        scores = b.where(b.pointwise("or", mask, blind), scores, -math.inf)
    else:
        blind = b.pointwise("eq", b.reduce("max", mask, [-1], keep=True), -math.inf)
        blind = blind if _may_be_infinite(mask) else b.constant(0, "bool", blind.shape)
        scores = b.add(scores, b.cast(b.where(blind, 0, mask), scores.dtype))
    result = b.where(blind, 0, b.matmul(b.cast(along("softmax", scores, -1), v.dtype), v))
    return Lemma("definition: attention under a mask", wire, b.materialise(result), frozenset(cuts))


def _may_be_infinite(mask: Array) -> bool:
    """Whether an added mask is more than a bias from the weights."""
    floats = (w for w in walk([mask.wire], lambda w: w.dtype not in LOWEST) if w.dtype in LOWEST)
    return any(isinstance(w.op, ops.Input | ops.Opaque) or b.value_of(w.array) == -math.inf for w in floats)


def _without_fills(wire: Wire, costs: CostModel) -> Lemma | None:
    right = theorems.without_underflow(wire) if costs.count(wire.targets) >= _LONG else None
    if right is None:
        return None
    return Lemma("floats: masked weights underflow", wire, b.materialise(right), theorem=(theorems.UNDERFLOW, 0))


def _by_blocks(wire: Wire, costs: CostModel) -> Lemma | None:
    if (right := with_tables(wire)) is None:
        return None
    return Lemma("bifunctoriality: a mask by blocks", wire, b.materialise(right), theorem=(theorems.BLOCKS, 0))


def _by_groups(wire: Wire, costs: CostModel) -> Lemma | None:
    """The maxima of groups can be streamed, which leaves a top-k of a few groups. Their entries are computed again."""
    if not isinstance(wire.op, ops.TopK) or not isinstance(extent := wire.targets[0], int):
        return None
    ratio = extent // max(1, costs.value(wire.op.k))
    if ratio < 2 * _LONG:
        return None
    # The two rankings take about as long as each other at this size. One that divides the axis leaves no remainder.
    balanced = math.sqrt(ratio) / 2
    size = min(range(16, int(2 * balanced) + 1, 16), key=lambda n: (extent % n != 0, abs(math.log(n / balanced))))
    if (right := theorems.top_by_groups(wire, size)) is None:
        return None
    return Lemma("associativity: top-k by groups", wire, b.materialise(right), theorem=(theorems.GROUPS, size))


_VARIANTS: Sequence[Sequence[Rewrite]] = [(_by_offset, _spelled_out, _without_fills, _by_blocks), (_by_groups,)]
"""The rewrites that make each variant, in order."""
