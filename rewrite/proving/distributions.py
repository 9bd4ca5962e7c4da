"""Telling two random graphs apart by a statistic of their results.

A pilot sample picks one bounded statistic. A fresh sample then tests it, by Hoeffding's inequality, so
the stated probability of error needs no assumption about the distributions.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hypergraph import ops
from hypergraph.deadline import Deadline
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph
from hypergraph.passes.batch import Unbatchable, batched
from hypergraph.wire import Array, Wire
from rewrite.proving.locating import describe, first_apart
from rewrite.proving.points import Point, Run, Undefined, is_defined
from rewrite.proving.problem import Problem
from rewrite.proving.rounding import trusted
from rewrite.proving.verdict import Counterexample

ERROR = 1e-12
"""The probability, over a whole search, of calling two equal distributions different."""

_TESTS = 64
_ENTRIES = 48
_SLACK = 1e-3
"""How far rounding may move a statistic."""


@dataclass(frozen=True)
class _Statistic:
    """The mean of a product of factors, each `tanh` or `cos` of a standardised entry. It lies in [−1, 1]."""

    factors: tuple[tuple[str, int], ...]
    centre: Values
    scale: Values

    def of(self, samples: Values) -> Values:
        z = _standard(samples, self.centre, self.scale)
        values: Values = np.prod([getattr(np, name)(z[:, k]) for name, k in self.factors], axis=0)
        return values


def refute_random(problem: Problem, deadline: Deadline, points: int) -> Counterexample | None:
    """Evidence that the results are distributed differently at one of some points."""
    sampler = problem.sampler
    sizes = sampler.sizes(3)
    batch = int(min(4096, 4e6 // max(1, problem.effort(sizes))))
    if batch < 2 or not problem.ordinary(sizes, deadline):
        return None
    sides = [_Samples(graph, batch, k, deadline) for k, graph in enumerate((problem.left, problem.right))]
    graphs = problem.left, problem.right
    shared = set(graphs[0].wires) & set(graphs[1].wires)
    for seed, recipe in enumerate(itertools.islice(sampler.recipes(), min(points, _TESTS))):
        point = sampler.draw(recipe, sizes, seed)
        try:
            finding = _compare(problem, sides, point)
        except Undefined:
            continue
        if finding:
            roots = [graph.results[finding["statistic"][0][1]].wire for graph in graphs]
            where = describe(graphs, first_apart(roots, lambda _, w: w in shared, lambda w: w))
            return problem.counterexample(point, where, deadline, **finding)
    return None


def _compare(problem: Problem, sides: Sequence[_Samples], point: Point) -> dict[str, Any] | None:
    pilots = [side.take(point, 2048) for side in sides]
    both = np.concatenate(pilots)
    finite = np.where(np.isfinite(both), both, 0)
    centre = finite.mean(0)
    # An entry that hardly varies must not have its rounding error magnified.
    scale = np.maximum(finite.std(0), 1e-5 * np.abs(finite).max(0) + 1e-7 * np.abs(finite).max(initial=0) + 1e-100)
    statistic, gap = _most_telling(pilots, centre, scale)
    if gap < 5 * math.sqrt(1 / len(both)):
        return None
    needed = 4 * math.log(2 * _TESTS / ERROR)
    count = min(math.ceil(needed / (gap / 2) ** 2), 64 * len(pilots[0]))
    samples = [statistic.of(side.take(point, count)) for side in sides]
    means = [float(x.mean()) for x in samples]
    if abs(means[0] - means[1]) <= math.sqrt(needed / min(map(len, samples))) + 2 * _SLACK:
        return None
    used = [k for _, k in statistic.factors]
    if any(np.any(side.errors(point)[used] > _SLACK / len(used) * scale[used]) for side in sides):
        return None
    factors = tuple((f, *sides[0].entry(point, k), float(centre[k]), float(scale[k])) for f, k in statistic.factors)
    spelled = (
        f"{f}(({problem.result_name(number)}{list(entry)} {-middle:+.6g}) / {width:.6g})"
        for f, number, entry, middle, width in factors
    )
    runs = min(map(len, samples))
    finding = (
        f"The mean of {' · '.join(spelled)} is {means[0]:.3f} on the left and {means[1]:.3f} on the right, over "
        f"{runs:,} runs each.\nBy Hoeffding's inequality, the chance that equal distributions are called different "
        f"is below {ERROR:g}."
    )
    return {"finding": finding, "statistic": factors, "runs": runs}


def _standard(samples: Values, centre: Values, scale: Values) -> Values:
    z: Values = np.clip((samples - centre) / scale, -1e3, 1e3)
    return z


def _most_telling(pilots: Sequence[Values], centre: Values, scale: Values) -> tuple[_Statistic, float]:
    """Among single entries and pairs of entries, the statistic whose means are furthest apart."""
    standard = [_standard(x, centre, scale) for x in pilots]
    count = standard[0].shape[1]
    features = [np.concatenate([np.tanh(z), np.cos(z)], 1) for z in standard]
    singles = np.abs(features[0].mean(0) - features[1].mean(0))
    # Entries that share a draw lie next to each other or a whole axis apart, so neighbours and strides are kept.
    generator = np.random.default_rng(count)
    kept = np.unique([*range(min(count, _ENTRIES)), *generator.integers(count, size=8 * _ENTRIES)])
    kept = np.concatenate([kept, kept + count])
    a, b = (x[:, kept].T @ x[:, kept] / len(x) for x in features)
    pairs = np.abs(a - b)
    chosen = [int(singles.argmax())]
    if pairs.max() > singles.max():
        chosen = [int(kept[k]) for k in np.unravel_index(pairs.argmax(), pairs.shape)]
    factors = tuple((("tanh", "cos")[k // count], k % count) for k in chosen)
    return _Statistic(factors, centre, scale), float(max(pairs.max(), singles.max()))


class _Samples:
    """Independent runs of one graph, each a row of all its results. No seed is used twice."""

    def __init__(self, graph: Hypergraph, batch: int, side: int, deadline: Deadline) -> None:
        self.graph, self.deadline = graph, deadline
        self.batched = _batched(graph, batch)
        self.seeds: Iterator[int] = itertools.count(1000 + side, 2)

    def take(self, point: Point, count: int) -> Values:
        rows: list[Values] = []
        # Without a batch axis each run is slow, so fewer are made.
        while sum(map(len, rows)) < (count if self.batched else min(count, 256 if count == 2048 else 4096)):
            run = Run(dataclasses.replace(point, seed=next(self.seeds)), self.deadline)
            rows.append(self._rows(run.results(self.batched or self.graph.results)))
        if not is_defined(rows) or not rows[0].size:
            raise Undefined("a result is not a number")
        return np.concatenate(rows)

    def errors(self, point: Point) -> Values:
        """A bound on the rounding error of each entry, over one batch."""
        bounded = trusted(self.batched or self.graph.results, point, self.deadline)
        worst: Values = self._rows([np.broadcast_to(error, x.shape) for x, error in bounded]).max(0)
        return worst

    def entry(self, point: Point, column: int) -> tuple[int, tuple[int, ...]]:
        """Which entry of which result a column holds."""
        shapes = [Run(point, self.deadline).shape(x.shape) for x in self.graph.results]
        number = 0
        while column >= math.prod(shapes[number]):
            column, number = column - math.prod(shapes[number]), number + 1
        return number, tuple(map(int, np.unravel_index(column, shapes[number])))

    def _rows(self, results: Sequence[Values]) -> Values:
        return np.concatenate([x.reshape(len(x) if self.batched else 1, -1).real for x in results], 1).astype(
            np.float64
        )


def _batched(graph: Hypergraph, count: int) -> list[Array] | None:
    """The results with a new first axis along which the draws are independent, if every edge broadcasts."""
    draws = {w: op for w in graph.wires if isinstance(op := w.op, ops.Draw)}
    wide = {w: Wire(dataclasses.replace(op, type=w.array.insert(0, count).type)).array for w, op in draws.items()}
    with contextlib.suppress(Unbatchable):
        return (
            None if any(w.op.is_random and w not in draws for w in graph.wires) else batched(graph.results, count, wide)
        )
    return None
