"""When two hypergraphs are the same drawing, and which of their weights play the same part."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from hypergraph import ops
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire, walk

if TYPE_CHECKING:
    import networkx as nx

    from hypergraph.terms.term import Term

_COMMUTATIVE = {ops.Contract(), *map(ops.Map, ("add", "maximum", "minimum", "and", "or", "eq"))}


def isomorphic(left: Hypergraph | Term, right: Hypergraph | Term) -> bool:
    """Whether two models differ only in the numbering of draws, the order of commuting operands, and the
    names of weights that their authors did not name."""
    first, second = (x if isinstance(x, Hypergraph) else x.graph() for x in (left, right))
    return isomorphism(first, second) is not None


def isomorphism(left: Hypergraph, right: Hypergraph) -> dict[Wire, Wire] | None:
    """The wire of `left` for each wire of `right`."""
    if left.digest == right.digest:
        return {wire: wire for wire in right.wires}
    import networkx as nx  # It takes a fifth of a second, which most commands need not spend.

    loose = _loose(left, right)
    a, b = (drawing(graph, names) for graph, names in zip((left, right), loose, strict=True))
    if len(a) != len(b) or not _refine(a, b):
        return None
    # Only the wires that colours cannot tell apart need a search, along with their neighbours to anchor them.
    counts = Counter(colour for _, colour in _marks(a, "colour"))
    cores = []
    for graph in (a, b):
        unsure = {node for node, colour in _marks(graph, "colour") if counts[colour] > 1}
        cores.append(graph.subgraph(unsure.union(*(nx.all_neighbors(graph, node) for node in unsure))).copy())
    found = nx.vf2pp_isomorphism(cores[1], cores[0], node_label="colour") if len(cores[0]) else {}
    if found is None:
        return None
    by_colour = {colour: node for node, colour in _marks(a, "colour")}
    image = {node: found.get(node, by_colour[colour]) for node, colour in _marks(b, "colour")}
    if {(image[u], image[v]) for u, v in b.edges} != set(a.edges):
        return None
    return {wire: image[wire] for wire in right.wires}


def drawing(graph: Hypergraph, unnamed: Collection[str] = ()) -> nx.DiGraph[Any]:
    """The graph for networkx: a node for each wire and for each reading of one, with a `label` on each."""
    import networkx as nx

    result: nx.DiGraph[Any] = nx.DiGraph()

    def reading(node: Hashable, x: Array, place: Hashable) -> None:
        result.add_node(node, label=(place, x.index, x.shape))
        result.add_edge(x.wire, node)

    # Impure calls keep their order. Draws are independent, so theirs means nothing.
    calls = [w for w in graph.effects if not isinstance(w.op, ops.Draw)]
    turns = {w.op: turn for turn, w in enumerate(calls)}
    inputs = {wire: number for number, wire in enumerate(graph.inputs)}
    for wire in graph.wires:
        op = wire.op
        if isinstance(op, ops.Weight) and op.name in unnamed:
            op = dataclasses.replace(op, name="")
        elif isinstance(op, ops.Draw) or (isinstance(op, ops.Opaque) and op in turns):
            op = dataclasses.replace(op, serial=turns.get(op, 0))
        result.add_node(wire, label=(op, wire.batch_rank, wire.port, inputs.get(wire)))
        for number, x in enumerate(wire.operands):
            reading((wire, number), x, "operand" if op in _COMMUTATIVE else number)
            result.add_edge((wire, number), wire)
    written = [target.array for target, _ in graph.updates]
    for group, arrays in {"output": graph.results, "written": written}.items():
        for number, x in enumerate(arrays):
            reading((group, number), x, (group, number))
    return result


def match_weights(left: Hypergraph, right: Hypergraph) -> tuple[tuple[tuple[Wire, Array], ...], tuple[str, ...]]:
    """For weights that one side has not named: each of `right`'s with its counterpart, as `Proof.weights`
    lists them, and a note for the verdict.

    Isomorphic graphs match exactly. Otherwise weights of one type are paired in the order of the flow of data.
    """
    loose = _loose(left, right)
    if not all(loose):
        return (), ()
    image = isomorphism(left, right)
    note = "unnamed weights were matched by structure"
    if image is None:
        note = "unnamed weights were matched by their shapes and their order, as the graphs are not isomorphic"
        waiting: defaultdict[ops.Type, deque[Wire]] = defaultdict(deque)
        for wire in _in_flow(left, loose[0]):
            waiting[wire.type].append(wire)
        image, taken = {}, {*left.weights, *right.weights}
        for wire in _in_flow(right, loose[1]):
            # One with no counterpart must not share a made-up name with a weight of the other side.
            name = wire.op.label
            while wire.op.label in left.weights and name in taken:
                name += "′"
            taken.add(name)
            image[wire] = waiting[wire.type].popleft() if waiting[wire.type] else Wire(ops.Weight(wire.type, name))
    pairs = ((wire, image[wire]) for name, wire in right.weights.items() if name in loose[1])
    return tuple((wire, other.array) for wire, other in pairs if other is not wire), (note,)


def _loose(left: Hypergraph, right: Hypergraph) -> tuple[set[str], set[str]]:
    """The weights that names do not settle: unnamed ones, and those facing them that the other side lacks."""
    sides = [set(graph.weights) for graph in (left, right)]
    unnamed = {name for graph in (left, right) for name in graph.meta.get("unnamed", ()) if name in graph.weights}
    settled = (sides[0] & sides[1]) - unnamed
    return (sides[0] - settled, sides[1] - settled) if unnamed else (set(), set())


def _in_flow(graph: Hypergraph, names: Collection[str]) -> Iterator[Wire]:
    for wire in walk([*(x.wire for x in graph.results), *graph.wires]):
        if isinstance(wire.op, ops.Weight) and wire.op.name in names:
            yield wire


def _refine(*graphs: nx.DiGraph[Any]) -> bool:
    """Give nodes a `colour` that every isomorphism keeps. False if the graphs then have different colours.

    A sweep carries what is known along the whole depth, where a round of Weisfeiler and Leman's goes one edge.
    """
    palette: dict[Hashable, int] = {}
    for graph in graphs:
        for node, label in _marks(graph, "label"):
            graph.nodes[node]["colour"] = palette.setdefault(label, len(palette))
    import networkx as nx

    orders = [list(nx.topological_sort(graph)) for graph in graphs]
    before = 0
    while True:
        for forward in (True, False):
            palette = {}
            for graph, order in zip(graphs, orders, strict=True):
                nodes, neighbours = graph.nodes, graph.pred if forward else graph.succ
                for node in order if forward else reversed(order):
                    key = (nodes[node]["colour"], *sorted(nodes[n]["colour"] for n in neighbours[node]))
                    nodes[node]["colour"] = palette.setdefault(key, len(palette))
        counts = [Counter(colour for _, colour in _marks(graph, "colour")) for graph in graphs]
        if counts[0] != counts[1] or len(palette) == before:
            return counts[0] == counts[1]
        before = len(palette)


def _marks(graph: nx.DiGraph[Any], name: str) -> list[tuple[Any, Any]]:
    return [(node, data[name]) for node, data in graph.nodes.items()]
