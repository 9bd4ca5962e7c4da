"""Guesses at which left wire a right wire equals, up to a reindexing. A guess proves nothing."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

import numpy as np

from hypergraph import build, ops
from hypergraph.dtypes import is_integer
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph
from hypergraph.index import product
from hypergraph.wire import Array, Wire
from rewrite.proving.points import COMPUTES_NOTHING, Run, Undefined
from rewrite.proving.views import find_view, rearrangements

_TOLERANCE = 1e-8
_DRIFT_DEPTH = 64
_MOST_POOLED = 4e6


class Pairing(Protocol):
    def guesses(self, wire: Wire, moved: Wire) -> Iterator[Array]:
        """Arrays over left wires that a right wire may equal, the likeliest first.

        `moved` is the same wire, reading left wires as far as its own have been shown equal to them.
        """


class ByValue:
    """Pairs the wires that hold the same numbers in one run of both graphs."""

    def __init__(self, left: Hypergraph, run: Run) -> None:
        self.run = run
        self.wires = [w for w in left.wires if w in run.values and w.dtype != "bool"]
        self.marks = sorted((_mark(run.values[w]), k) for k, w in enumerate(self.wires))

    def guesses(self, wire: Wire, moved: Wire) -> Iterator[Array]:
        target = self.run.values.get(wire)
        if target is None or wire.dtype == "bool" or not target.size:
            return
        # In a deep model the two sides' rounding errors grow apart, unless both start from the same numbers.
        if moved.depth > _DRIFT_DEPTH:
            with contextlib.suppress(Undefined):
                (target,) = self.run.results([moved.array])
        size, total = _mark(target)
        low, high = (
            bisect.bisect(self.marks, ((size, total * (1 + s * _TOLERANCE)), s * len(self.wires))) for s in (-1, 1)
        )
        alike = [self.wires[k] for k in sorted((k for _, k in self.marks[low:high]), reverse=True)]
        # One number throughout, such as the ones of a flag, is in many wires that have nothing to do with each other.
        if size > 1 and np.all(target == target.flat[0]):
            alike = [w for w in alike if w.op == wire.op and not isinstance(wire.op, ops.Cast)]
        sources = sorted((w for w in alike if w.dtype == wire.dtype), key=lambda w: w.op != wire.op)[:4]
        for source in sources:
            if view := self._view(source, wire, target):
                yield view
        if is_integer(wire.dtype) and wire.op.reduces:
            yield from (x for x in self._sorted_keys if np.array_equal(self.run.read(x), target))
        for source in self.wholes(wire)[:2] if not sources else ():
            if view := find_view(source, self.run.values[source], target, _TOLERANCE / 100):
                yield view

    def wholes(self, wire: Wire) -> list[Wire]:
        """Larger left wires of which a right wire seems to be a part, as it is in a loop over tiles or tokens."""
        value, (pool, owners) = self.run.values.get(wire), self._pool
        if value is None or value.dtype.kind != "f" or wire.free or wire.op in COMPUTES_NOTHING or not wire.operands:
            return []
        telling = np.unique(value[np.isfinite(value) & (value != 0)])
        if len(telling) == 1 and value.size > 1 and telling[0] == 1:
            return []
        found: set[int] | None = None
        for x in telling[:: max(1, len(telling) // 4)]:
            low, high = np.searchsorted(pool, [x - abs(x) * _TOLERANCE / 100, x + abs(x) * _TOLERANCE / 100])
            holders = set(owners[low:high].tolist())
            found = holders if found is None else found & holders
        larger = (w for k in sorted(found or ()) if self.run.values[w := self.wires[k]].size > value.size)
        return sorted(larger, key=lambda w: w.op.label != wire.op.label)

    def parts_in(self, right: Hypergraph) -> int:
        """How many of the right side's own wires seem to be parts of left ones."""
        ours = set(self.wires)
        return sum(bool(self.wholes(w)) for w in right.wires if w not in ours)

    @cached_property
    def _sorted_keys(self) -> list[Array]:
        """The integers that either side sorts, in order. Counting them into groups is another way to get those."""
        found = []
        for ranking in [w for w in self.run.values if w.op.ranks and is_integer(w.operands[0].dtype)]:
            (keys,) = ranking.operands
            if keys.wire.op == ops.Contract() and build.value_of(keys.wire.operands[0]) == -1:
                keys = keys.over(keys.wire.operands[-1])
            found.append(build.take_along(keys, ranking.array, -1))
        return found

    @cached_property
    def _pool(self) -> tuple[Values, Values]:
        """The numbers that the left side computes, in order, and for each the place of its wire in `wires`."""
        values = {k: self.run.values[w] for k, w in enumerate(self.wires) if w.operands and not w.free}
        values = {k: x for k, x in values.items() if x.dtype.kind == "f" and self.wires[k].op not in COMPUTES_NOTHING}
        if not 0 < sum(x.size for x in values.values()) < _MOST_POOLED:
            return np.zeros(0), np.zeros(0, int)
        pool = np.concatenate([x.ravel() for x in values.values()])
        order = np.argsort(pool)
        return pool[order], np.repeat(list(values), [x.size for x in values.values()])[order]

    def _view(self, source: Wire, wire: Wire, target: Values) -> Array | None:
        slack = _TOLERANCE * np.abs(target[np.isfinite(target)]).max(initial=0)
        for view in rearrangements(source, wire.shape, 24):
            if np.allclose(self.run.read(view), target, 0, slack, equal_nan=True):
                return view
        if source.free or wire.free or target.dtype.kind != "f":
            return None
        return find_view(source, self.run.values[source], target, _TOLERANCE / 100)


def _mark(x: Values) -> tuple[int, float]:
    """What no reordering changes. The second number is never negative."""
    finite = x[np.isfinite(x)]
    return x.size, float(np.abs(finite + 0.375 * np.abs(finite)).sum())


class ByStructure:
    """Pairs the wires that depend on the same leaves and are the last to do so. It needs no values."""

    def __init__(self, left: Hypergraph, right: Hypergraph) -> None:
        self.leaves: dict[Wire, int] = {}
        """For each wire, a bit for each input, weight and draw that it depends on."""
        bits = itertools.count()
        for wire in (*left.wires, *right.wires):
            if wire not in self.leaves:
                own = 1 << next(bits) if wire.op.variable else 0
                for source in wire.inputs:
                    own |= self.leaves[source]
                self.leaves[wire] = own
        self.wanted = set(self._exits(right))
        self.exits: dict[object, list[Wire]] = defaultdict(list)
        for wire in self._exits(left):
            self.exits[self._key(wire)].append(wire)

    def guesses(self, wire: Wire, moved: Wire) -> Iterator[Array]:
        if wire in self.wanted:
            newest_first = self.exits[self._key(wire)][::-1]
            for source in sorted(newest_first, key=lambda w: w.op != wire.op)[:3]:
                yield from itertools.islice(rearrangements(source, wire.shape, 24), 2)

    def _key(self, wire: Wire) -> object:
        return self.leaves[wire], product(wire.shape), wire.dtype

    def _exits(self, graph: Hypergraph) -> list[Wire]:
        leaving = {x for w in graph.wires for x in w.inputs if self.leaves[x] != self.leaves[w]}
        leaving |= {x.wire for x in graph.results}
        return [w for w in graph.wires if w in leaving and self.leaves[w] and not w.in_loop]
