"""The graph that is being drawn, with what every part of the drawing asks about its wires."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from hypergraph import ops
from hypergraph.build import carry, value_of
from hypergraph.drawing.axes import Axes, Colours
from hypergraph.graph import Hypergraph
from hypergraph.wire import Wire, ordered, walk

SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


def is_pointwise(wire: Wire) -> bool:
    """Whether an edge is drawn as part of a formula, as a concatenation is too."""
    return wire.is_pointwise or isinstance(wire.op, ops.Concat)


def carry_name(scan: Wire, slot: int) -> str:
    """A running maximum is m, a sum s, the state of a recurrence h, and any other carry c."""
    assert isinstance(scan.op, ops.Scan)
    following = scan.inputs[scan.op.carries : 2 * scan.op.carries]
    names = [{"maximum": "m", "add": "s"}.get(w.op.label, "c") if scan.op.step > 1 else "h" for w in following]
    turn = str(names[: slot + 1].count(names[slot])).translate(SUBSCRIPTS)
    return names[slot] + turn if names.count(names[slot]) > 1 else names[slot]


class Subject:
    """The graph's inputs may be any wires: the drawing stops there."""

    def __init__(self, graph: Hypergraph, marked: Collection[Wire], axes: Mapping[str, int], colours: Colours) -> None:
        self.graph, self.marked = graph, frozenset(marked)
        self.given = frozenset(graph.inputs)
        self.roots = [*(x.wire for x in graph.results), *graph.effects]
        self.written = {
            x.wire: target.op.name
            for target, x in graph.updates
            if isinstance(target.op, ops.Weight) and is_pointwise(x.wire) and x.is_whole
        }
        """The new values of buffers, such as running means. A tag says so, and no line leads out."""
        self.ends = [x.wire for x in graph.outputs] + [x.wire for _, x in graph.updates if x.wire not in self.written]
        self.wires = list(walk([*graph.inputs, *self.roots], self.given.__contains__))
        self.axes = Axes(graph, walk(self.wires), axes, colours)
        self.fixed: set[Wire] = set()
        """The wires that depend on positions and constants alone. They are side inputs, as weights are."""
        for wire in self.wires:
            plain = isinstance(wire.op, ops.Constant | ops.Position | ops.Table) or bool(wire.operands)
            if plain and wire not in self.given and self.fixed.issuperset(wire.inputs):
                self.fixed.update([wire] if not isinstance(wire.op, ops.Opaque) else ())
        if self.fixed.issuperset(self.roots):
            self.fixed = {wire for wire in self.fixed if not wire.operands}
        self.modules = self._modules()
        self.carries = self._carries()
        """The carries that start from a constant and that only formulas read, by their names in those."""
        self._reads: dict[Wire, tuple[Wire, ...]] = {}

    def _modules(self) -> dict[Wire, str]:
        """A wire that a rewrite made has no origin. It lies in the module of the first wire that reads it."""
        origins = self.graph.origins
        found: dict[Wire, str] = {}
        for wire in reversed(self.wires):
            found[wire] = origins[wire].module if wire in origins else found.get(wire, "")
            found.update((w, found[wire]) for w in wire.inputs)
        return found

    def _carries(self) -> dict[Wire, str]:
        names: dict[Wire, str] = {}
        for scan in self.wires:
            if isinstance(op := scan.op, ops.Scan):
                for slot, x in enumerate(scan.operands[: op.carries]):
                    if value_of(x) is not None:
                        names.setdefault(carry(op, slot, x).wire, carry_name(scan, slot))
        lines = {w for wire in self.wires if not is_pointwise(wire) for w in wire.inputs}
        return {wire: name for wire, name in names.items() if wire not in lines}

    def is_side(self, wire: Wire) -> bool:
        return wire not in self.given and (
            wire in self.fixed or wire in self.carries or isinstance(wire.op, ops.Weight)
        )

    def holds_mark(self, wires: Iterable[Wire]) -> bool:
        """Whether any of some edges is marked, or has a marked side input."""
        own = (w for wire in wires for w in (*map(wire.sibling, range(wire.ports)), *filter(self.is_side, wire.inputs)))
        return bool(self.marked) and not self.marked.isdisjoint(own)

    def edge(self, wire: Wire) -> Wire:
        """One wire that stands for all the results of an edge."""
        return wire if wire.ports == 1 or wire in self.given else wire.sibling(0)

    def is_outside(self, scan: Wire, wire: Wire) -> bool:
        return wire in self.given or all(s.kind != "loop" or s in scan.free for s in wire.free)

    def reads(self, wire: Wire) -> tuple[Wire, ...]:
        """The wires that are drawn going into an edge. A scan reads what its body takes from outside."""
        if wire not in self._reads:
            found: Iterable[Wire] = wire.inputs
            if isinstance(wire.op, ops.Scan):
                body = walk(wire.inputs, lambda w: self.is_outside(wire, w) or self.is_side(w))
                found = (w for w in body if self.is_outside(wire, w))
            self._reads[wire] = tuple(w for w in dict.fromkeys(found) if not self.is_side(w))
        return self._reads[wire]

    def edges(self, roots: Iterable[Wire], scan: Wire | None = None) -> list[Wire]:
        """The edges that the roots need, each after those that it reads. With a scan, only those of its body."""

        def drawn(wires: Iterable[Wire]) -> list[Wire]:
            found = (edge for edge in map(self.edge, wires) if not self.is_side(edge))
            return [edge for edge in found if not (self.is_outside(scan, edge) if scan else edge in self.given)]

        return list(ordered(drawn(roots), lambda edge: drawn(self.reads(edge))))

    def within(self, edges: Collection[Wire]) -> list[Wire]:
        """Every wire that some edges compute, the bodies of their loops included, inputs first."""
        own = set(edges)
        outside = {w for edge in edges for w in self.reads(edge) if self.edge(w) not in own}

        def stop(wire: Wire) -> bool:
            return wire in outside or self.is_side(wire)

        return [wire for wire in walk(edges, stop) if not stop(wire)]
