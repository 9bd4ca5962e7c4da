"""Splitting long reductions into tiles, several to a pass, with a running maximum where one stabilises the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import Shape, nonnegative, positions, terms_of
from hypergraph.passes.guards import guarded
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire
from rewrite.optimising.sparsity import is_sparse
from rewrite.optimising.tiling.grouping import NEUTRAL, Pass, Passes, accumulator
from rewrite.optimising.tiling.masks import needed_positions
from rewrite.optimising.tiling.occupancy import occupied_range
from rewrite.optimising.tiling.pulling import Puller
from rules.proof import REACHED, Induction, Lemma
from rules.signs import FINITE

_LAW = "associativity: split reduction"
COMBINE = {"contract": "add", "max": "maximum", "min": "minimum"}


@dataclass
class Streamer(Passes):
    exact: bool = False
    """Whether a running maximum is itself a result. If not, all that is proved of it is that it cancels."""
    skips: bool = True
    """Whether a loop may skip the steps that a mask empties."""
    loops: int = 0

    def stream(self, roots: Sequence[Wire], nested: bool = False) -> list[Wire]:
        """Wires equal to `roots`, with their long reductions as loops."""
        while (group := self.first_pass(roots, nested)) is not None:
            roots = self.loop(roots, group, {})
        return list(roots)

    def loop(self, roots: Sequence[Wire], group: Pass, riders: Mapping[Wire, int]) -> list[Wire]:
        """Wires equal to `roots` and then to `riders`, each of which the loop makes in tiles along an axis."""
        derivation, wires = self.derivation, list(group.axes)
        cuts = self.cuts(roots, group)
        loop, needed = self._range(group, cuts, whole=bool(riders))
        puller = Puller(derivation, {loop.start})
        peaks = set(group.stabilisers.values())
        first = {w: b.constant(NEUTRAL[w.op.label], accumulator(w), w.shape) for w in wires}
        first |= {w: group.floor(w) for w in peaks}
        carries = {w: b.carry(loop, k, first[w]) for k, w in enumerate(wires)}

        def shifted(values: dict[Wire, Array]) -> dict[Wire, Wire]:
            change = {name: b.materialise(values[peak]) for name, peak in group.stabilisers.items()}
            return derivation.replaced([*roots, *wires], change) if change else {}

        def over_tile(wire: Wire, k: int) -> Array:
            tiles = [puller.tile(x.narrow(k, loop.start.ix, loop.length)) for x in wire.operands]
            tiles = [b.cast(x, accumulator(wire)) for x in tiles] if self.costs.fused else tiles
            return b.cast(Wire(wire.op, tiles, wire.batch_rank).array, accumulator(wire))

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
            following[wire] = b.pointwise(COMBINE[wire.op.label], so_far, part)
            invariants[wire] = b.cast(_prefix(before.get(wire, wire), group.axes[wire]), accumulator(wire))

        outputs = [puller.tile(w.array.narrow(k, loop.start.ix, loop.length)).move(k, 0) for w, k in riders.items()]
        joined = [b.materialise(w.array.move(k, 0)) for w, k in riders.items()]

        def scan(body: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
            skipping = body if needed is None else guarded(loop, needed, list(carries.values()), body)
            return b.scan(loop, [first[w] for w in wires], skipping, outputs)

        split = scan([following[w] for w in wires], outputs)
        finished = shifted(dict(zip(wires, split, strict=False)))
        claims = {w: b.cast(finished.get(w, w).array, accumulator(w)) for w in invariants}
        derivation.steps.append(
            Induction(
                f"{_LAW}, with a running maximum" if peaks else _LAW,
                split[0].wire,
                REACHED,
                tuple(invariants.get(w) for w in wires),
                (*(b.materialise(claims[w]) if w in claims else None for w in wires), *joined),
                cuts | {following[w].wire for w in peaks} | set(riders),
            )
        )
        if peaks and self.exact:
            last = {peak: name for name, peak in sorted(group.stabilisers.items(), key=lambda pair: pair[0].depth)}
            so_fars = {w: b.pointwise("maximum", first[w], _prefix(w, group.axes[w])) for w in peaks}
            stated = tuple(map(so_fars.get, wires)), tuple(map(last.get, wires))
            derivation.steps.append(Induction(_LAW, split[0].wire, REACHED, *stated, cuts))
        elif peaks:
            derivation.steps += [Lemma("algebra: the shift cancels", w, finished[w], cuts) for w in roots]
        body = [puller.read(following[w]) for w in wires]
        if self.costs.fused:
            body = [self._nested(x) for x in body]
        made = scan(body, [*map(puller.read, outputs)])
        results, ridden = dict(zip(wires, made, strict=False)), []
        for (rider, k), whole, x in zip(riders.items(), joined, made[len(wires) :], strict=True):
            back = b.materialise(whole.array.move(0, k))
            derivation.steps.append(Lemma("symmetry: axis order", rider, back, frozenset([rider])))
            ridden.append(b.materialise(x.move(0, k)))
        change = {name: results[peak].wire for name, peak in group.stabilisers.items()}
        for wire, claim in claims.items():
            change[wire] = b.materialise(b.cast(results[wire], wire.dtype))
            if claim.dtype != wire.dtype:
                back = b.materialise(b.cast(claim, wire.dtype))
                target = finished.get(wire, wire)
                derivation.steps.append(Lemma("algebra: accumulate in float32", target, back, frozenset([target])))
                derivation.inside.add(change[wire])
        image = derivation.replaced(list(roots), change)
        return [*(image[w] for w in roots), *ridden]

    def _range(self, group: Pass, cuts: frozenset[Wire], whole: bool) -> tuple[ops.Scan, Array | None]:
        """The loop over the positions that have terms, and those of them that it needs if it is to skip any."""
        self.loops += 1
        name = "part" if self.loops == 1 else f"part{self.loops}"
        unshifted = {w: b.materialise(b.constant(0, w.dtype, w.shape)) for w in group.stabilisers}
        bare = self.derivation.replaced([w for wire in group.axes for w in wire.inputs], unshifted)
        summands = tuple((w.with_inputs(bare.get(v, v) for v in w.inputs), k) for w, k in group.axes.items())
        lows, highs = ((0,), (group.extent,)) if whole else occupied_range(summands, group.extent, cuts, self.signs)
        loop = ops.Scan(name, _aligned(lows, self.step) if self.costs.fused else lows, highs, self.step, len(summands))
        # A maximum alone is cheap, and a shift from an earlier pass may be −∞, which makes the proof far harder.
        earlier = group.across - downstream(self.cone(group.axes), group.axes)
        is_shifted = any(not self.signs.of(w) <= FINITE for w in earlier if w.operands)
        may_skip = self.skips and not whole and not is_shifted and not all(w.op.extreme for w in group.axes)
        needed = needed_positions(summands, cuts) if may_skip else None
        return loop, needed if needed and is_sparse(needed, loop, self.costs.value) else None

    def _nested(self, x: Array) -> Array:
        """In a kernel, a reduction inside the loop that is itself too long gets a loop of its own."""
        for wire in reversed(self.cone([x.wire])):
            if self.long_axis(wire, nested=True) is not None:
                inner = replace(self, step=64, online=False, loops=self.loops + 10)
                image = self.derivation.replaced([x.wire], {wire: inner.stream([wire], nested=True)[0]})
                return self._nested(Array(image[x.wire], x.index, x.shape))
        return x


def _aligned(lows: Shape, step: int) -> Shape:
    """Earlier starts that are whole steps from a tile's own, so that a window's last step need not be ragged."""
    earlier = [low - dict(terms_of(low)).get((), 0) % step for low in lows]
    return tuple(dict.fromkeys(earlier if any(map(nonnegative, earlier)) else [0, *earlier]))


def _prefix(wire: Wire, k: int) -> Array:
    """A reduction over the positions along axis `k` that come before the one that the loop has reached."""
    first, *rest = wire.operands
    early = b.holds(first.shape, REACHED.ix - 1 - positions(first.shape)[k])
    return Wire(wire.op, [b.where(early, first, NEUTRAL[wire.op.label]), *rest], wire.batch_rank).array
