"""Several results of one large intermediate, tiled together where they keep the same axes of it.

Attention's output and its row totals keep the queries, and so does the gradient of the queries. The gradients of the
keys and the values keep the keys. Each family is one nest of loops, which computes its tiles of the intermediate anew.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass

from hypergraph import build as b
from hypergraph import ops
from hypergraph.passes.axes import keep, spread, used
from hypergraph.passes.users import downstream, users
from hypergraph.wire import Array, Wire, children, replace, walk
from rewrite.egraph.budget import Budget
from rewrite.egraph.saturation import steps_of
from rewrite.optimising.candidates import Candidate, substituted
from rewrite.optimising.cost import CostModel
from rewrite.optimising.scheduling import is_loop, schedule
from rewrite.optimising.tiling.crossing import crossed
from rewrite.optimising.tiling.loops import parallel_axes
from rewrite.optimising.tiling.plans import Planner
from rewrite.optimising.tiling.regions import Region, between
from rules.proof import Lemma
from rules.signs import SignAnalysis

_SMALLEST = 1 << 16
"""An intermediate with fewer entries is stored."""
_SWELL = 4
"""An intermediate is large from where it has this many times the entries of each of its inputs."""


def large_wires(wires: Sequence[Wire], costs: CostModel) -> dict[Wire, int]:
    """Those that are far larger than what they are made from, each with the entries of the largest such array."""
    large: dict[Wire, int] = {}
    for wire in (w for w in wires if w.operands and w.op.broadcasts and not is_loop(w)):
        entries = costs.count(wire.shape)
        arrays = [x for x in wire.operands if not isinstance(x.wire.op, ops.Position)]
        source = max((large.get(x.wire, _entries_read(x, costs)) for x in arrays), default=0)
        inherited = [large[w] for w in wire.inputs if w in large and costs.count(w.shape) <= entries]
        if entries >= max(_SMALLEST, _SWELL * source):
            large[wire] = source
        elif inherited:
            large[wire] = max(inherited)
    return large


def _entries_read(x: Array, costs: CostModel) -> int:
    return min(costs.count(x.wire.shape), costs.count(x.shape[k] for k in used(x)))


@dataclass
class _Family:
    results: list[Wire]
    wires: set[Wire]
    """The results, and all that a tile of them computes."""
    peak: Wire
    is_late: bool


@dataclass
class FamilyTiler:
    """Nothing that depends on a wire in `late` shares a loop with anything that does not."""

    costs: CostModel
    budget: Budget
    room: float | None
    late: Collection[Wire]

    def __post_init__(self) -> None:
        self._signs = SignAnalysis()

    def tiled(self, roots: Sequence[Wire]) -> Candidate | str:
        """The roots with no large intermediate stored, or the reason why one has to be."""
        wires = schedule(roots, set())
        large = large_wires(wires, self.costs)
        ends = [w for w in wires if w not in large and any(v in large for v in children(w))]
        if not large.keys().isdisjoint(roots) or not all(w.op.broadcasts and not is_loop(w) for w in ends):
            return "its largest intermediate is needed whole"
        readers = users(wires, children)
        families = self._families(ends, wires, large.keys())
        tiled: dict[tuple[Wire, ...], Candidate] = {}
        for family in families:
            theirs = (w for other in families if other is not family for w in other.wires)
            elsewhere = {*roots, *(v for w in theirs for v in w.inputs)}
            small = (w for w in wires if w in family.wires and w not in large)
            results = tuple(w for w in small if w in elsewhere or not family.wires.issuperset(readers[w]))
            if isinstance(found := self._tiled(family, results), str):
                return found
            tiled[results] = found
        for totals, rows in itertools.permutations((f for f in families if f.is_late and self.costs.native), 2):
            apart = [tiled.get(tuple(family.results)) for family in (totals, rows)]
            if None not in apart and (together := self._crossed(totals, rows, [*filter(None, apart)])):
                del tiled[tuple(totals.results)], tiled[tuple(rows.results)]
                tiled[(*totals.results, *rows.results)] = together
        change = {old: new for results, found in tiled.items() for old, new in zip(results, found.roots, strict=True)}
        return Candidate(substituted(roots, change), tuple(step for found in tiled.values() for step in found.steps))

    def _crossed(self, totals: _Family, rows: _Family, apart: Sequence[Candidate]) -> Candidate | None:
        """Two families from one nest, if that is faster than the nests that they have `apart`."""
        costs, results, inside = self.costs, [*totals.results, *rows.results], frozenset(totals.wires | rows.wires)
        is_smaller = sum(map(costs.size, totals.results)) <= sum(map(costs.size, rows.results))
        if not is_smaller or totals.wires.isdisjoint(rows.wires) or not _are_independent(results):
            return None
        both = _Family(results, set(inside), self._peak(totals.wires & rows.wires), True)
        kept = [{w: {axes: k for k, axes in _kept_axes(both, w).items()} for w in f.results} for f in (totals, rows)]
        if any(len({frozenset(axes) for axes in side.values()}) > 1 for side in kept):
            return None
        if (found := crossed(kept[0], kept[1], inside, both.peak, costs)) is None:
            return None
        outside = {w for v in inside for w in v.inputs} - inside
        cost, before = costs.total(found.roots, outside), costs.total([w for c in apart for w in c.roots], outside)
        return found if cost.seconds < before.seconds and cost.peak_bytes <= (self.room or math.inf) else None

    def _families(self, ends: Sequence[Wire], wires: Sequence[Wire], large: Set[Wire]) -> list[_Family]:
        late = downstream(wires, self.late, children)
        families: list[_Family] = []
        for end in ends:
            cone = {end, *(w for w in walk(end.inputs, lambda w: w not in large) if w in large)}
            alike = (f for f in families if f.is_late == (end in late))
            for family, joined in ((f, self._joined(f, end, cone, large)) for f in alike):
                others = [w for f in families if f is not family for w in f.results]
                if joined and joined.wires.isdisjoint(others):
                    families[families.index(family)] = joined
                    break
            else:
                families.append(_Family([end], cone, self._peak(cone), end in late))
        return families

    def _peak(self, wires: Collection[Wire]) -> Wire:
        return max(wires, key=lambda w: (self.costs.count(w.shape), -w.depth, w.digest))

    def _joined(self, family: _Family, end: Wire, cone: set[Wire], large: Set[Wire]) -> _Family | None:
        """The family with one more result, if they share a large wire and a tile of each needs the same tile of it."""
        shared = [w for w in cone & family.wires if w in large]
        results = [*family.results, end]
        # Only in the forward pass does one result, a maximum, share a loop with those that need it.
        if not shared or (family.is_late and not _are_independent(results)):
            return None
        # What lies between the results, such as the floor under a maximum, is computed in the loop too.
        inside = family.wires | cone | between(set(results))
        if not all(w.op.broadcasts and (w in large or w in results or w.is_pointwise) for w in inside):
            return None
        joined = _Family(results, inside, self._peak(shared), family.is_late)
        kept = {frozenset(_kept_axes(joined, w).values()) for w in results}
        return joined if len(kept) == 1 and kept != {frozenset()} else None

    def _tiled(self, family: _Family, results: Sequence[Wire]) -> Candidate | str:
        """Each result is first given the shared axes in one order, ahead of its own."""
        kept = [_kept_axes(family, w) for w in results]
        shared = sorted(set.intersection(*(set(axes.values()) for axes in kept)))
        orders = []
        for result, axes in zip(results, kept, strict=True):
            leading = [next(k for k, own in axes.items() if own == moved) for moved in shared]
            orders.append(leading + [k for k in range(len(result.shape)) if k not in leading])
        aligned = [b.materialise(keep(w.array, order)) for w, order in zip(results, orders, strict=True)]
        root, *others = aligned
        if len({w.shape[: len(shared)] for w in aligned}) > 1:
            return "its results are split in different ways"
        inside = frozenset([*family.wires, *aligned])
        region = Region(root, inside, family.peak, frozenset(), others=tuple(others), shared=len(shared))
        tiled = Planner(region, self.costs, self._signs, self.budget, self.room).best(must=True)
        if tiled is None or isinstance(tiled, str):
            return tiled or "it cannot be tiled"
        steps, made = list(steps_of(*tiled.steps)), []
        for result, order, before, after in zip(results, orders, aligned, tiled.wires, strict=True):
            back = b.materialise(spread(before.array, order, result.shape))
            if back is not result:
                steps.append(Lemma("symmetry: axis order", result, back, frozenset([result])))
            made.append(replace([back], {before: after})[back])
        return Candidate(tuple(made), tuple(steps))


def _kept_axes(family: _Family, result: Wire) -> dict[int, tuple[int, ...]]:
    return parallel_axes(Region(result, frozenset(family.wires), family.peak, frozenset()))


def _are_independent(wires: Sequence[Wire]) -> bool:
    return set(wires).isdisjoint(walk(source for wire in wires for source in wire.inputs))
