"""The one question behind shadows, marks and readouts: whether one part of a state determines another."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from rewrite.comparing.deducing import Deducer
from rewrite.comparing.finite_sets import FiniteSet
from rewrite.comparing.newton import solve
from rewrite.comparing.states import Pair, Part, States
from rewrite.comparing.witnesses import Search

_MOST_SEARCHES = 24
"""After this many searches for a witness have come to nothing, only kernels are tried."""


class Decider:
    """Over all inputs, or over a finite set of `points`. It `refutes` unless some inputs may never occur."""

    def __init__(self, states: States, points: Values | None, tolerance: float | None, refutes: bool = True) -> None:
        self.states, self.refutes = states, refutes
        self.deducer = Deducer(states, tolerance)
        self.search = Search(self.deducer)
        self.finite = None if points is None else FiniteSet(states, points, tolerance)
        self._fruitless = 0

    @property
    def notes(self) -> tuple[str, ...]:
        notes = [*self.deducer.notes, *self.search.notes]
        if self.finite:
            notes.append(f"only the {len(self.finite.points)} given inputs count")
            if tolerance := self.finite.tolerance:
                notes.append(f"values count as the same within {tolerance:g} of the largest")
        return tuple(dict.fromkeys((*self.states.notes, *notes)))

    @property
    def doubt(self) -> str:
        """Why a question was left open."""
        if self.finite:
            return (
                "some values agree in floats but were not shown equal; tolerance= lets close values count as the same"
            )
        return self.deducer.failure or "no translation and no witness was found; inputs= decides it on a finite set"

    def proves(self, a: Part, b: Part) -> bool:
        """As `determines`, with no search for a witness."""
        return self.determines(a, b) is True if self.finite else self.deducer.determines(a, b)

    def determines(self, a: Part, b: Part) -> bool | Pair | None:
        """True if `b` is a function of `a`, a pair that shows that it is not, or None."""
        if self.finite:
            found = self.finite.determines(a, b)
            return (self.deducer.determines(a, b) or None) if found is None else found
        if self.deducer.determines(a, b):
            return True
        if not self.refutes:
            return None
        search = self.search.pairs if self._fruitless < _MOST_SEARCHES else self.search.along_kernel
        pair = next(search(a, b), None)
        self._fruitless += pair is None
        return pair

    def function(self, a: Part, b: Part) -> Callable[[Values], Values]:
        """`b` from `a`, which determines it, row by row: by finding an input at which `a` has that value."""
        if self.finite:
            return self.finite.table(a, self.finite.values(b))
        states = self.states.unhurried()

        def one(goal: Values) -> Values:
            size = np.linalg.norm(goal[np.isfinite(goal)])
            for seed in range(4):
                start = states.sample(seed, 0.1)
                point, miss = solve(states, a, goal, np.abs(start) + states.real * (seed % 2), 100)
                if miss <= 1e-5 * size + 1e-12:
                    return np.asarray(states.values(b.side, point[None])[0, b.places])
            raise RewriteError(f"no input was found at which {a.name} takes this value")

        return lambda rows: np.stack([one(row) for row in rows])
