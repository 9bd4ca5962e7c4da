"""Sliding a tile back through the edges that produce it, which pulls them into the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from hypergraph import ops
from hypergraph.broadcast import apply
from hypergraph.build import materialise
from hypergraph.graph import is_random
from hypergraph.index import Symbol, positions, symbols_of
from hypergraph.passes.axes import axes_of, inlined, keep
from hypergraph.wire import Array, Wire, walk
from rewrite.egraph.saturation import Use
from rules.proof import Step

PROBE = "probe"


@dataclass
class Derivation:
    """The steps so far, the wires that tiles may slide through, and the random edges that stopped one."""

    inside: set[Wire]
    steps: list[Use | Step] = field(default_factory=list)
    blocked: dict[Wire, None] = field(default_factory=dict)

    def slides(self, wire: Wire) -> bool:
        return wire in self.inside or isinstance(wire.op, ops.Cast)

    def replaced(self, roots: list[Wire], change: Mapping[Wire, Wire]) -> dict[Wire, Wire]:
        """The roots and the wires between, with some swapped for others. What slid before still does."""
        floor = min((w.depth for w in change), default=0)
        image = dict(change)
        for wire in walk(roots, lambda w: w in change or w.depth <= floor):
            if wire not in image:
                inputs = tuple(image.get(w, w) for w in wire.inputs)
                image[wire] = wire if inputs == wire.inputs else wire.with_inputs(inputs)
                if wire in self.inside:
                    self.inside.add(image[wire])
        return image


def probe(x: Array, k: int, inside: Iterable[Wire]) -> tuple[Wire, Puller]:
    """A tile of an array along an axis, slid through some wires to see what it needs, and what slid it."""
    loop = ops.Scan(PROBE, (0,), (x.shape[k],), 2, 0)
    puller = Puller(Derivation(set(inside)), {loop.start})
    return puller.resolved(puller.tile(x.narrow(k, loop.start.ix, loop.length)).wire), puller


class Puller:
    """Slides the reads that depend on `starts`.

    `tile` answers with a copy of the tile, which is what an induction can reason about. `resolved` then
    swaps each copy for the edge that computes just that tile, which is equal by the logged steps.
    """

    def __init__(self, derivation: Derivation, starts: set[Symbol], also: Callable[[Array], bool] = lambda _: False):
        self._derivation, self._starts, self._also = derivation, starts, also
        self._edges: dict[Wire, Wire] = {}
        self._resolved: dict[Wire, Wire] = {}
        self.sources: dict[Wire, tuple[int, ...]] = {}
        """The wires that have been slid through, each with the axes that are tiled."""

    def tile(self, x: Array) -> Array:
        wire, batch_rank = x.wire, x.wire.batch_rank
        moves = [not self._starts.isdisjoint(symbols_of(part)) for part in x.index]
        if is_random(wire) and any(moves):
            self._derivation.blocked[wire] = None
        if not any(moves[:batch_rank]) or not (self._derivation.slides(wire) or self._also(x)):
            return x
        axes = axes_of(x.index[:batch_rank], x.shape)
        tiled = keep(Array(wire, x.index[:batch_rank], x.shape), axes)
        shape = tiled.shape + wire.shape[batch_rank:]
        copy = materialise(Array(wire, tiled.index + positions(shape)[len(axes) :], shape))
        if copy not in self._edges:
            edge = materialise(apply(wire.op, [self.tile(y) for y in inlined(tiled)], len(axes)))
            self._edges[copy] = edge
            self.sources[wire] = tuple(k for k in range(batch_rank) if moves[k])
            if edge is not copy:
                self._derivation.steps.append(Use("Yoneda sliding: slide tile", copy, edge))
        return copy.array.reindex(x.shape, [*(positions(x.shape)[k] for k in axes), *x.index[batch_rank:]])

    def resolved(self, wire: Wire) -> Wire:
        if wire not in self._resolved:
            edge = self._edges.get(wire, wire)
            if not self._starts.isdisjoint(edge.free) and edge.operands:
                edge = edge.with_inputs(map(self.resolved, edge.inputs))
                if edge.op.broadcasts:
                    self._derivation.inside.add(edge)
            self._resolved[wire] = edge
        return self._resolved[wire]

    def read(self, x: Array) -> Array:
        return Array(self.resolved(x.wire), x.index, x.shape)
