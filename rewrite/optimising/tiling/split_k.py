"""Split-K: long reductions shared out among parallel programs, where too few tiles would fill a device."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import apply
from hypergraph.index import positions
from hypergraph.passes.axes import inlined
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire, replace, walk
from rewrite.optimising.tiling.grouping import Pass, Passes, accumulator
from rewrite.optimising.tiling.loops import parallel_axes
from rewrite.optimising.tiling.regions import Region
from rules.proof import Lemma


@dataclass(frozen=True)
class SplitK:
    """`combined` is the root of a region, made from `partials`. Those share their first `axes` axes."""

    region: Region
    partials: list[Wire]
    axes: int
    """The first of them numbers the shares."""
    combined: Wire
    steps: list[Lemma]


def split_k(region: Region, passes: Passes, group: Pass, count: int) -> SplitK:
    """Each reduction of a pass as `count` partial ones, each share with a maximum of its own."""
    peaks = dict.fromkeys(group.stabilisers.values())
    users = downstream(passes.cone(group.axes), group.stabilisers)
    own: dict[Wire, Array] = {}

    def with_own_shift(x: Array) -> Array:
        if x.wire in group.stabilisers:
            return own[group.stabilisers[x.wire]].reindex(x.shape, (positions(x.shape)[0], *x.index))
        return apply(x.wire.op, [*map(with_own_shift, inlined(x))], x.rank) if x.wire in users else x

    for wire in [*peaks, *(w for w in group.axes if w not in peaks)]:
        operands = [with_own_shift(shares(x, group.axes[wire], count)) for x in wire.operands]
        own[wire] = Wire(wire.op, [b.cast(x, accumulator(wire)) for x in operands], wire.batch_rank + 1).array
        if wire in peaks:
            own[wire] = b.pointwise("maximum", b.pointwise("detach", own[wire]), group.floor(wire))
    made = walk((x.wire for x in own.values()), lambda w: w in region.wires or w.depth < region.peak.depth)
    inside = region.wires | {w for w in made if w.operands and w.depth >= region.peak.depth}
    orders, axes = _alignment([x.wire for x in own.values()], dataclasses.replace(region, wires=inside))
    partials = [b.materialise(x.permute(order)) for x, order in zip(own.values(), orders, strict=True)]
    cuts = passes.cuts([region.root], group) | {own[peak].wire for peak in peaks}
    for wire, partial, order in zip(own, partials, orders, strict=True):
        own[wire] = partial.array.permute([order.index(k) for k in range(len(order))])

    overall = {peak: b.reduce("max", own[peak], [0]) for peak in peaks}
    change = {name: b.materialise(overall[peak]) for name, peak in group.stabilisers.items()}
    shifted = replace([region.root, *group.axes], change)
    cuts |= frozenset(change.values())
    steps = [Lemma("algebra: the shift cancels", region.root, shifted[region.root], cuts)] if peaks else []
    for wire in (w for w in group.axes if w not in peaks):
        terms = own[wire]
        if (dependence := group.stabilised.get(wire)) is not None:
            r = dependence.r
            ratio = b.pointwise("exp", b.mul(b.sub(own[r.wire], overall[r.wire]), -dependence.rate))
            at = (positions(terms.shape)[0], *r.insert(0, count).index)
            terms = b.mul(terms, b.cast(ratio, terms.dtype).reindex(terms.shape, at))
        total = b.reduce("sum" if isinstance(wire.op, ops.Contract) else wire.op.label, terms, [0])
        change[wire] = b.materialise(b.cast(total, wire.dtype))
        steps.append(Lemma("associativity: share reduction", shifted[wire], change[wire], cuts))
    larger = dataclasses.replace(region, wires=inside | set(partials))
    return SplitK(larger, partials, axes, replace([region.root], change)[region.root], steps)


def shares(x: Array, k: int, count: int) -> Array:
    """`x` with a new first axis, which numbers equal parts of its axis `k`."""
    length = x.shape[k] // count
    shape = (count, *x.shape[:k], length, *x.shape[k + 1 :])
    return x.reindex(shape, lambda s, *p: (*p[:k], s * length + p[k], *p[k + 1 :]))


def _alignment(wires: Sequence[Wire], region: Region) -> tuple[list[list[int]], int]:
    """For each wire, an order of its axes that begins with those that all can be tiled along, and their number."""
    found = [parallel_axes(dataclasses.replace(region, root=wire)) for wire in wires]
    numbers = [{(moved, w.shape[k]): k for k, moved in axes.items() if k} for w, axes in zip(wires, found, strict=True)]
    common = [key for key in numbers[0] if all(key in own for own in numbers)]
    leads = [[0, *(own[key] for key in common)] for own in numbers]
    rests = [[k for k in range(len(w.shape)) if k not in lead] for w, lead in zip(wires, leads, strict=True)]
    return [lead + rest for lead, rest in zip(leads, rests, strict=True)], len(common) + 1
