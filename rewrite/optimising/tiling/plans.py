"""Choosing tile sizes by the cost model, and confirming the chosen derivation with the checker."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.passes.guards import unguarded
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire, replace, walk
from rewrite.egraph.budget import Budget
from rewrite.egraph.saturation import Use, refusal_of
from rewrite.lowering import kernel_obstacle
from rewrite.optimising.cost import CostModel
from rewrite.optimising.scheduling import is_loop
from rewrite.optimising.tiling.grouping import WIDEST, Passes
from rewrite.optimising.tiling.loops import Plan, as_scan, parallel_axes, tile
from rewrite.optimising.tiling.pulling import Derivation
from rewrite.optimising.tiling.regions import Region
from rewrite.optimising.tiling.split_k import SplitK, split_k
from rules.proof import Step
from rules.signs import SignAnalysis

_LANE_ROWS = 64
"""A C kernel lays its rows along the lanes, and this many fill a block of sums."""
Choice = Sequence[int | None]


@dataclass(frozen=True)
class Tiled:
    wires: tuple[Wire, ...]
    """One for each result of the region."""
    steps: Sequence[Use | Step]
    blocked: Sequence[Wire]

    @property
    def wire(self) -> Wire:
        return self.wires[0]


class _Space(NamedTuple):
    """The values of each choice, a first guess at their positions, and the plan that some choices make."""

    options: Sequence[Choice]
    first: Sequence[int]
    plan: Callable[[Choice], Plan]


@dataclass
class Planner:
    """Tiles one region. It prices no more plans once the budget is spent, and none that hold more than `room` bytes."""

    region: Region
    costs: CostModel
    signs: SignAnalysis
    budget: Budget
    room: float | None = None
    skips: bool = True
    obstacle: str = "no axis of its result can be split"

    def best(self, must: bool, rank: int = 0) -> Tiled | str | None:
        """The cheapest tiled form, or that of a later `rank`, or the reason why there is none.

        None says that tiling is predicted not to pay, which `must` overrules.
        """
        region, costs, refusal = self.region, self.costs, None
        fits = not costs.fused and costs.size(region.peak) <= costs.target.fast_bytes * costs.target.units
        if fits and not must and not self._may_skip_reads():
            return None
        if costs.has_thin_read(region.wires):
            return "a few of its entries have to round as the rest of their rows do" if must else None
        for online in (True, False):
            ranked = self.ranked(online)
            if not ranked:
                return refusal or (self.obstacle if must else None)
            if ranked[0][0] > 2 * costs.total(region.roots, self.outside).seconds and not must:
                return refusal
            for _, tiled in ranked[min(rank, len(ranked) - 1) :][:2]:
                if (refusal := self._refusal(tiled)) is None:
                    return tiled
                if self.skips and any(map(unguarded, filter(is_loop, walk(tiled.wires)))):
                    # That the skipped steps are empty may be all that the checker could not see.
                    return dataclasses.replace(self, skips=False).best(must, rank)
        return refusal

    def for_gradients(self, kernel: Tiled) -> dict[Wire, Array]:
        """The scan of a kernel, with an equal loop over far fewer tiles. Empty if there is none."""
        loops = self._as_loops()
        root, size, target = self.region.root, self.costs.size(self.region.peak), self.costs.target
        row, _ = self._row(root, self.axes)
        if row is None or not as_scan(kernel.wire, root):
            return {}
        rows = min(1024, max(32, 1 << (self.costs.value(root.shape[row]) // 8).bit_length() >> 1))
        choice = (rows, 8192, min(size // 8, 1 << 28)) if target.gpu else (min(rows, 128), 2048, target.fast_bytes * 2)
        tiled = loops._derive(loops._loops(online=True).plan(choice), None)
        return {} if loops._obstacle(tiled.wires) or self._refusal(tiled) else as_scan(kernel.wire, tiled.wire)

    @cached_property
    def outside(self) -> set[Wire]:
        inside = self.region.wires | self.region.feeders
        return {w for v in inside for w in v.inputs} - inside

    @cached_property
    def axes(self) -> list[int]:
        region = self.region
        return [k for k in parallel_axes(region) if k < region.shared or not region.others]

    def ranked(self, online: bool) -> list[tuple[float, Tiled]]:
        """The tiled forms that were priced and can run, cheapest first."""
        root = self.region.root
        if self.costs.native:
            return self._for_c(online)
        if not self.costs.fused:
            return self._search(self._loops(online), None)
        wide = [k for k, n in enumerate(root.shape) if k not in self.axes and not (isinstance(n, int) and n <= WIDEST)]
        if self.region.others:
            return self._search(self._kernel(root, [], self.axes, [], online), None)
        found = self._search(self._kernel(root, [], self.axes, wide, online), None)
        for split in self._splits(online):
            rows = list(range(1, split.axes))
            found += self._search(self._kernel(split.partials[0], [0], rows, [], online), split)
        return sorted(found, key=lambda pair: pair[0])

    def _may_skip_reads(self) -> bool:
        """Whether a mask may spare a region the reading of large operands, as that of a part-filled cache does."""
        masked = any(value_of(x) == -math.inf for w in self.region.wires for x in w.operands)
        return masked and sum(map(self.costs.size, self.outside)) > 8 * self.costs.target.fast_bytes

    def _refusal(self, tiled: Tiled) -> str | None:
        return refusal_of(tiled.steps, list(zip(self.region.roots, tiled.wires, strict=True)))

    def _for_c(self, online: bool) -> list[tuple[float, Tiled]]:
        """A few plans that suit a C kernel. Loops of torch calls are searched only if those are serial or slow."""
        root, costs = self.region.root, self.costs
        longest, others = self._row(root, self.axes)
        second, _ = self._row(root, others)
        # The longest axis may be one that shares no operand, as a corpus's groups do not, where its queries do.
        lanes = [longest, second] if second is not None and costs.value(root.shape[second]) >= 8 else [longest]

        def plan(choice: Choice) -> Plan:
            row, reduction = choice
            rows = [] if row is None else [(row, min(_LANE_ROWS, self._bound(root, row)))]
            return Plan((*((k, 1) for k in self.axes if k != row), *rows), reduction, online)

        found = self._search(_Space([lanes, (64, 128)], (0, 1), plan), None)
        made = walk(found[0][1].wires, self.outside.__contains__) if found else ()
        nests = [w for w in made if isinstance(w.op, ops.Scan) and not w.in_loop and w not in self.outside]
        is_parallel = all(costs.is_native(w) and not Loop.of(w).carries for w in nests)
        if not nests or not is_parallel or found[0][0] > costs.total(self.region.roots, self.outside).seconds:
            found += self._as_loops()._search(self._loops(online), None)
        return sorted(found, key=lambda pair: pair[0])

    def _as_loops(self) -> Planner:
        return dataclasses.replace(self, costs=CostModel(self.costs.target, self.costs.sizes))

    def _splits(self, online: bool) -> Iterator[SplitK]:
        """The region with its long reductions shared out, if it has too few tiles for the device."""
        costs, region = self.costs, self.region
        sizes = sorted(costs.value(region.root.shape[k]) for k in self.axes) or [1]
        programs = math.prod(sizes[:-1]) * math.ceil(sizes[-1] / 128)
        passes = Passes(Derivation(set(region.wires)), costs, self.signs, WIDEST, online)
        if 2 * programs <= costs.target.units and (group := passes.first_pass([region.root])):
            most = min(2 * costs.target.units // programs, costs.value(group.extent) // 128)
            counts = [n for n in range(2, most + 1) if isinstance(group.extent, int) and group.extent % n == 0]
            if counts:
                yield split_k(region, passes, group, max(counts, key=lambda n: n / (1 + (group.extent // n % 64 != 0))))

    def _search(self, space: _Space, split: SplitK | None) -> list[tuple[float, Tiled]]:
        prices: dict[Plan, float] = {}
        forms: dict[Wire, tuple[float, Tiled]] = {}

        def price(plan: Plan) -> float:
            if plan not in prices and (reason := self.budget.exhausted):
                self.obstacle, prices[plan] = reason, math.inf
            if plan not in prices:
                tiled = self._derive(plan, split)
                self.budget.spend(len(tiled.steps))
                problem = self._obstacle(tiled.wires)
                self.obstacle = problem or self.obstacle
                cost = self.costs.total(tiled.wires, self.outside)
                # Between plans that are about as fast, the smaller tiles win.
                held = 0 if self.costs.fused else min(1, cost.peak_bytes / self.costs.size(self.region.peak))
                prices[plan] = math.inf if problem else cost.seconds * (1 + held)
                if not problem:
                    forms[tiled.wire] = prices[plan], tiled
            return prices[plan]

        _descend(space, price)
        return sorted(forms.values(), key=lambda pair: pair[0])

    def _derive(self, plan: Plan, split: SplitK | None) -> Tiled:
        roots, region = (split.partials, split.region) if split else (self.region.roots, self.region)
        wires, derivation = tile(roots, region, dataclasses.replace(plan, skips=self.skips), self.costs, self.signs)
        if split is None:
            return Tiled(tuple(wires), derivation.steps, list(derivation.blocked))
        combined = replace([split.combined], dict(zip(roots, wires, strict=True)))[split.combined]
        return Tiled((combined,), [*split.steps, *derivation.steps], list(derivation.blocked))

    def _obstacle(self, wires: Sequence[Wire]) -> str | None:
        costs = self.costs
        made = [w for w in walk(wires, self.outside.__contains__) if w not in self.outside]
        if self.region.peak in made or wires[0] is self.region.root:
            return "its largest intermediate is needed whole"
        if self.room is not None and costs.total(wires, self.outside).peak_bytes > self.room:
            return "its tiles do not fit the memory limit"
        if not costs.fused:
            return None
        inner = [w for w in made if w.in_loop and not isinstance(w.op, ops.Scan)]
        room = min(costs.target.register_entries, costs.target.fast_bytes // 8)
        if any(costs.count(w.shape) > room for w in inner if w.operands and not isinstance(w.op, ops.Cast)):
            return "its tiles do not fit in registers"
        nests = [w for w in made if isinstance(w.op, ops.Scan) and not w.in_loop]
        return next((found for w in nests if (found := kernel_obstacle(w, costs.target))), None)

    def _row(self, root: Wire, axes: list[int]) -> tuple[int | None, list[int]]:
        """The longest axis, and the others."""
        row = max(axes, key=lambda k: (self.costs.value(root.shape[k]), k), default=None)
        return row, [k for k in axes if k != row]

    def _kernel(self, root: Wire, shares: list[int], axes: list[int], wide: list[int], online: bool) -> _Space:
        """A program has some rows of the longest axis, and one position of the others."""
        row, batch = self._row(root, axes)
        # A larger tile in a step leaves no registers for a second block to hide its waits behind.
        streamed = self.costs.target.register_entries // 2

        def plan(choice: Choice) -> Plan:
            rows = [(row, min(choice[0] or 1, self._bound(root, row)))] if row is not None else []
            tiles = (*((k, 1) for k in shares + batch), *((k, WIDEST // 2) for k in wide), *rows)
            return Plan(tiles, min(choice[1] or 1, streamed // (rows[0][1] if rows else 1)), online)

        return _Space([(1, 4, 16, 32, 64, 128), (16, 32, 64, 128, 256)], (5, 2), plan)

    def _bound(self, root: Wire, k: int) -> int:
        return 1 << (n - 1).bit_length() if isinstance(n := root.shape[k], int) else WIDEST

    def _loops(self, online: bool) -> _Space:
        """A step has some rows of the longest axis, and as much of the others as fits in some room."""
        costs, region, target = self.costs, self.region, self.costs.target
        shape = [costs.value(n) for n in region.root.shape]
        row, batch = self._row(region.root, self.axes)
        reduced = max([costs.value(n) for w in region.wires for n in w.operands[0].shape[w.batch_rank :]], default=1)

        def plan(choice: Choice) -> Plan:
            rows, reduction, room = choice[0] or 1, choice[1], choice[2] or 1
            size = costs.size(region.peak) / math.prod(shape[k] for k in self.axes)
            size *= min(1, (reduction or reduced) / reduced)
            tiles = []
            for k in [] if row is None else [row, *reversed(batch)]:
                step = min(shape[k], rows if k == row else max(1, int(room / size)))
                step = step if k == row else math.ceil(shape[k] / math.ceil(shape[k] / step))
                if step < shape[k] or (k == row and not isinstance(region.root.shape[k], int)):
                    tiles.append((k, step))
                size *= step
            return Plan(tuple(reversed(tiles)), reduction, online)

        rows = [n * (8 if target.gpu else 1) for n in (4, 8, 16, 32, 64, 128, 256, 512, 1024)]
        rooms = [target.fast_bytes * target.units * (64 if target.gpu else 1) * n // 2 for n in (1, 2, 4, 8)]
        rooms = [min(room, int(self.room // 8) or 1) if self.room else room for room in rooms]
        reductions = [n * (8 if target.gpu else 1) for n in (128, 256, 512, 1024, 2048, 4096)]
        return _Space([rows, (*reductions, None), rooms], (5, 3, 1), plan)


def _descend(space: _Space, price: Callable[[Plan], float]) -> None:
    """Change one choice at a time for as long as the predicted time falls."""

    def at(point: Sequence[int]) -> float:
        return price(space.plan([values[k] for values, k in zip(space.options, point, strict=True)]))

    best = tuple(space.first)
    while True:
        # While nothing fits, every other value is tried, and not only the neighbours.
        reach = 2 if at(best) < math.inf else max(map(len, space.options))
        near = [
            (*best[:axis], k, *best[axis + 1 :])
            for axis, values in enumerate(space.options)
            for k in range(len(values))
            if abs(k - best[axis]) < reach or values[k] is None
        ]
        near += [(k, *[0] * (len(best) - 1)) for k in range(best[0] if reach > 2 else 0)]
        better = min(near, key=at)
        if at(better) >= 0.995 * at(best):
            return
        best = better
