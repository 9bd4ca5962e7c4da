"""One tiled form of a region: loops over tiles of its result, around streamed reductions."""

from __future__ import annotations

from dataclasses import dataclass

from hypergraph import build as b
from hypergraph import ops
from hypergraph.wire import Array, Wire, walk
from rewrite.optimising.cost import Model
from rewrite.optimising.tiling.pulling import Derivation, Puller
from rewrite.optimising.tiling.regions import Region
from rewrite.optimising.tiling.streaming import REACHED, Streamer
from rules.proof import Induction, Lemma
from rules.signs import SignAnalysis


@dataclass(frozen=True)
class Plan:
    tiles: tuple[tuple[int, int], ...]
    """Axes of the result with their tile sizes, outermost first."""
    reduction: int | None
    """The tile size for long reductions, or None to leave them whole."""
    online: bool = True


def parallel_axes(region: Region) -> list[int]:
    """The axes of the result along which a tile needs only a tile of the largest intermediate."""
    found = []
    for k, extent in enumerate(region.root.shape):
        if extent != 1:
            probe = ops.Scan("probe", (0,), (extent,), 2, 0)
            puller = Puller(Derivation(set(region.wires)), {probe.start})
            tile = puller.resolved(puller.tile(region.root.array.narrow(k, probe.start.ix, probe.length)).wire)
            found += [k] * (region.peak in puller.sources and not _needs(tile, region))
    return found


def _needs(tile: Wire, region: Region) -> bool:
    """Whether a tile still needs the whole of the region's largest intermediate."""
    return region.peak in walk([tile], lambda w: w.depth <= region.peak.depth and not w.free - region.peak.free)


def tile(region: Region, plan: Plan, model: Model, signs: SignAnalysis) -> tuple[Wire, Derivation]:
    """A wire equal to the region's root, and the steps that show it."""
    root, derivation = region.root, Derivation(set(region.wires))
    names = ["tile"] if len(plan.tiles) == 1 else [f"tile{k}" for k, _ in plan.tiles]
    loops = [
        (k, ops.Scan(name, (0,), (root.shape[k],), step, 0)) for name, (k, step) in zip(names, plan.tiles, strict=True)
    ]
    starts = {loop.start for _, loop in loops}
    parts = [root.array]
    for k, loop in loops:
        parts.append(parts[-1].narrow(k, loop.start.ix, loop.length))
    puller = Puller(derivation, starts, lambda x: x.wire in region.feeders and starts <= x.free)
    stated = puller.tile(parts[-1])
    body = puller.read(stated)
    if plan.reduction is not None:
        streamer = Streamer(derivation, model, signs, plan.reduction, plan.online)
        body = Array(streamer.stream(body.wire), body.index, body.shape)
    for (k, loop), whole in reversed(list(zip(loops, parts, strict=False))):
        claim = b.materialise(whole.move(k, 0))
        (split,) = b.scan(loop, [], [], [stated.move(k, 0)])
        derivation.steps.append(
            Induction("bifunctoriality: tile result", split.wire, REACHED, (), (claim,), frozenset([root]))
        )
        stated, body = claim.array.move(0, k), b.scan(loop, [], [], [body.move(k, 0)])[0].move(0, k)
    if not stated.is_whole or (loops and stated.wire is not root):
        derivation.steps.append(Lemma("symmetry: axis order", root, b.materialise(stated), frozenset([root])))
    return b.materialise(body), derivation
