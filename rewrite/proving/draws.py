"""Matching each random draw of the right graph, entry for entry, with one of the left."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np

from hypergraph import build, ops
from hypergraph.deadline import Deadline
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph
from hypergraph.index import Shape, product
from hypergraph.wire import Array, Wire, walk
from rewrite.proving.points import Point, Run, Undefined
from rewrite.proving.problem import Problem
from rewrite.proving.views import fit, read, rearrangements
from rules.coupling import law, mirror, require_independent
from rules.proof import ProofError

_MOST_EFFORT = 2e7
_MOST_PROBES = 1000
_SIDES: tuple[tuple[int, Literal["left", "right"]], ...] = ((-1, "left"), (1, "right"))
_SPARE = 1 << 30
"""Serial numbers from here up are for draws that neither graph has."""


def used_draws(graph: Hypergraph) -> list[Wire]:
    """In the order in which they are made."""
    return sorted((w for w in walk(x.wire for x in graph.results) if isinstance(w.op, ops.Draw)), key=_serial)


def match_draws(problem: Problem, deadline: Deadline) -> tuple[tuple[Wire, Array], ...]:
    """A matching under which the results seem to agree, or nothing if none was found. It is only a guess."""
    ours, theirs = used_draws(problem.left), used_draws(problem.right)
    sizes = problem.sampler.sizes(3)
    found = problem.ordinary(sizes, deadline) if problem.effort(sizes) < _MOST_EFFORT else None
    tester = _Tester(problem, found[0], ours, theirs, deadline) if found else None
    pairs: dict[Wire, Array] = {}
    for draw in theirs:
        alike = [w for w in ours if law(w) == law(draw)]
        free = [w for w in alike if all(x.wire is not w for x in pairs.values())]
        views: Iterator[Array] = (view for source in free for view in rearrangements(source, draw.shape, 24))
        if tester:
            turned = (mirror(w) for w in ours if law(w, mirrored=True) == law(draw))
            mirrored = (view for source in turned for view in rearrangements(source, draw.shape, 24))
            tried = itertools.chain(views, tester.by_partners(draw, alike), mirrored, tester.probed(draw, alike))
            views = (v for v in tried if _independent({**pairs, draw: v}) and tester.agrees({draw: v}))
        if (view := next(views, None)) is None:
            return ()
        pairs[draw] = view
    if tester and not tester.agrees(pairs, everything=True):
        return ()
    # The draws that no result needs are moved out of the way, as an unlisted draw stands for its namesake.
    spare = itertools.count(2 * _SPARE)
    idle = [w for w in problem.right.wires if isinstance(w.op, ops.Draw) and w not in pairs]
    pairs |= {w: _like(w, w.shape, next(spare)) for w in idle}
    return tuple(pairs.items())


def _independent(pairs: Mapping[Wire, Array]) -> bool:
    try:
        require_independent(list(pairs.items()))
    except ProofError:
        return False
    return True


def _serial(draw: Wire) -> int:
    assert isinstance(draw.op, ops.Draw)
    return draw.op.serial


def _like(draw: Wire, shape: Shape, serial: int) -> Array:
    assert isinstance(draw.op, ops.Draw)
    return Wire(dataclasses.replace(draw.op, type=ops.Type(shape, draw.dtype), serial=serial)).array


class _Tester:
    """Runs the graphs with all draws held at one value, but for those being tried."""

    def __init__(
        self, problem: Problem, point: Point, ours: list[Wire], theirs: list[Wire], deadline: Deadline
    ) -> None:
        self.graphs, self.deadline = (problem.left, problem.right), deadline
        self.ours, self.spare = ours, itertools.count(_SPARE)
        shapes = Run(point, deadline).shape
        # A mask of ones usually keeps everything. Where it marks what is dropped, it is mostly zeros.
        for likeliest in (False, True):
            self.points = [
                point.with_values({w: np.full(shapes(w.shape), _rest(w, likeliest)) for w in side})
                for side in (ours, theirs)
            ]
            if self.agrees({}):
                break
        self.runs = [Run(point, deadline) for point in self.points]

    def results(self, side: int, values: Mapping[Wire, Values]) -> Values:
        run = Run(self.points[side].with_values(values), self.deadline)
        return np.concatenate([x.ravel().astype(np.float64) for x in run.results(self.graphs[side].results)])

    def agrees(self, pairs: Mapping[Wire, Array], everything: bool = False) -> bool:
        """Tried several times, as two different matchings of a few coins often give the same."""
        sources = {w for w in walk(x.wire for x in pairs.values()) if isinstance(w.op, ops.Draw)}
        few = any(self.points[1].values[w].size < 200 for w in pairs)
        for seed in range(12 if few else 1):
            chance = Run(Point({}, self.points[0].sizes, seed), self.deadline)
            for w in sorted({*sources, *self.ours}, key=_serial):
                fair = np.random.default_rng([seed, _serial(w)]).random(chance.shape(w.shape)) < 0.5
                chance.values[w] = fair.astype(np.float64) if w.op.label == "bernoulli" else chance.value(w)
            varied = {w: chance.values[w] for w in self.ours if everything or w in sources}
            # Entries of a left draw that these pairs do not read may belong to another right draw.
            for x in pairs.values() if not everything and len(pairs) == 1 else ():
                if not x.wire.operands and x.wire in varied and not x.free:
                    kept = np.isin(_numbered(varied[x.wire]), read(x, _numbered(varied[x.wire])))
                    varied[x.wire] = np.where(kept, varied[x.wire], self.points[0].values[x.wire])
            try:
                left = self.results(0, varied)
                right = self.results(1, {w: chance.read(x) for w, x in pairs.items()})
            except Undefined:
                return False
            if not np.allclose(left, right, 1e-7, 1e-9, equal_nan=True):
                return False
        return True

    def by_partners(self, draw: Wire, sources: list[Wire]) -> Iterator[Array]:
        """The array that pairs entries which meet the same number, as a mask meets what it drops."""
        with contextlib.suppress(Undefined):
            target = self._partner(1, draw)
            met = {w: x for w in sources if (x := self._partner(0, w)) is not None}
            if target is None or not met or not target.size:
                return
            pool = np.concatenate([x.ravel() for x in met.values()])
            order, slack = np.argsort(pool), 1e-11 * np.abs(target)
            low, high = (np.searchsorted(pool[order], target + s * slack, side) for s, side in _SIDES)
            places = np.where(high - low == 1, order[np.minimum(low, len(pool) - 1)], -1)
            if (places >= 0).any() and (view := self._from_places(draw, list(met), places)):
                yield view

    def _partner(self, side: int, draw: Wire) -> Values | None:
        """The first array of the draw's size that is not made from the draw and is combined with it."""
        made = {draw}
        for wire in self.graphs[side].wires if not draw.free else ():
            if not made.isdisjoint(wire.inputs):
                own = next(x for x in wire.operands if x.wire in made)
                others = [x for x in wire.operands if x.wire not in made and build.value_of(x) is None]
                rest = self.points[side].values[draw]
                if not product(own.shape) == product(own.wire.shape) == rest.size or (
                    others and others[0].shape != own.shape
                ):
                    return None
                if others:
                    run, partner = self.runs[side], np.zeros(rest.size)
                    numbers = _numbered(partner).reshape(run.shape(own.wire.shape))
                    partner[read(own, numbers)] = run.results(others[:1])[0]
                    return partner.reshape(rest.shape)
                made.add(wire)
        return None

    def _from_places(self, draw: Wire, sources: list[Wire], places: Values) -> Array | None:
        """`places` count through the entries of all the sources, and are −1 where nothing is known."""
        starts = np.cumsum([0, *(self.points[0].values[w].size for w in sources)])
        owners = np.searchsorted(starts, places, "right") - 1
        return self._assembled(draw, sources, owners, np.where(places < 0, -1, places - starts[owners]))

    def probed(self, draw: Wire, sources: list[Wire]) -> Iterator[Array]:
        """The array that pairs entries which have the same effect on the results."""
        sizes = [self.points[0].values[w].size for w in sources]
        if not sources or draw.free or max(self.points[1].values[draw].size, sum(sizes)) > _MOST_PROBES:
            return
        with contextlib.suppress(Undefined):
            theirs = np.concatenate([self._effects(0, w).ravel() for w in sources])
            close = np.isclose(self._effects(1, draw)[..., None], theirs, 1e-9, 0)
            idle = np.isclose(self._effects(1, draw), self._total(1, {}), 1e-12, 0)
            places = np.where((close.sum(-1) == 1) & ~idle, close.argmax(-1), -1)
            if view := self._from_places(draw, sources, places):
                yield view

    def _assembled(self, draw: Wire, sources: list[Wire], owners: Values, places: Values) -> Array | None:
        """Views of the sources, joined. A block that has no effect gets a draw of its own."""
        present = np.unique(owners[owners >= 0])
        if not present.size:
            return _like(draw, owners.shape, next(self.spare))
        if present.size == 1 and (view := fit(sources[present[0]], places)):
            return view
        for k in range(owners.ndim):
            rows = np.moveaxis(owners, k, 0).reshape(owners.shape[k], -1).max(1)
            if (edges := np.flatnonzero(np.diff(rows)) + 1).size:
                blocks = zip(np.split(owners, edges, k), np.split(places, edges, k), strict=True)
                parts = [x for block in blocks if (x := self._assembled(draw, sources, *block))]
                return build.concat(parts, k) if len(parts) > edges.size else None
        return None

    def _total(self, side: int, values: Mapping[Wire, Values]) -> float:
        results = np.nan_to_num(self.results(side, values), posinf=0, neginf=0)
        return float(results @ np.random.default_rng(0).standard_normal(results.size))

    def _effects(self, side: int, draw: Wire) -> Values:
        base = self.points[side].values[draw]
        effects = np.zeros(base.shape)
        for entry in np.ndindex(base.shape):
            changed = base.copy()
            changed[entry] = changed[entry] == 0
            effects[entry] = self._total(side, {draw: changed})
        return effects


def _numbered(x: Values) -> Values:
    return np.arange(x.size).reshape(x.shape)


def _rest(draw: Wire, likeliest: bool) -> float:
    """A value at which a mask made from the draw keeps everything."""
    assert isinstance(draw.op, ops.Draw)
    if likeliest and draw.op.name == "bernoulli":
        return float(dict(draw.op.params)["p"] >= 0.5)
    return 0.999 if draw.op.name == "uniform" else 1.0
