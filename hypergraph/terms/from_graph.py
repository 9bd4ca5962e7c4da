"""A hypergraph as a term: its edges in order, with rearrangements that carry each wire to its readers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TypeVar

from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.exact import snap
from hypergraph.graph import Hypergraph
from hypergraph.index import Shape, positions
from hypergraph.terms.arrays import leaf, typed
from hypergraph.terms.axes import Axis, axes
from hypergraph.terms.term import Composed, Configured, Parallel, Rearrangement, Term, Weave
from hypergraph.wire import Array, Wire, walk

W = TypeVar("W", bound=Hashable)


def term_from(graph: Hypergraph) -> Term:
    """A term whose graph is isomorphic to this one."""
    if graph.updates:
        raise RewriteError("a term cannot write to its inputs or weights, as this graph does")
    steps: list[tuple[Term, Sequence[Wire], Sequence[Wire]]] = []
    made: set[Wire] = set(graph.inputs)
    for wire in walk([*graph.effects, *(x.wire for x in graph.outputs)]):
        if wire not in made and not isinstance(wire.op, ops.Position):
            results = [wire.sibling(port) for port in range(wire.ports)]
            edge = Composed((Parallel(tuple(map(_reader, wire.operands))), _edge(wire, results, graph)))
            steps.append((edge, _read(wire.operands), results))
            made.update(results)
    mappings = routes(graph.inputs, [(reads, gives) for _, reads, gives in steps], _read(graph.outputs))
    parts: list[Term] = [Parallel(tuple(typed(w.shape, w.dtype) for w in graph.inputs))]
    for (mapping, wires), part in zip(
        mappings, [*(s[0] for s in steps), Parallel(tuple(map(_reader, graph.outputs)))], strict=True
    ):
        parts += [Rearrangement(mapping, len(wires)), part]
    return Configured(Composed(tuple(parts)), notes=graph.assumptions)


def routes(
    inputs: Sequence[W], steps: Sequence[tuple[Sequence[W], Sequence[W]]], outputs: Sequence[W]
) -> list[tuple[tuple[int, ...], list[W]]]:
    """The rearrangement before each step, and one before the outputs, each with the wires that it picks among.

    A step is what it reads and what it gives. It takes the first wires, and those still needed pass it by.
    """
    steps = [*steps, (outputs, ())]
    last = {wire: number for number, (reads, _) in enumerate(steps) for wire in reads}
    wires, found = list(inputs), []
    for number, (reads, gives) in enumerate(steps):
        place = {wire: k for k, wire in enumerate(wires)}
        kept = [wire for wire in place if last.get(wire, -1) > number]
        found.append((tuple(place[wire] for wire in (*reads, *kept)), wires))
        wires = [*gives, *kept]
    return found


def _read(arrays: Sequence[Array]) -> list[Wire]:
    return [x.wire for x in arrays if not isinstance(x.wire.op, ops.Position)]


def _axes(shape: Shape) -> tuple[Axis, ...]:
    return axes(list(shape))


def _reader(x: Array) -> Term:
    result = Weave(x.dtype, _axes(x.shape))
    if isinstance(x.wire.op, ops.Position):
        return leaf("position", [], [result], value=x.index[0])
    return (
        Rearrangement((0,), 1)
        if x.is_whole
        else leaf("view", [Weave(x.dtype, _axes(x.wire.shape), (), x.index)], [result])
    )


def _edge(wire: Wire, results: Sequence[Wire], graph: Hypergraph) -> Term:
    def weave(x: Array | Wire) -> Weave:
        targets = tuple(range(wire.batch_rank, len(x.shape)))
        return Weave(x.dtype, _axes(x.shape), targets, positions(x.shape[: wire.batch_rank]))

    inputs, outputs, op = list(map(weave, wire.operands)), list(map(weave, results)), wire.op
    if isinstance(op, ops.Weight):
        start = graph.meta.get("initial", {}).get(op.name)
        params = {
            "initial": start and (start[0], snap(float(start[1]))),
            "buffer": op.name in graph.meta.get("buffers", ()),
        }
        return leaf("parameter", [], outputs, **params).named(op.name)
    return leaf("primitive", inputs, outputs, op.label, op=op)
