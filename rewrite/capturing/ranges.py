"""Whether a free size may be 1. torch traces as if it were at least 2, whatever range the user gave."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from rewrite.capturing.exporting import Traced
from rewrite.capturing.program import translate

_MAX_TESTED = 2
"""Of how many sizes the model may ask whether they are 1. Each combination takes a trace of its own."""


def widest_graph(traced: Traced) -> Hypergraph:
    """The graph of the path on which the model runs, unless only its path for export covers the sizes asked for."""
    if traced.for_export is None:
        return _widest(traced)
    try:
        graph = _widest(traced)
    except RewriteError:
        return _widest(traced.for_export())
    if _ones(graph) < sum(r.low == 1 for r in traced.ranges.values()):
        with contextlib.suppress(RewriteError):
            return max(graph, _widest(traced.for_export()), key=_ones)
    return graph


def _ones(graph: Hypergraph) -> int:
    return sum(size.least == 1 for size in graph.sizes)


def _widest(traced: Traced) -> Hypergraph:
    """The graph, with 1 in the range of each size at which it still holds."""
    candidates = [r.name for r in traced.ranges.values() if r.low == 1]
    widening = _Widening(traced)
    if candidates and (graph := widening.including(candidates)):
        return _noted(graph, traced)
    graph = translate(traced)
    ones: list[str] = []
    for name in candidates if len(candidates) > 1 else ():
        if wider := widening.including([*ones, name]):
            graph, ones = _noted(wider, traced), [*ones, name]
    return graph


def _noted(graph: Hypergraph, traced: Traced) -> Hypergraph:
    """The tests that a model makes are known only if it was traced here."""
    note = ("torch's operators treat" if traced.at_one else "the model treats") + " a free size of 1 as any other"
    return dataclasses.replace(graph, assumptions=(*graph.assumptions, note))


class _Widening:
    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self.at_one = functools.cache(traced.at_one) if traced.at_one else None

    def including(self, ones: Sequence[str]) -> Hypergraph | None:
        try:
            graph = translate(self.traced, ones)
            arrays = {*graph.results, *(x for wire in graph.wires for x in wire.operands)}
            sound = all(x.in_bounds() for x in arrays) and graph.opaque == (
                graph.opaque and translate(self.traced).opaque
            )
            return graph if sound and self._same_paths(ones) else None
        except RewriteError:
            return None

    def _same_paths(self, ones: Sequence[str]) -> bool:
        """Where the model's code asks whether a size is 1, the trace at 1 must give the same graph."""
        tested = _tested(self.traced, ones)
        if tested and (not tested <= set(self.traced.size_names.values()) or len(tested) > _MAX_TESTED):
            return False
        others = [name for name in ones if name not in tested]
        for count in range(1, len(tested) + 1):
            for fixed in itertools.combinations(sorted(tested), count):
                assert self.at_one is not None
                again = self.at_one(fixed)
                if (
                    _tested(again, others)
                    or translate(again, others).digest != translate(self.traced, others, fixed).digest
                ):
                    return False
        return True


def _tested(traced: Traced, ones: Collection[str]) -> set[str]:
    """The sizes in those of the model's tests that could come out otherwise at 1."""
    usual, wider = traced.sizes(), traced.sizes(ones)
    doubtful = [test for test in traced.conditions if usual.certain(test) and not wider.certain(test)]
    return {traced.ranges[s].name for test in doubtful for s in test.free_symbols} & set(ones)
