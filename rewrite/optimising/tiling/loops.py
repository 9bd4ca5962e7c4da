"""One tiled form of a region: loops over tiles of its results, around streamed reductions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import positions
from hypergraph.wire import Array, Wire, walk
from rewrite.lowering.kernels.reading import inverse, is_permutation
from rewrite.optimising.cost import CostModel
from rewrite.optimising.tiling.pulling import Derivation, Puller, probe
from rewrite.optimising.tiling.regions import Region
from rewrite.optimising.tiling.streaming import Streamer
from rules.proof import REACHED, Induction, Lemma
from rules.signs import SignAnalysis


@dataclass(frozen=True)
class Plan:
    tiles: tuple[tuple[int, int], ...]
    """Axes of the results with their tile sizes, outermost first."""
    reduction: int | None
    """The tile size for long reductions, or None to leave them whole."""
    online: bool = True
    name: str = "tile"
    skips: bool = True


def parallel_axes(region: Region) -> dict[int, tuple[int, ...]]:
    """The axes of the result along which a tile needs only a tile of the largest intermediate, and that one's axes."""
    found = {}
    for k, extent in enumerate(region.root.shape):
        if extent != 1:
            tile, puller = probe(region.root.array, k, region.wires)
            if region.peak in puller.sources and not _needs(tile, region):
                found[k] = puller.sources[region.peak]
    return found


def _needs(tile: Wire, region: Region) -> bool:
    """Whether a tile still needs the whole of the region's largest intermediate."""

    def is_given(wire: Wire) -> bool:
        return wire not in region.wires and not wire.free - region.peak.free

    return region.peak in walk([tile], is_given)


def as_scan(tiled: Wire, equal: Wire) -> dict[Wire, Array]:
    """The scan that a tiled wire is but for the order of its axes, with an equal wire read in that order."""
    x = b.through_copy(tiled)
    whole = isinstance(x.wire.op, ops.Scan) and x.wire.ports == 1 and is_permutation(x)
    return {x.wire: inverse(x, equal.array)} if whole else {}


def tile(
    roots: Sequence[Wire],
    region: Region,
    plan: Plan,
    costs: CostModel,
    signs: SignAnalysis,
    riders: Mapping[Wire, int] = {},
) -> tuple[list[Wire], Derivation]:
    """Wires equal to `roots`, and the steps that show it. Several roots share the axes that the plan tiles.

    `riders` are the last roots, each with an axis along which the loop of the others' reductions makes it in tiles.
    """
    derivation, cuts = Derivation(set(region.wires)), frozenset(roots)
    names = [plan.name] if len(plan.tiles) == 1 else [f"{plan.name}{k}" for k, _ in plan.tiles]
    named = zip(names, plan.tiles, strict=True)
    loops = [(k, ops.Scan(name, (0,), (roots[0].shape[k],), step, 0)) for name, (k, step) in named]
    starts = {loop.start for _, loop in loops}
    levels = [[root.array for root in roots]]
    for k, loop in loops:
        levels.append([x.narrow(k, loop.start.ix, loop.length) for x in levels[-1]])
    puller = Puller(derivation, starts, lambda x: x.wire in region.feeders and starts <= x.free)
    stated = [puller.tile(x) for x in levels[-1]]
    body = [puller.read(x) for x in stated]
    if plan.reduction is not None:
        streamer = Streamer(derivation, costs, signs, plan.reduction, plan.online, len(roots) > 1, plan.skips)
        wires = [x.wire for x in body[: len(roots) - len(riders)]]
        if riders and (group := streamer.first_pass(wires)):
            pairs = zip(body[len(wires) :], riders.values(), strict=True)
            streamed = streamer.loop(wires, group, {x.wire: x.index.index(positions(x.shape)[k]) for x, k in pairs})
        else:
            streamed = streamer.stream([x.wire for x in body])
        body = [Array(wire, x.index, x.shape) for wire, x in zip(streamed, body, strict=True)]
    for (k, loop), wholes in reversed(list(zip(loops, levels, strict=False))):
        claims = tuple(b.materialise(x.move(k, 0)) for x in wholes)
        split = b.scan(loop, [], [], [x.move(k, 0) for x in stated])
        derivation.steps.append(Induction("bifunctoriality: tile result", split[0].wire, REACHED, (), claims, cuts))
        stated = [claim.array.move(0, k) for claim in claims]
        body = [x.move(0, k) for x in b.scan(loop, [], [], [x.move(k, 0) for x in body])]
    for root, x in zip(roots, stated, strict=True):
        if not x.is_whole or (loops and x.wire is not root):
            derivation.steps.append(Lemma("symmetry: axis order", root, b.materialise(x), frozenset([root])))
    return [b.materialise(x) for x in body], derivation
