"""Matching each random draw of the right graph, entry for entry, with one of the left."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from hypergraph import ops
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire, walk
from rewrite.proving.deadline import Deadline
from rewrite.proving.points import Point, Run, Undefined
from rewrite.proving.problem import Problem
from rewrite.proving.views import fit, rearrangements

_MOST_EFFORT = 2e7
_MOST_PROBES = 600


def used_draws(graph: Hypergraph) -> list[Wire]:
    needed = set(walk(x.wire for x in graph.results))
    return [w for w in graph.wires if w in needed and isinstance(w.op, ops.Draw)]


def match_draws(problem: Problem, deadline: Deadline) -> tuple[tuple[Wire, Array], ...] | None:
    """A matching under which the results seem to agree, or None if none was found. It is only a guess."""
    ours, theirs = (
        sorted(used_draws(g), key=lambda w: getattr(w.op, "serial", 0)) for g in (problem.left, problem.right)
    )
    sizes = problem.sampler.sizes(3)
    found = problem.ordinary(sizes, deadline) if problem.effort(sizes) < _MOST_EFFORT else None
    tester = _Tester(problem, found[0], ours, theirs, deadline) if found else None
    pairs: dict[Wire, Array] = {}
    for draw in theirs:
        free = [w for w in ours if _law(w) == _law(draw) and all(x.wire is not w for x in pairs.values())]
        views = (view for source in free for view in rearrangements(source, draw.shape, 24))
        if tester:
            tried = (v for group in (views, tester.probed(draw, free)) for v in group if tester.agrees({draw: v}))
            view = next(tried, None)
        else:
            view = next(views, None)
        if view is None:
            return None
        pairs[draw] = view
    return tuple(pairs.items()) if not tester or tester.agrees(pairs) else None


def _law(draw: Wire) -> tuple[object, ...]:
    assert isinstance(draw.op, ops.Draw)
    return draw.op.name, draw.op.params


class _Tester:
    """Runs the graphs with all draws held at one value, but for those being tried."""

    def __init__(
        self, problem: Problem, point: Point, ours: list[Wire], theirs: list[Wire], deadline: Deadline
    ) -> None:
        self.graphs, self.deadline = (problem.left, problem.right), deadline
        shapes = Run(point, deadline).shape
        self.points = [
            point.with_values({w: np.full(shapes(w.shape), _rest(w)) for w in side}) for side in (ours, theirs)
        ]

    def results(self, side: int, values: Mapping[Wire, Values]) -> Values:
        run = Run(self.points[side].with_values(values), self.deadline)
        return np.concatenate([x.ravel().astype(np.float64) for x in run.results(self.graphs[side].results)])

    def agrees(self, pairs: Mapping[Wire, Array]) -> bool:
        """Tried several times, as two different matchings of a few coins often give the same."""
        few = any(self.points[1].values[w].size < 200 for w in pairs)
        for seed in range(12 if few else 1):
            chance = Run(Point({}, self.points[0].sizes, seed), self.deadline)
            fair = np.random.default_rng(seed)
            for x in pairs.values():
                if _law(x.wire)[0] == "bernoulli":
                    chance.values[x.wire] = (fair.random(chance.shape(x.wire.shape)) < 0.5).astype(np.float64)
            try:
                left = self.results(0, {x.wire: chance.value(x.wire) for x in pairs.values()})
                right = self.results(1, {w: chance.read(x) for w, x in pairs.items()})
            except Undefined:
                return False
            if not np.allclose(left, right, 1e-7, 1e-9, equal_nan=True):
                return False
        return True

    def probed(self, draw: Wire, sources: list[Wire]) -> Iterator[Array]:
        """Views that pair the entries which have the same effect on the results."""
        if self.points[1].values[draw].size > _MOST_PROBES or draw.free:
            return
        wanted = self._effects(1, draw)
        for source in sources:
            if self.points[0].values[source].size <= _MOST_PROBES:
                close = np.isclose(wanted[..., None], self._effects(0, source).ravel(), 1e-9, 0)
                if view := fit(source, np.where(close.sum(-1) == 1, close.argmax(-1), -1)):
                    yield view

    def _effects(self, side: int, draw: Wire) -> Values:
        base = self.points[side].values[draw]
        effects = np.zeros(base.shape)
        for entry in np.ndindex(base.shape):
            changed = base.copy()
            changed[entry] = 0
            results = np.nan_to_num(self.results(side, {draw: changed}), posinf=0, neginf=0)
            effects[entry] = results @ np.random.default_rng(0).standard_normal(results.size)
        return effects


def _rest(draw: Wire) -> float:
    """A value at which a mask made from the draw keeps everything."""
    return 0.999 if _law(draw)[0] == "uniform" else 1.0
