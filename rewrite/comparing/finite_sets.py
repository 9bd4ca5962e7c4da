"""Which inputs of a finite set a part confuses. Floats can tell two values apart, but only exact forms join them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from rewrite.capturing.signature import take_apart
from rewrite.comparing.affine import Affine, Algebra, Entry, Inexact, Unsupported
from rewrite.comparing.deducing import EXACT_WORK
from rewrite.comparing.spans import Budget, ExactSpan, Row, TooLarge
from rewrite.comparing.states import Pair, Part, States, gaps
from rewrite.comparing.symbolic import SymbolicRun, numbers
from rewrite.proving.points import to_numpy

MOST_INPUTS = 4096


class FiniteSet:
    """With a `tolerance`, values count as the same if they are that close, relative to the largest."""

    def __init__(self, states: States, points: Values, tolerance: float | None = None) -> None:
        self.states, self.points, self.tolerance = states, points, tolerance
        self._budget = Budget(0, states.deadline)
        self._algebra = Algebra(self._budget, exact=True, symbolic=True)
        self._forms: dict[tuple[int, int], list[Entry] | None] = {}
        self._values: dict[int, Values] = {}
        self._errors: dict[int, Values] = {}

    def values(self, a: Part) -> Values:
        if a.side not in self._values:
            self._values[a.side] = self.states.values(a.side, self.points)
        return self._values[a.side][:, a.places]

    def distances(self, a: Part) -> Values:
        return self._pairwise(self.values(a), lambda gap, _: np.linalg.norm(gap, axis=1))

    def suspects(self, a: Part, other: Part) -> list[tuple[int, int]]:
        """Pairs at which a part seems the same in floats and another does not."""
        sizes = [np.linalg.norm(np.nan_to_num(self.values(x), posinf=0, neginf=0), axis=1) for x in (a, other)]
        near, far = self.distances(a), self.distances(other)
        found = np.triu((near <= 1e-10 * (1 + sizes[0][:, None])) & (far > 1e-7 * sizes[1][:, None]), 1)
        return [(int(i), int(j)) for i, j in np.argwhere(found)]

    def same(self, a: Part, i: int, j: int) -> bool:
        return (first := self._key(a, i)) is not None and first == self._key(a, j)

    def relation(self, a: Part) -> tuple[Values, Values]:
        """For each two inputs, whether the part certainly confuses them, and whether it may."""
        values = self.values(a)
        if undefined := np.flatnonzero(np.isnan(values).any(1)).tolist():
            raise RewriteError(f"{a.name} is undefined at inputs[{undefined[0]}]. Leave that input out.")
        if self.tolerance:
            scale = np.abs(values[np.isfinite(values)]).max(initial=0)
            close = self._pairwise(values, lambda gap, _: (gap <= (self.tolerance or 0) * scale).all(1))
            return close, close
        if a.side not in self._errors:
            self._errors[a.side] = self.states.bounded(a.side, self.points)[1]
        errors = self._errors[a.side][:, a.places]
        close = self._pairwise(values, lambda gap, i: ~(gap > errors + errors[i]).any(1))
        labels, rational = -1 - np.arange(len(values)), np.zeros(len(values), bool)
        classes: dict[Any, int] = {}
        for i in np.flatnonzero(close.sum(1) > 1).tolist():
            key = self._key(a, i)
            labels[i] = classes.setdefault(self.points[i].tobytes() if key is None else key, len(classes))
            rational[i] = key is not None and not any(isinstance(x, Affine) for x in key)
        same = labels[:, None] == labels
        return same, same | (close & ~np.outer(rational, rational))

    def determines(self, a: Part, other: Part) -> bool | Pair | None:
        (same, may), (other_same, other_may) = self.relation(a), self.relation(other)
        if (apart := same & ~other_may).any():
            distances = np.where(apart, self.distances(other), -1)
            i, j = np.unravel_index(distances.argmax(), distances.shape)
            return Pair(self.points[i], self.points[j], float(distances[i, j]))
        return None if (may & ~other_same).any() else True

    def line(self, a: Part, other: Part, rank: int | None = None) -> tuple[Values, Values, Values]:
        """The least-squares matrix and offset from one part to another, with what they give at each input."""
        x, y = (np.nan_to_num(self.values(part), posinf=0, neginf=0) for part in (a, other))
        scales = np.maximum(np.abs(x).max(0), 1e-300)
        left, strengths, right = np.linalg.svd((x - x.mean(0)) / scales, full_matrices=False)
        rank = int((strengths > (self.tolerance or 1e-12) * len(x) ** 0.5).sum()) if rank is None else rank
        matrix = ((y - y.mean(0)).T @ left[:, :rank] / strengths[:rank]) @ right[:rank] / scales
        matrix[np.abs(matrix) * scales < 1e-14 * np.abs(y).max(0)[:, None]] = 0
        offset = y.mean(0) - matrix @ x.mean(0)
        return matrix, offset, x @ matrix.T + offset

    def misfits(self, a: Part, other: Part, rank: int) -> bool:
        """Whether certainly no affine map turns a part, which lies in `rank` dimensions, into another."""
        (x, x_errors), (y, y_errors) = (
            [values[:, part.places] for values in self.states.bounded(part.side, self.points)] for part in (a, other)
        )
        if rank > min(x.shape) or not all(np.isfinite(values).all() for values in (x, x_errors, y, y_errors)):
            return False
        scales = np.maximum(np.abs(x).max(0), 1e-300)
        least = np.linalg.svd((x - x.mean(0)) / scales, compute_uv=False)[rank - 1] if rank else np.inf
        noise = np.linalg.norm(x_errors / scales) + 1e-14 * x.size**0.5
        if not least > 100 * noise:
            return False
        allowed = np.linalg.norm(y_errors) + np.linalg.norm(y) * (noise / least + 1e-12)
        return bool(np.linalg.norm(self.line(a, other, rank)[2] - y) > 10 * allowed)

    def fits(self, a: Part, other: Part) -> bool | None:
        """Whether an affine map turns one part into another at every input."""
        y = self.values(other)
        if self.tolerance:
            return bool(np.abs(self.line(a, other)[2] - y).max() <= self.tolerance * np.abs(y).max())
        keys = [[self._key(part, i) for i in range(len(y))] for part in (a, other)]
        if None in keys[0] or None in keys[1]:
            return False if self.misfits(a, other, len(a.places)) else None
        # A column holds one entry at every input, with a coefficient for each irrational atom.
        places: dict[tuple[int, int], int] = {}
        sources, targets = (
            [_column(column, places) for column in zip(*side, strict=True)]
            for side in ([(1, *(k or ())) for k in keys[0]], keys[1])
        )
        if any(abs(c) == np.inf for column in (*sources, *targets) for c in column.values()):
            return None
        span = ExactSpan(Budget(4 * EXACT_WORK, self.states.deadline))
        try:
            span.add(sources)
            if all(span.holds(targets)) or not any(atom for _, atom in places):
                return all(span.holds(targets))
        except TooLarge:
            return False if self.misfits(a, other, len(a.places)) else None
        if span.rank >= len(y):
            return True if self._interpolates(a) else None
        return False if self.misfits(a, other, span.rank - 1) else None

    def _interpolates(self, a: Part) -> bool:
        """Whether the part's values are certainly affinely independent, so that every target is affine in them."""
        x, errors = (values[:, a.places] for values in self.states.bounded(a.side, self.points))
        least = np.linalg.svd(np.column_stack([np.ones(len(x)), np.nan_to_num(x)]), compute_uv=False)[-1]
        return bool(least > 100 * (np.linalg.norm(errors) + 1e-14 * np.linalg.norm(x)))

    def table(self, a: Part, results: Values) -> Callable[[Values], Values]:
        """The function from the part's value at each input to that input's result."""
        known = self.values(a)

        def look_up(rows: Values) -> Values:
            misses = np.stack([np.linalg.norm(gaps(known, row), axis=1) for row in rows])
            if not (misses.min(1) <= 1e-3 * (1e-3 + np.abs(known[np.isfinite(known)]).max(initial=0))).all():
                raise RewriteError(f"{a.name} takes this value at none of the given inputs")
            return np.asarray(results[misses.argmin(1)])

        return look_up

    def _pairwise(self, values: Values, measure: Callable[[Values, int], Values]) -> Values:
        rows = []
        for i, row in enumerate(values):
            self.states.deadline.check()
            rows.append(measure(gaps(values, row), i))
        return np.stack(rows)

    def _key(self, a: Part, i: int) -> tuple[Entry, ...] | None:
        if (a.side, i) not in self._forms:
            self._budget.left = 2 * EXACT_WORK
            try:
                entries = SymbolicRun(self._algebra, numbers(self._algebra, self.states.leaves(self.points[i])))
                self._forms[a.side, i] = entries.flat(self.states.sides[a.side])
            except TooLarge:
                self._forms |= {(a.side, k): None for k in range(len(self.points))}
            except (Unsupported, Inexact, OverflowError):
                self._forms[a.side, i] = None
        forms = self._forms[a.side, i]
        return None if forms is None else tuple(forms[k] for k in a.places)


def _column(entries: Sequence[Entry], places: dict[tuple[int, int], int]) -> Row:
    terms = (
        ((i, k), c) for i, x in enumerate(entries) for k, c in (x.terms if isinstance(x, Affine) else {0: x}).items()
    )
    return {places.setdefault(place, len(places) + 1): c for place, c in terms if c}


def listed_inputs(inputs: Any) -> list[tuple[Any, ...]]:
    """A finite set as a list of argument tuples. It may be given as tensors, or as one tensor of them all."""
    try:
        items = list(itertools.islice(inputs, MOST_INPUTS + 1))
    except TypeError:
        raise RewriteError(f"inputs= takes a list of argument tuples, not {inputs!r:.60}") from None
    if not 0 < len(items) <= MOST_INPUTS:
        raise RewriteError(f"inputs= takes from 1 to {MOST_INPUTS} inputs")
    return [tuple(item) if isinstance(item, tuple | list) else (item,) for item in items]


def points_of(states: States, inputs: list[tuple[Any, ...]], kwargs: Any) -> Values:
    """Each input gives the positional arguments. The keywords stay as in the example."""
    points = []
    for number, args in enumerate(inputs):
        tensors: list[Tensor] = []
        take_apart((args, dict(kwargs or {})), tensors)
        shapes = [tuple(x.shape) for x in tensors]
        if shapes != list(states.whole) or any(x.is_meta or x.is_complex() for x in tensors):
            given, wanted = (", ".join(map(str, map(list, x))) or "no tensor" for x in (shapes, states.whole))
            raise RewriteError(f"inputs[{number}] holds {given}, but the model takes real tensors of shapes {wanted}")
        point = np.concatenate([to_numpy(x.to(torch.float64)).ravel() for x in tensors])
        if not np.isfinite(point).all() or (point[~states.real] % 1).any():
            raise RewriteError(f"inputs[{number}] must be finite, and whole where the model takes integers")
        points.append(point)
    return np.stack(points)
