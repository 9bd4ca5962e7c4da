"""The search for two inputs that one part confuses and another tells apart.

Values that agree in floats may still differ, so each kind of pair has its own reason for being confused.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire
from rewrite.comparing.deducing import Deducer
from rewrite.comparing.finite_sets import FiniteSet
from rewrite.comparing.graphs import cone, dims
from rewrite.comparing.newton import jacobian, solve
from rewrite.comparing.spans import Row
from rewrite.comparing.states import Pair, Part, States
from rewrite.proving.points import Point, Run, Undefined

_SCALES = (1, 3, 1, 10, 3, 0.3)
_MOST_UNKNOWNS = 256
"""Newton's method is tried on no more real inputs than this."""


class Search:
    def __init__(self, deducer: Deducer) -> None:
        self.deducer, self.states = deducer, deducer.states
        self.notes: dict[str, None] = {}
        self._branches: dict[tuple[int, int], Deducer | None] = {}

    def pairs(self, a: Part, other: Part) -> Iterator[Pair]:
        """The cheapest kinds first."""
        yield from self.along_kernel(a, other)
        yield from self._by_symmetry(a, other)
        yield from self._within_branch(a, other)
        yield from self._by_newton(a, other)

    def along_kernel(self, a: Part, other: Part) -> Iterator[Pair]:
        """Along a direction that no linear function inside the part sees."""
        deducer, states = self.deducer, self.states
        affine = deducer.is_affine(a) and deducer.is_affine(other) and states.real.all()
        for direction in deducer.unseen(a, self._rows(other), 4):
            if affine:
                moved = states.values(other.side, np.stack([0 * direction, direction]))[:, other.places]
                distance = float(np.linalg.norm(np.nan_to_num(moved[1] - moved[0], posinf=0, neginf=0)))
                yield Pair(np.zeros_like(direction), direction, distance, endless=True)
                continue
            for seed, length in enumerate((1, -4, 30)):
                yield from self._pair(a, other, self._base(seed), self._base(seed) + length * direction)

    def _rows(self, other: Part) -> list[Row]:
        """Linear functions that the other part may well see."""
        if (rows := self.deducer.reads(other)) is not None:
            return rows
        draws = np.random.default_rng(0).integers(1, 100, (4, len(self.states.real)))
        return [dict(enumerate(row.tolist(), 1)) for row in draws]

    def _base(self, seed: int) -> Values:
        """A point in short binary fractions. Each one after the first few is positive, as logarithms need."""
        point = self.states.sample(seed, _SCALES[seed % len(_SCALES)])
        point = np.where(self.states.real, np.floor(point * 64) / 64 + 1 / 128, point)
        return np.abs(point) + self.states.real if seed == 2 else point

    def _pair(self, a: Part, other: Part, first: Values, second: Values) -> Iterator[Pair]:
        defined = not np.isnan(self.states.values(a.side, np.stack([first, second]))).any()
        if defined and (distance := self.states.distance(other, first, second)):
            yield Pair(first, second, distance)

    @functools.cached_property
    def _pool(self) -> FiniteSet:
        points = np.stack([point for seed in (0, 2) for point in _relatives(self.states, self._base(seed), seed)])
        return FiniteSet(self.states, points[: max(2, int(2e7 / (self.states.effort + points.shape[1])))])

    def _by_symmetry(self, a: Part, other: Part) -> Iterator[Pair]:
        """Among related points, where exact evaluation gives the same forms."""
        for i, j in self._pool.suspects(a, other)[:6]:
            if self._pool.same(a, i, j):
                yield from self._pair(a, other, self._pool.points[i], self._pool.points[j])

    def _within_branch(self, a: Part, other: Part) -> Iterator[Pair]:
        """Along a kernel of the branch that each kink and each step takes at one point, as far as they all stay."""
        states = self.states
        for seed in range(len(_SCALES)):
            start = self._base(seed)
            if (a.side, seed) not in self._branches:
                branch = _branch(states, a.side, start)
                fresh = branch is not None and branch != states.sides[a.side]
                local = dataclasses.replace(states, sides=(branch or (),))
                self._branches[a.side, seed] = Deducer(local, *self.deducer.tolerances[:1]) if fresh else None
            if (deducer := self._branches[a.side, seed]) is None:
                continue
            for direction, length in itertools.product(
                deducer.unseen(a._replace(side=0), self._rows(other), 3), (1, -1, 2**-4, -(2**-4), 2**-9, 2**-14)
            ):
                end = start + length * direction / np.abs(direction).max()
                steady = not np.isnan(states.bounded(a.side, np.stack([start, end]))[1]).any()
                if steady and _branch(states, a.side, end) == deducer.states.sides[0]:
                    for pair in self._pair(a, other, start, end):
                        self.notes |= dict.fromkeys(deducer.notes)
                        yield pair

    def _by_newton(self, a: Part, other: Part) -> Iterator[Pair]:
        """Where the part's slopes span all its directions, a near miss has an exact solution beside it."""
        states, rank = self.states, self.deducer.rank(a)
        unknowns = int(states.real.sum())
        if not rank or not rank <= unknowns <= _MOST_UNKNOWNS or unknowns * states.effort > 2e7:
            return
        for first, goal, start in self._starts(a, rank):
            second, miss = solve(states, a, goal, start, 30)
            if miss > 1e-9 or np.abs(second - first).max() < 1e-2:
                continue
            error = miss + np.linalg.norm(states.bounded(a.side, np.stack([first, second]))[1][:, a.places])
            least = np.linalg.svd(jacobian(states, a, second), compute_uv=False)[rank - 1]
            if least > 1e-4 and error < 1e-6 * least:
                for pair in self._pair(a, other, first, second):
                    if pair.distance > 1e-3 * np.linalg.norm(jacobian(states, other, second)) + 1e-6:
                        self.notes["Newton's method found the witness, within 1e-6 of an exact one"] = None
                        yield pair

    def _starts(self, a: Part, rank: int) -> Iterator[tuple[Values, Values, Values]]:
        """A point, the part's value there, and another point from which to look for that value."""
        states, generator = self.states, np.random.default_rng(0)
        along = np.eye(len(states.real))[states.real]
        lengths = np.linspace(-8, 8, 129)
        for seed, first in enumerate((self._base(0), self._base(2), -self._base(0), self._base(5), self._base(1))):
            goal = states.values(a.side, first[None])[0, a.places]
            left, strengths, right = np.linalg.svd(jacobian(states, a, first))
            if np.isnan(goal).any() or not strengths[rank - 1] > 1e-6:
                continue
            if spare := len(along) - rank:
                yield first, goal, first + generator.standard_normal(spare) @ right[rank:] @ along / np.sqrt(spare)
            for entry in generator.permutation(len(left))[:3]:
                # Along this line only one entry moves at first. Beyond a fold it comes back to its value.
                push = (left[entry, :rank] / strengths[:rank]) @ right[:rank] @ along
                line = first + lengths[:, None] * push / max(np.abs(push).max(), 1e-300)
                offsets = np.sign(states.values(a.side, line)[:, a.places[entry]] - goal[entry])
                yield from ((first, goal, line[k]) for k in np.flatnonzero(offsets[:-1] * offsets[1:] < 0)[:2])
            yield first, goal, np.where(states.real, states.sample(10 + seed, 2), first)


def _relatives(states: States, point: Values, seed: int) -> Iterator[Values]:
    """A point, and what the usual symmetries make of it."""
    real, other = states.real, states.sample(seed + 10)
    yield point
    for image in (-point, 2 * point, point + 1, 0 * point, *(k * np.abs(point) + k for k in (-8, -16, 8, 16))):
        yield np.where(real, image, point)
    leaves = states.leaves(point)
    for k in range(max(x.ndim for x in leaves.values())):
        for rearranged in (np.flip, functools.partial(np.roll, shift=1), _swap):
            yield np.concatenate([np.ravel(rearranged(x, axis=k) if k < x.ndim else x) for x in leaves.values()])
    if len({w.type for w in leaves}) == 1:
        yield np.roll(point, len(point) // len(leaves))
    for k in np.unique(np.linspace(0, len(point) - 1, 12).astype(int)):
        alone = np.arange(len(point)) == k
        yield np.where(alone, -point if real[k] else other, point)
        yield np.where(alone, point + 1 if real[k] else point == 0, point)
        yield np.where(alone | ~real, point, 0)


def _swap(x: Values, axis: int) -> Values:
    """The last two positions change places."""
    order = [*range(x.shape[axis])]
    return np.take(x, order[:-2] + order[-2:][::-1], axis)


def _branch(states: States, side: int, point: Values) -> tuple[Array, ...] | None:
    """A state with each choice fixed as it is made at a point, or None if it is undefined there."""
    run, arrays = Run(Point(states.leaves(point)), states.deadline), states.sides[side]
    varying = downstream(cone(arrays), states.inputs)

    def table(values: Values, dtype: str) -> Array:
        return Wire(ops.Table.of(values, dtype)).array

    def fixed(wire: Wire, xs: list[Array]) -> Array | None:
        op = wire.op
        if wire not in varying:
            return None
        is_step = op.jumps and not (isinstance(op, ops.Map) and any(op.function.derivative))
        if is_step or not is_float(wire.dtype):
            return table(run.results([wire.array])[0], wire.dtype)
        if op in (ops.Map("relu"), ops.Map("abs")):
            positive = table(run.results(wire.operands)[0] > 0, "bool")
            return b.where(positive, xs[0], b.neg(xs[0]) if op.label == "abs" else 0)
        if not op.extreme:
            return None
        values, choose = run.results(wire.operands), np.argmax if op.extreme > 0 else np.argmin
        if op.reduces:
            rows = values[0].reshape(*dims(wire), -1)
            return b.gather(xs[0].reshape(rows.shape), [table(choose(rows, -1), "int64")])
        chosen, result = choose(values, 0), xs[0]
        for k, x in enumerate(xs[1:], 1):
            result = b.where(table(chosen == k, "bool"), x, result)
        return result

    try:
        return Hypergraph((), arrays).rebuild(fixed).outputs
    except Undefined:
        return None
