"""Reductions of one large array along two different axes, in one pass over it.

The loop takes tiles of rows. The reductions down the columns are its carries, and those along the rows its outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hypergraph.passes.users import downstream, users
from hypergraph.wire import Wire, children
from rewrite.egraph.budget import Budget
from rewrite.egraph.saturation import Use, refusal_of
from rewrite.optimising.cost import CostModel
from rewrite.optimising.scheduling import schedule
from rewrite.optimising.tiling.loops import parallel_axes
from rewrite.optimising.tiling.pulling import Derivation
from rewrite.optimising.tiling.regions import Region, between
from rewrite.optimising.tiling.streaming import Streamer
from rules.proof import Step
from rules.signs import SignAnalysis

_ROWS = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class TwoWay:
    """Wires, each with an equal one that comes from the loop, and the steps that show it."""

    equal: Sequence[tuple[Wire, Wire]]
    steps: Sequence[Use | Step]
    price: float


def two_way_loops(roots: Sequence[Wire], costs: CostModel, signs: SignAnalysis, budget: Budget) -> Iterator[TwoWay]:
    """The cheapest loop that the checker accepts, for each array too large for fast memory that is reduced two ways."""
    wires = schedule(roots, set())
    readers = users(wires, children)
    least = costs.target.fast_bytes * costs.target.units
    done: set[Wire] = set()
    for source in wires:
        if source in done or not source.operands or not source.op.broadcasts or costs.size(source) <= least:
            continue
        large, reductions = _consumers(source, readers, costs)
        if len(reductions) < 2 or not large.isdisjoint(roots):
            continue
        for wire in reversed(wires):
            is_private = wire not in roots and large.issuperset(readers[wire])
            if (
                is_private
                and wire.operands
                and wire.op.broadcasts
                and costs.count(wire.shape) >= costs.count(source.shape)
            ):
                large.add(wire)
        inside = frozenset(between(large | reductions))
        by_axes: dict[frozenset[int], dict[Wire, dict[int, tuple[int, ...]]]] = defaultdict(dict)
        for wire in (w for w in wires if w in reductions):
            axes = parallel_axes(Region(wire, inside, source, frozenset()))
            by_axes[frozenset(k for moved in axes.values() for k in moved)][wire] = axes
        if len(by_axes) != 2:
            continue
        done |= large
        first, second = by_axes
        found: list[TwoWay] = []
        for across, down in ((first, second), (second, first)):
            riders = _riders(by_axes[across], across - down)
            if riders and downstream(wires, by_axes[down].keys()).isdisjoint(riders):
                closure = _closure(wires, set(by_axes[down]), downstream(wires, riders), inside)
                ends = [
                    w for w in wires if w in closure and (w in roots or not (closure | large).issuperset(readers[w]))
                ]
                found += _loops(ends, riders, inside | closure, costs, signs, budget)
        for loop in sorted(found, key=lambda loop: loop.price)[:1]:
            if refusal_of(loop.steps, loop.equal) is None:
                yield loop


def _consumers(source: Wire, readers: dict[Wire, list[Wire]], costs: CostModel) -> tuple[set[Wire], set[Wire]]:
    """An array and the pointwise edges as large that follow from it, and their reductions. None if others read them."""
    large, reductions, pending = set(), set(), [source]
    while pending:
        wire = pending.pop()
        if wire in large:
            continue
        large.add(wire)
        for reader in readers[wire]:
            if reader.is_pointwise and costs.count(reader.shape) == costs.count(source.shape):
                pending.append(reader)
            elif reader.op.reduces:
                reductions.add(reader)
            else:
                return set(), set()
    return large, reductions


def _riders(reductions: dict[Wire, dict[int, tuple[int, ...]]], along: frozenset[int]) -> dict[Wire, int]:
    """Each reduction with the axis of its own that runs along the loop's. Empty unless all have one."""
    found = {w: k for w, axes in reductions.items() for k, moved in axes.items() if frozenset(moved) == along}
    return found if len(found) == len(reductions) else {}


def _closure(wires: Sequence[Wire], reductions: set[Wire], barred: set[Wire], inside: frozenset[Wire]) -> set[Wire]:
    """Some reductions with the pointwise edges on their results, after which a running maximum has cancelled."""
    found = set(reductions)
    for wire in wires:
        is_small = wire.is_pointwise and any(w in found and len(w.shape) >= len(wire.shape) for w in wire.inputs)
        if is_small and (wire in inside or wire not in barred):
            found.add(wire)
    return found


def _loops(
    ends: list[Wire],
    riders: dict[Wire, int],
    inside: frozenset[Wire],
    costs: CostModel,
    signs: SignAnalysis,
    budget: Budget,
) -> Iterator[TwoWay]:
    outside = {w for v in inside for w in v.inputs} - inside
    for rows in _ROWS:
        if budget.exhausted:
            return
        streamer = Streamer(Derivation(set(inside)), costs, signs, rows, online=True)
        group = streamer.first_pass(ends)
        if group is None or any(w.shape[k] != group.extent for w, k in riders.items()):
            return
        made = streamer.loop(ends, group, riders)
        steps = streamer.derivation.steps
        budget.spend(len(steps))
        cost = costs.total(made, outside)
        # Between loops that are about as fast, the smaller tiles win.
        held = cost.peak_bytes / max(map(costs.size, inside))
        yield TwoWay(list(zip([*ends, *riders], made, strict=True)), steps, cost.seconds * (1 + held))
