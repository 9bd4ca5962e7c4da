"""Splitting long reductions into tiles, several to a pass, with a running maximum where one stabilises the rest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import LOWEST
from hypergraph.index import Ix, positions, symbol, symbols_of
from hypergraph.wire import Array, Wire, walk
from rewrite.optimising.cost import Model
from rewrite.optimising.tiling.pulling import Derivation, Puller
from rewrite.optimising.tiling.support import Dependence, is_maximum, occupied_range, separate
from rules.laws.axes import keep
from rules.proof import Induction, Lemma
from rules.signs import FINITE, SignAnalysis

WIDEST = 256
"""The longest axis that a kernel holds whole."""
_NEUTRAL = {"contract": 0, "max": -math.inf, "min": math.inf}
_COMBINE = {"contract": "add", "max": "maximum", "min": "minimum"}
REACHED = symbol("reached", "loop", (), ())


@dataclass
class Pass:
    """Reductions that share one loop, each with the axis that is split."""

    extent: Ix
    axes: dict[Wire, int] = field(default_factory=dict)
    stabilised: dict[Wire, Dependence] = field(default_factory=dict)
    stabilisers: dict[Wire, Wire] = field(default_factory=dict)
    """Each wire that stands for a maximum which only keeps exponentials in range, with that maximum."""


@dataclass
class Streamer:
    derivation: Derivation
    model: Model
    signs: SignAnalysis
    step: int
    online: bool
    loops: int = 0

    def stream(self, root: Wire, nested: bool = False) -> Wire:
        """A wire equal to `root`, with its long reductions as loops."""
        while (group := self._first_pass(root, nested)) is not None:
            root = self._loop(root, group)
        return root

    def _long_axis(self, wire: Wire, nested: bool) -> int | None:
        if wire not in self.derivation.inside or wire.op.label not in _NEUTRAL or wire.dtype not in LOWEST:
            return None
        shape = wire.operands[0].shape
        k = max(range(wire.degree, len(shape)), key=lambda k: self.model.value(shape[k]), default=None)
        if k is None or any(s.kind == "loop" for s in symbols_of(shape[k])):
            return None
        if self.model.fused and (self.model.value(shape[k]) > WIDEST or not isinstance(shape[k], int)):
            return k
        produced = any(x.uses(k) and x.wire in self.derivation.inside for x in wire.operands)
        grows = self.model.value(shape[k]) >= min(self.step, WIDEST // 2)
        return k if produced and grows and not nested else None

    def _first_pass(self, root: Wire, nested: bool) -> Pass | None:
        """The reductions that can run together before any other."""
        axes: dict[Wire, int] = {}
        pending, seen = [root], set()
        while pending:
            wire = pending.pop()
            if wire in seen or wire not in self.derivation.inside:
                continue
            seen.add(wire)
            if (k := self._long_axis(wire, nested)) is None:
                pending += wire.inputs
            else:
                axes[wire] = k
                pending += self._across(wire, k)
        group: Pass | None = None
        for wire in sorted(axes, key=lambda w: (w.depth, w.digest)):
            extent = wire.operands[0].shape[axes[wire]]
            earlier = [w for w in self._cone([wire]) if w in axes and w is not wire]
            group = group or Pass(extent)
            if extent == group.extent and (not earlier or self._joins(root, wire, earlier, group)):
                group.axes[wire] = axes[wire]
        return group

    def _cone(self, roots: Iterable[Wire]) -> list[Wire]:
        return [w for w in walk(roots, lambda w: not self.derivation.slides(w)) if self.derivation.slides(w)]

    def _across(self, wire: Wire, k: int) -> set[Wire]:
        """What a reduction reads that is the same for all its tiles."""
        probe = ops.Scan("probe", (0,), (wire.operands[0].shape[k],), 2, 0)
        puller = Puller(Derivation(set(self.derivation.inside)), {probe.start})
        tiles = [puller.resolved(puller.tile(x.narrow(k, probe.start.ix, probe.length)).wire) for x in wire.operands]
        return {w for w in walk(tiles, lambda w: probe.start not in w.free) if probe.start not in w.free}

    def _joins(self, root: Wire, wire: Wire, earlier: list[Wire], group: Pass) -> bool:
        """Whether a sum can share the pass of the one maximum that it uses. If so, that is recorded."""
        peak = earlier[0]
        if not self.online or len(earlier) > 1 or peak not in group.axes or not is_maximum(peak):
            return False
        names, users = {peak}, {peak}
        for w in self._cone([root]):
            floored = w.op.label == "clamp_min" and b.value_of(w.operands[1]) == LOWEST.get(w.dtype)
            if (w.op.label == "detach" or floored) and w.inputs[0] in names and w.operands[0].is_whole:
                names.add(w)
            users.update([w] if not users.isdisjoint(w.inputs) else ())
        found = separate(wire.operands, names, users) if isinstance(wire.op, ops.Contract) else None
        if found is None or any(found.r.uses(k) for k in range(wire.degree, found.r.rank)):
            return False
        group.stabilised[wire] = found._replace(r=keep(Array(peak, found.r.index, found.r.shape), range(wire.degree)))
        group.stabilisers.update(dict.fromkeys(names, peak))
        return True

    def _cuts(self, roots: Iterable[Wire], group: Pass) -> frozenset[Wire]:
        """Where spelling out may stop: at wires that are finite, hold no mask and use no reduction of the pass."""
        cone = self._cone(roots)
        soft = set(group.axes)
        for w in cone:
            if b.HOLDS in w.inputs or not soft.isdisjoint(w.inputs) or not self.signs.of(w) <= FINITE:
                soft.add(w)
        return frozenset(v for w in soft for v in w.inputs if v not in soft and v.operands)

    def _loop(self, root: Wire, group: Pass) -> Wire:
        derivation, wires = self.derivation, list(group.axes)
        cuts = self._cuts([root], group)
        unshifted = {w: b.materialise(b.constant(0, w.dtype, w.shape)) for w in group.stabilisers}
        bare = derivation.replaced([w for wire in wires for w in wire.inputs], unshifted)
        summands = [(w.with_inputs(bare.get(v, v) for v in w.inputs), k) for w, k in group.axes.items()]
        self.loops += 1
        name = "part" + str(self.loops) * (self.loops > 1)
        loop = ops.Scan(name, *occupied_range(summands, group.extent, cuts, self.signs), self.step, len(wires))
        puller = Puller(derivation, {loop.start})
        peaks = set(group.stabilisers.values())
        # A finite floor under the running maximum keeps a tile of −∞ from giving ∞ − ∞.
        first = {
            w: b.constant(LOWEST[w.dtype], w.dtype, w.shape)
            if w in peaks
            else b.constant(_NEUTRAL[w.op.label], _accumulator(w), w.shape)
            for w in wires
        }
        carries = {w: b.carry(loop, k, first[w]) for k, w in enumerate(wires)}

        def shifted(values: dict[Wire, Array]) -> dict[Wire, Wire]:
            change = {name: b.materialise(values[peak]) for name, peak in group.stabilisers.items()}
            return derivation.replaced([root, *wires], change) if change else {}

        def over_tile(wire: Wire, k: int) -> Array:
            tiles = [puller.tile(x.narrow(k, loop.start.ix, loop.length)) for x in wire.operands]
            tiles = [b.cast(x, _accumulator(wire)) for x in tiles] if self.model.fused else tiles
            return b.cast(Wire(wire.op, tiles, wire.degree).array, _accumulator(wire))

        following = {w: b.pointwise("detach", b.cast(over_tile(w, group.axes[w]), w.dtype)) for w in peaks}
        following = {w: b.pointwise("maximum", carries[w], x) for w, x in following.items()}
        running, before = shifted(following), shifted(carries)
        invariants: dict[Wire, Array] = {}
        for wire in (w for w in wires if w not in peaks):
            so_far = carries[wire]
            if (dependence := group.stabilised.get(wire)) is not None:
                rise = b.sub(carries[dependence.r.wire], following[dependence.r.wire])
                ratio = b.pointwise("exp", rise if dependence.rate == -1 else b.mul(rise, -dependence.rate))
                so_far = b.mul(so_far, dependence.r.over(b.cast(ratio, so_far.dtype)))
            part = over_tile(running.get(wire, wire), group.axes[wire])
            following[wire] = b.pointwise(_COMBINE[wire.op.label], so_far, part)
            invariants[wire] = b.cast(_prefix(before.get(wire, wire), group.axes[wire]), _accumulator(wire))
        split = b.scan(loop, [first[w] for w in wires], [following[w] for w in wires], [])
        finished = shifted(dict(zip(wires, split, strict=True)))
        claims = {w: b.cast(finished.get(w, w).array, _accumulator(w)) for w in invariants}
        derivation.steps.append(
            Induction(
                "associativity: split reduction" + ", with a running maximum" * bool(peaks),
                split[0].wire,
                REACHED,
                tuple(invariants.get(w) for w in wires),
                tuple(b.materialise(claims[w]) if w in claims else None for w in wires),
                cuts | {following[w].wire for w in peaks},
            )
        )
        if peaks:
            derivation.steps.append(Lemma("algebra: the shift cancels", root, finished[root], cuts))
        body = [puller.read(following[w]) for w in wires]
        if self.model.fused:
            body = [self._nested(x) for x in body]
        results = dict(zip(wires, b.scan(loop, [first[w] for w in wires], body, []), strict=True))
        change = {name: results[peak].wire for name, peak in group.stabilisers.items()}
        for wire, claim in claims.items():
            change[wire] = b.materialise(b.cast(results[wire], wire.dtype))
            if claim.dtype != wire.dtype:
                back = b.materialise(b.cast(claim, wire.dtype))
                target = finished.get(wire, wire)
                derivation.steps.append(Lemma("algebra: accumulate in float32", target, back, frozenset([target])))
                derivation.inside.add(change[wire])
        return derivation.replaced([root], change)[root]

    def _nested(self, x: Array) -> Array:
        """In a kernel, a reduction inside the loop that is itself too long gets a loop of its own."""
        for wire in reversed(self._cone([x.wire])):
            if self._long_axis(wire, nested=True) is not None:
                inner = Streamer(self.derivation, self.model, self.signs, 64, False, self.loops + 10)
                image = self.derivation.replaced([x.wire], {wire: inner.stream(wire, nested=True)})
                return self._nested(Array(image[x.wire], x.index, x.shape))
        return x


def _accumulator(wire: Wire) -> str:
    return "float32" if wire.dtype in ("float16", "bfloat16") and isinstance(wire.op, ops.Contract) else wire.dtype


def _prefix(wire: Wire, k: int) -> Array:
    """A reduction over the positions along axis `k` that come before the one that the loop has reached."""
    first, *rest = wire.operands
    early = b.holds(first.shape, REACHED.ix - 1 - positions(first.shape)[k])
    return Wire(wire.op, [b.where(early, first, _NEUTRAL[wire.op.label]), *rest], wire.degree).array
