"""The first operation at which two graphs part ways."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph, Origin
from hypergraph.passes.users import downstream
from hypergraph.wire import Wire, walk
from rewrite.proving.points import COMPUTES_NOTHING, Run, spelled_out
from rewrite.proving.verdict import Where


def diverging(left: Hypergraph, right: Hypergraph, result: int, run: Run) -> Where:
    """Where values first appear, on the way to a result that differs, that the other side never computes."""
    graphs = left, right
    roots = [graph.results[result].wire for graph in graphs]
    cones = [spelled_out([root]) for root in roots]
    shared = set(cones[0]) & set(cones[1])
    # Most of a large model's numbers are weights that both sides have. Joining those computes nothing.
    weights = {w for w in shared if isinstance(w.op, ops.Weight)}
    for wire in (*cones[0], *cones[1]):
        if wire.op in COMPUTES_NOTHING and weights.issuperset(wire.inputs):
            weights.add(wire)
    pools = [_pool(run.values[w] for w in cone if w in run.values and w not in weights) for cone in cones]
    shared |= weights

    def agrees(side: int, wire: Wire) -> bool:
        return wire in shared or wire not in run.values or _within(run.values[wire], pools[1 - side])

    def mark(wire: Wire) -> Hashable:
        value = run.values.get(wire)
        return wire if value is None else f"{np.abs(value[np.isfinite(value)].astype(complex)).sum():.9g}"

    return describe(graphs, first_apart(roots, agrees, mark))


def first_apart(
    roots: Sequence[Wire], agrees: Callable[[int, Wire], bool], mark: Callable[[Wire], Hashable]
) -> tuple[Wire, Wire]:
    """The earliest wires that feed the roots and have no counterpart, preferring two that read the same thing.

    Wires with the same `mark` are counterparts.
    """
    fronts = []
    for side, root in enumerate(roots):
        settled: dict[Wire, bool] = {}

        def stop(wire: Wire, side: int = side, settled: dict[Wire, bool] = settled) -> bool:
            if wire not in settled:
                settled[wire] = not wire.varies or not wire.operands or agrees(side, wire)
            return settled[wire]

        apart = [w for w in walk([root], stop) if not stop(w)]
        fronts.append([w for w in apart if all(map(stop, w.inputs))][:32] or [root])
    reads = {w: {mark(x) for x in w.inputs if x.varies} for front in fronts for w in front}
    pairs = [(a, b) for a in fronts[0] for b in fronts[1]]
    return max(pairs, key=lambda pair: len(reads[pair[0]] & reads[pair[1]]))


def describe(graphs: Sequence[Hypergraph], wires: Sequence[Wire]) -> Where:
    left, right = places = tuple(zip(graphs, wires, strict=True))
    return Where(origin_of(*left), origin_of(*right), places)


def origin_of(graph: Hypergraph, wire: Wire) -> Origin:
    """A wire that is only part of a call takes the origin of the first wire after it that has one."""
    if isinstance(wire.op, ops.Input | ops.Weight):
        return Origin(f"{type(wire.op).__name__.lower()} {wire.op.name}")
    after = downstream(graph.wires, [wire])
    return graph.origin(next((w for w in graph.wires if w in after and w in graph.origins), wire))


def _pool(values: Iterable[Values]) -> Values:
    parts = [np.unique(x) if x.dtype.kind != "f" else x.ravel() for x in values if x.dtype.kind != "c"]
    pool = np.concatenate([np.zeros(2), *parts])
    return np.sort(pool[np.isfinite(pool)])


def _within(value: Values, pool: Values) -> bool:
    """Whether every entry turns up in a sorted pool. That sees through any slicing, joining and reordering."""
    if not is_float(str(value.dtype)):
        return True
    x = np.sort(value[np.isfinite(value) & (np.abs(value) < 1e30)], axis=None)
    at = np.clip(np.searchsorted(pool, x), 1, len(pool) - 1)
    gap = np.minimum(np.abs(pool[at] - x), np.abs(pool[at - 1] - x))
    return bool(np.all(gap <= 1e-11 * (np.abs(x) + np.abs(x).mean()))) if x.size else True
