"""Linear algebra on sparse rows, in rationals or in floats with a rank tolerance."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from hypergraph.deadline import Deadline
from hypergraph.evaluate import Values

Row: TypeAlias = dict[int, Any]
"""The non-zero coefficients of some unknowns, which are numbered from 1."""

_MOST_CELLS = 2e7
_MOST_FLOPS = 3e10


class TooLarge(Exception):
    """The work is beyond the budget of the arithmetic in use."""


class Budget:
    """Counts work, so that an answer does not depend on the speed of the machine."""

    def __init__(self, most: float, deadline: Deadline) -> None:
        self.left, self.deadline = most, deadline

    def spend(self, work: float) -> None:
        self.left -= work
        if self.left < 0:
            raise TooLarge
        self.deadline.check()


class Span:
    """The linear combinations of the rows that were added."""

    def add(self, rows: Iterable[Row]) -> None:
        raise NotImplementedError

    def holds(self, rows: Sequence[Row]) -> list[bool]:
        raise NotImplementedError

    def direction(self, row: Row) -> Row:
        """Values for the unknowns at which the whole span is zero and a row outside it is not."""
        raise NotImplementedError

    def combinations(self, sources: Sequence[Row], targets: Sequence[Row]) -> Values:
        """The matrix that makes the targets out of the sources, which must span them."""
        raise NotImplementedError

    @property
    def rank(self) -> int:
        raise NotImplementedError


class ExactSpan(Span):
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.pivots: dict[int, Row] = {}
        """In reduced echelon form. Negative numbers are tags that follow the rows, and are never pivots."""

    def add(self, rows: Iterable[Row]) -> None:
        for row in sorted(rows, key=len):
            rest = self._reduced(row)
            if pivot := min((k for k in rest if k > 0), default=0):
                rest = {k: Fraction(c) / rest[pivot] for k, c in rest.items()}
                self.budget.spend(len(self.pivots) / 50)
                for other in self.pivots.values():
                    if pivot in other:
                        self._subtract(other, other[pivot], rest)
                self.pivots[pivot] = rest

    def holds(self, rows: Sequence[Row]) -> list[bool]:
        seen = set().union(*self.pivots.values())
        return [row.keys() <= seen and not self._reduced(row) for row in rows]

    def direction(self, row: Row) -> Row:
        rest = self._reduced(row)
        free = max(rest, key=lambda k: abs(rest[k]))
        return {free: Fraction(1)} | {pivot: -other[free] for pivot, other in self.pivots.items() if free in other}

    def combinations(self, sources: Sequence[Row], targets: Sequence[Row]) -> Values:
        tagged = ExactSpan(self.budget)
        tagged.add(row | {-1 - k: 1} for k, row in enumerate(sources))
        matrix = np.zeros((len(targets), len(sources)))
        for i, row in enumerate(targets):
            for tag, c in tagged._reduced(row).items():
                matrix[i, -1 - tag] = -c
        return matrix

    @property
    def rank(self) -> int:
        return len(self.pivots)

    def _reduced(self, row: Row) -> Row:
        rest = dict(row)
        for pivot in row.keys() & self.pivots.keys():
            self._subtract(rest, rest[pivot], self.pivots[pivot])
        return rest

    def _subtract(self, row: Row, times: Any, other: Row) -> None:
        self.budget.spend(len(other) * (1 + times.denominator.bit_length() / 150))
        for k, c in other.items():
            if value := row.get(k, 0) - times * c:
                row[k] = value
            else:
                del row[k]


class FloatSpan(Span):
    """Rows are scaled to length one, and a singular value below `tolerance` times the largest counts as zero."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.known: set[int] = set()
        """Unknowns that are in the span by themselves. Leaving them out keeps the matrices small."""
        self.rows: list[Row] = []
        self.columns: dict[int, int] = {}
        self.basis: Values = np.zeros((0, 0))
        self.strengths: Values = np.zeros(0)

    def add(self, rows: Iterable[Row]) -> None:
        self.rows += [_unit(row) for row in rows if row]
        while True:
            rests = ({k: c for k, c in row.items() if k not in self.known} for row in self.rows)
            self.rows = [row for row in rests if row]
            alone = {k for row in self.rows if len(row) == 1 for k, c in row.items() if abs(c) > self.tolerance}
            if not alone:
                break
            self.known |= alone
        self.columns = _numbered(self.rows)
        _, strengths, basis = np.linalg.svd(_dense(self.rows, self.columns), full_matrices=False)
        strengths = strengths / strengths.max(initial=1)
        self.strengths, self.basis = strengths[strengths > self.tolerance], basis[strengths > self.tolerance]
        if self.columns and len(self.basis) == len(self.columns):
            self.known.update(self.columns)
            self.add([])

    def holds(self, rows: Sequence[Row]) -> list[bool]:
        return [self._outside(row)[1] for row in rows]

    def direction(self, row: Row) -> Row:
        return self._outside(row)[0]

    def _outside(self, row: Row) -> tuple[Row, bool]:
        rest = {k: c for k, c in _unit(row).items() if k not in self.known}
        foreign = {k: c for k, c in rest.items() if k not in self.columns}
        shared = [k for k in rest if k in self.columns]
        if not shared:
            return foreign, _length(foreign) <= self.tolerance
        vector = np.zeros(len(self.columns))
        vector[[self.columns[k] for k in shared]] = [rest[k] for k in shared]
        inside = self.basis @ vector
        left = vector - inside @ self.basis
        # The row would add a singular value of about its residue over the size of its coefficients.
        allowed = self.tolerance * min(1 + float(np.linalg.norm(inside / self.strengths)), 1000)
        holds = _length(foreign) <= self.tolerance and float(np.linalg.norm(left)) <= allowed
        return ({} if holds else foreign | dict(zip(self.columns, left.tolist(), strict=True))), holds

    def combinations(self, sources: Sequence[Row], targets: Sequence[Row]) -> Values:
        columns = _numbered(sources)
        a, b = _dense(sources, columns), _dense(targets, columns)
        lengths = np.maximum(np.linalg.norm(a, axis=1), 1e-300)
        return np.asarray(np.linalg.lstsq(a.T / lengths, b.T, rcond=self.tolerance)[0].T / lengths)

    @property
    def rank(self) -> int:
        return len(self.known) + len(self.basis)


def _length(row: Row) -> float:
    return float(np.linalg.norm(np.fromiter(row.values(), np.float64, len(row))))


def _unit(row: Row) -> Row:
    length = _length(row)
    return {k: c / length for k, c in row.items()}


def _numbered(rows: Iterable[Row]) -> dict[int, int]:
    return {k: column for column, k in enumerate(sorted(set().union(*rows)))}


def _dense(rows: Sequence[Row], columns: dict[int, int]) -> Values:
    cells = len(rows) * len(columns)
    if cells > _MOST_CELLS or cells * min(len(rows), len(columns)) > _MOST_FLOPS:
        raise TooLarge
    matrix = np.zeros((len(rows), len(columns)))
    for i, row in enumerate(rows):
        shared = [k for k in row if k in columns]
        matrix[i, [columns[k] for k in shared]] = [row[k] for k in shared]
    return matrix
