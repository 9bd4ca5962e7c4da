"""Where tiling can pay: large intermediates that end in something much smaller."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import networkx as nx

from hypergraph import ops
from hypergraph.build import concat, materialise
from hypergraph.passes.users import downstream, users
from hypergraph.wire import Wire, walk
from rewrite.optimising.cost import CostModel
from rewrite.optimising.scheduling import is_view, schedule

_MAX_WIRES, _MAX_AROUND = 60, 20
_SMALLEST = 1 << 14
"""Entries. Anything smaller fits in every fast memory."""


@dataclass(frozen=True)
class Region:
    """`root`, and the wires that a tile of it may be slid through. `peak` is the largest of those."""

    root: Wire
    wires: frozenset[Wire]
    peak: Wire
    feeders: frozenset[Wire]
    """Pointwise producers that nothing else reads. They join a loop if it would not repeat their work."""
    parts: tuple[Wire, ...] = ()
    """Results that `root` stacks along its last axis, so that one loop makes them all."""
    others: tuple[Wire, ...] = ()
    """Further results of the same loops, whose first `shared` axes are those of `root`."""
    shared: int = 0

    @property
    def roots(self) -> tuple[Wire, ...]:
        return (self.root, *self.others)


def regions(roots: Sequence[Wire], costs: CostModel) -> list[Region]:
    wires = [w for w in schedule(roots, set()) if w.operands and w.op.broadcasts]
    if costs.fused:
        # A kernel widens what it loads, so that is no intermediate.
        wires = [w for w in wires if w.op != ops.Cast("float32") or w.inputs[0].operands]
    entries = {w: costs.count(w.shape) for w in wires}
    readers = users(schedule(roots, set()), lambda w: tuple(dict.fromkeys(w.inputs)))
    # An outer product or a mask is cheaper to make again than to keep, so it ties no readers together.
    cheap: set[Wire] = set()
    for wire in (w for w in wires if w.is_pointwise):
        if all(w in cheap or 2 * costs.count(w.shape) <= entries[wire] for w in wire.inputs):
            cheap.add(wire)
    found: dict[tuple[Wire, Wire, int], Region] = {}
    levels = {n for w, n in entries.items() if n >= _SMALLEST and any(2 * entries.get(r, n) <= n for r in readers[w])}
    for level in sorted(levels):
        large = {w for w in wires if entries[w] >= level}
        links: nx.Graph[Wire] = nx.Graph()
        for wire in wires:
            if wire not in large or wire not in cheap:
                links.add_edges_from((wire, w if w not in cheap else wire) for w in wire.inputs if w in large)
        for group in nx.connected_components(links):
            if len(group) <= _MAX_WIRES:
                for region in _closed(group, large, cheap, readers, set(roots), lambda w: costs.count(w.shape)):
                    # A lower level may take in a product that the loop would repeat, such as a joint q, k, v.
                    products = sum(costs.matmul_sides(w) is not None for w in region.wires)
                    found.setdefault((region.root, region.peak, products), region)
    # A whole layer around an attention or an MLP is no better a loop, and its proof is far harder.
    least = {r.peak: len(r.wires) for r in sorted(found.values(), key=lambda r: -len(r.wires))}
    kept = [r for r in found.values() if len(r.wires) <= least[r.peak] + _MAX_AROUND]
    ends = {(r.root, r.peak) for r in kept}
    kept = [r for r in kept if not (is_view(r.root) and (r.root.inputs[0], r.peak) in ends)]
    return sorted(kept, key=lambda region: (region.root.depth, region.root.digest, region.peak.digest))


def _closed(
    group: set[Wire],
    large: set[Wire],
    cheap: set[Wire],
    readers: dict[Wire, list[Wire]],
    results: set[Wire],
    entries: Callable[[Wire], int],
) -> Iterator[Region]:
    """Add what lies between the wires of a group, and pointwise readers until one result is left."""
    inside = between(group)
    if len(inside) > _MAX_WIRES or not all(w.op.broadcasts for w in inside):
        return

    def outputs(wires: set[Wire]) -> list[Wire]:
        return [w for w in wires if w in results or any(r not in wires for r in readers[w])]

    grown = set(inside)
    for _ in range(12):
        ends = outputs(grown)
        nearby = [r for w in ends for r in readers[w] if r not in grown and r.is_pointwise and r not in large]
        if len(ends) == 1:
            inside = set(grown)
            nearby = [r for r in nearby if isinstance(r.op, ops.Cast) and len(readers[ends[0]]) == 1]
        if not nearby:
            break
        grown.add(min(nearby, key=lambda w: (w.depth, w.digest)))
    inside |= {w for w in walk(inside, lambda w: w not in inside and w not in cheap) if w in cheap}
    ends = sorted(outputs(inside), key=lambda w: w.digest)
    parts = {}
    if 1 < len(ends) <= 4 and len({w.type for w in ends}) == 1:
        parts[materialise(concat([w.array.insert(-1) for w in ends], -1))] = tuple(ends)
        inside |= set(walk(parts, inside.__contains__))
    for root in [*ends, *parts]:
        cone = _cone(root, inside)
        peak = max(cone, key=lambda w: (entries(w), -w.depth, w.digest))
        # One number that sums up something small, such as a bound on the queries, is found before the loops.
        ahead = {w for w in cone if not w.shape and w.targets and 8 * max(map(entries, w.inputs)) <= entries(peak)}
        cone = nearer if peak in (nearer := _cone(root, inside - ahead)) else cone
        if root not in cheap and 2 * entries(root) <= entries(peak):
            feeders = {w for v in cone for w in v.inputs if w.is_pointwise and cone.issuperset(readers[w])}
            yield Region(root, cone, peak, frozenset(feeders - cone - results), parts.get(root, ()))


def _cone(root: Wire, inside: set[Wire]) -> frozenset[Wire]:
    return frozenset(w for w in walk([root], lambda w: w not in inside) if w in inside)


def between(group: set[Wire]) -> set[Wire]:
    """A group, with the wires that both follow from it and lead to it."""
    floor = min(w.depth for w in group)
    return downstream(walk(group, lambda w: w.depth <= floor), group)
