"""The range that an integer input must lie in, for all the indices that are made from it to be valid."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from hypergraph import build, ops
from hypergraph.graph import Hypergraph
from hypergraph.index import Ix, symbol
from hypergraph.wire import Array, Wire, walk
from rules.conventions import covers
from rules.normal import algebra as al
from rules.normal.guards import implies, possible
from rules.normal.normaliser import Normaliser
from rules.normal.terms import Guard, TooHard
from rules.signs import NONNEGATIVE, SignAnalysis

_ENTRY = symbol("entry", "local", (), ()).ix


def input_ranges(graphs: Iterable[Hypergraph], signs: SignAnalysis) -> tuple[dict[Wire, Ix], dict[Wire, int]]:
    """Leaves whose entries lie in `range(n)`, each with its `n`. For some, also the one label to ignore outside it.

    A label that one graph lets be −100 and the other lets count from the back is in range where both are defined.
    """
    uses: dict[Wire, list[tuple[Array, Ix]]] = {}
    for wire in (w for graph in graphs for w in graph.wires):
        for index, size in zip(wire.operands[wire.op.indices], wire.targets, strict=False):
            if covers(index) and (found := _as_function(index.wire)):
                uses.setdefault(found[0], []).append((found[1], size))
    ranges, ignored = {}, {}
    for leaf, indices in uses.items():
        with suppress(TooHard):
            normaliser = Normaliser(frozenset(), lambda w: w, signs)
            known = frozenset([_ENTRY] if signs.of(leaf) <= NONNEGATIVE else [])
            allowed = []
            for guard, values in al.cases([normaliser.read(x, (), False) for x, _ in indices], known):
                places = [(al.to_index(p), size) for p, (_, size) in zip(values, indices, strict=True)]
                allowed.append(guard.union(*([x, size - 1 - x] for x, size in places if x is not None)))
            allowed = list(filter(possible, allowed))
            labels = {label for guard in allowed if (label := _negative_value(guard)) is not None}
            # With one such label, the other cases say what the range is.
            others = [guard for guard in allowed if len(labels) != 1 or _negative_value(guard) is None]
            for _, size in indices:
                if others and all(implies(guard, x) for guard in others for x in (_ENTRY, size - 1 - _ENTRY)):
                    ranges[leaf] = size
                    if len(labels) == 1:
                        (ignored[leaf],) = labels
    return ranges, ignored


def _negative_value(guard: Guard) -> int | None:
    """The one value that a guard leaves the entry, if that is negative."""
    lows = (low for x in guard if isinstance(low := _ENTRY - x, int) and low < 0)
    return next((low for low in lows if implies(guard, low - _ENTRY)), None)


def _as_function(index: Wire) -> tuple[Wire, Array] | None:
    """The one leaf that a wire is a pointwise function of, entry for entry, and that function of `_ENTRY`."""
    image: dict[Wire, Wire] = {}
    reads: set[Array] = set()
    for wire in walk([index], lambda w: not isinstance(w.op, ops.Map | ops.Contract)):
        if isinstance(wire.op, ops.Map | ops.Contract) and wire.operands[0].rank == wire.batch_rank:
            operands = []
            for x in wire.operands:
                if isinstance(x.wire.op, ops.Input | ops.Weight) and x.dtype == "int64" and covers(x):
                    reads.add(x)
                    operands.append(build.position((), _ENTRY))
                elif isinstance(x.wire.op, ops.Constant) or (x.is_whole and x.wire in image):
                    operands.append(image.get(x.wire, x.wire).array)
                else:
                    return None
            image[wire] = Wire(wire.op, operands)
    if isinstance(index.op, ops.Input | ops.Weight):
        return index, build.position((), _ENTRY)
    return (reads.pop().wire, image[index].array) if len(reads) == 1 and index in image else None
