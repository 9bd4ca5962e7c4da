"""What can be worked out from a part of a state: linear algebra on its forms, closed under the atoms' rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from hypergraph import ops
from hypergraph.evaluate import Values
from hypergraph.signs import ANY
from rewrite.comparing.affine import Affine, Algebra, Entry, Inexact, Rule, Unsupported, constant_of, row_of
from rewrite.comparing.spans import Budget, ExactSpan, FloatSpan, Row, Span, TooLarge
from rewrite.comparing.states import Part, States
from rewrite.comparing.symbolic import SymbolicRun, unknowns

T = TypeVar("T")

EXACT_WORK, FLOAT_WORK = 4e5, 6e6
"""The budgets of one question, in operations on coefficients."""
TIGHT, LOOSE = 1e-11, 1e-6
"""Rank tolerances: for the rounding of float64 arithmetic, and for that of float32 weights."""
_MOST_CELLS = 2e7
_PARTIAL = {"log1p", "pow", *(name for name, function in ops.POINTWISE.items() if function.domain != ANY)}


class Deducer:
    """Works in rationals while that is possible and cheap, and then in floats. `None` is "could not tell"."""

    def __init__(self, states: States, tolerance: float | None = None) -> None:
        self.states = states
        self.tolerances: Sequence[float] = [tolerance] if tolerance else []
        """None, while the arithmetic is exact."""
        self.used = 0.0
        """The largest tolerance that an answer has needed."""
        self.undone: dict[str, None] = {}
        """The injective functions that answers have passed back through."""
        self.failure = ""
        self._start()

    def _start(self) -> None:
        self._budget = Budget(FLOAT_WORK if self.tolerances else EXACT_WORK, self.states.deadline)
        self._algebra = Algebra(self._budget, exact=not self.tolerances)
        self._entries: SymbolicRun | None = None
        self._sides: dict[int, list[Entry] | Exception] = {}

    @property
    def notes(self) -> list[str]:
        notes = [f"ranks were decided in float64, with a relative tolerance of {self.used:g}"] if self.used else []
        if any(atom.name in _PARTIAL for atom in self._algebra.atoms):
            notes.append("only inputs at which the states are defined and finite count")
        return notes

    def determines(self, a: Part, b: Part) -> bool:
        """Whether `b` is shown to be a function of `a`."""
        return bool(self._first(lambda span: self._closure(span, a, b)))

    def affine_map(self, a: Part, b: Part) -> tuple[Values, Values] | None:
        """A matrix and an offset that turn `a` into `b`."""

        def solve(span: Span) -> tuple[Values, Values] | None:
            sources, targets = self._of(a), self._of(b)
            span.add(map(row_of, sources))
            if not all(span.holds([*map(row_of, targets)])) or len(sources) * len(targets) > _MOST_CELLS:
                return None
            matrix = span.combinations([*map(row_of, sources)], [*map(row_of, targets)])
            before, after = (np.array([float(constant_of(x)) for x in xs]) for xs in (sources, targets))
            return matrix + 0.0, after - matrix @ np.where(np.isfinite(before), before, 0)

        return self._first(solve)

    def is_affine(self, a: Part) -> bool:
        inputs = len(self.states.real)
        return bool(self._first(lambda _: all(max(row_of(x), default=0) <= inputs for x in self._of(a)), note=False))

    def rank(self, a: Part) -> int | None:
        """The dimension of an affine space in which the part lies."""

        def measure(span: Span) -> tuple[int]:
            span.add(map(row_of, self._of(a)))
            return (span.rank,)

        return found[0] if (found := self._first(measure, note=False)) else None

    def reads(self, a: Part) -> list[Row] | None:
        """Linear functions of the inputs, through which alone the part sees them."""

        def rows(_: Span) -> tuple[list[Row]]:
            entries, inputs = self._of(a), len(self.states.real)
            seen = [*entries, *(x for k in self._cone(entries, set()) for x in self._algebra.atoms[k].arguments)]
            return ([row for x in seen if (row := {k: c for k, c in row_of(x).items() if k <= inputs})],)

        return found[0] if (found := self._first(rows, note=False)) else None

    def unseen(self, a: Part, rows: Sequence[Row], most: int) -> list[Values]:
        """Directions among the real inputs along which the part cannot change, and some of these rows do."""
        if (found := self.reads(a)) is None:
            return []
        reads = found

        def directions(span: Span) -> list[Values]:
            own, others = ([{k: self._algebra.number(c) for k, c in row.items()} for row in x] for x in (reads, rows))
            span.add([*own, *({int(k) + 1: 1} for k in np.flatnonzero(~self.states.real))])
            outside = [row for row, held in zip(others, span.holds(others), strict=True) if not held]
            return [self._vector(span.direction(row)) for row in outside[:: max(1, len(outside) // most)][:most]]

        # What an exact kernel holds, a looser one holds too, and the loosest is what a "different" must clear.
        return self._first(directions, tolerances=slice(-1, None)) or []

    def _vector(self, direction: Row) -> Values:
        """In small integers if there are such, and otherwise with entries up to one."""
        scale = 1 / max(map(abs, direction.values()))
        if not self.tolerances:
            whole = functools.reduce(lambda n, c: n * (n * c).denominator, direction.values(), 1)
            scale = whole if whole / scale <= 1000 else scale
        vector = np.zeros(len(self.states.real))
        vector[[k - 1 for k in direction]] = [float(c * scale) for c in direction.values()]
        return vector

    def _first(self, question: Callable[[Span], T], note: bool = True, tolerances: slice = slice(None)) -> T | None:
        """The first true answer, in ever looser arithmetic."""
        exact = not self.tolerances
        try:
            answer = None
            for tolerance in self.tolerances[tolerances] or [0.0]:
                self._budget.left = EXACT_WORK if exact else FLOAT_WORK
                if answer := question(ExactSpan(self._budget) if exact else FloatSpan(tolerance)):
                    self.used = max(self.used, tolerance) if note else self.used
                    break
            return answer
        except (TooLarge, Inexact, OverflowError) as error:
            if not exact:
                self.failure = "the states are too large to write out entry by entry; a smaller example may help"
                return None
            tables = [w.op.data for w in self.states.wires if isinstance(w.op, ops.Table) and w.op.data is not None]
            rounded = isinstance(error, TooLarge) and any((x.astype(np.float32) == x).all() for x in tables)
            self.tolerances = [TIGHT, LOOSE] if rounded else [TIGHT]
            self._start()
        except Unsupported as error:
            self.failure = str(error)
            return None
        return self._first(question, note, tolerances)

    def _of(self, part: Part) -> list[Entry]:
        if part.side not in self._sides:
            left, self._budget.left = self._budget.left, FLOAT_WORK if self.tolerances else EXACT_WORK
            try:
                self._entries = self._entries or SymbolicRun(self._algebra, unknowns(self._algebra, self.states.inputs))
                self._sides[part.side] = self._entries.flat(self.states.sides[part.side])
            except (TooLarge, Unsupported) as error:
                self._sides[part.side] = error
            self._budget.left = left
        if isinstance(entries := self._sides[part.side], Exception):
            raise entries
        return [entries[k] for k in part.places]

    def _cone(self, entries: Iterable[Entry], met: set[int]) -> list[int]:
        """The atoms that some entries are made from, other than those already `met`, which they then join."""
        found: list[int] = []
        while new := set().union(*map(row_of, entries)) - met:
            met |= new
            found += new
            entries = [x for k in new for x in self._algebra.atoms[k].arguments]
        return sorted(found)

    def _closure(self, span: Span, a: Part, b: Part) -> bool:
        given, wanted, algebra = self._of(a), self._of(b), self._algebra
        rules: list[Rule] = []
        met: set[int] = set()

        def learn(entries: Sequence[Entry]) -> None:
            span.add(map(row_of, entries))
            rules.extend(rule for k in self._cone(entries, met) for rule in algebra.rules.get(k, ()))

        learn(given)
        made = (k for k in self._cone([*given, *wanted], set()) if algebra.atoms[k].name != "input")
        rules += [Rule(algebra.atoms[k].arguments, (Affine({k: 1}),)) for k in made]
        undone: dict[str, None] = {}
        while wanted := [x for x, held in zip(wanted, span.holds([*map(row_of, wanted)]), strict=True) if not held]:
            premises = list({id(x): x for rule in rules for x in rule.premises}.values())
            self._budget.spend(len(premises) / 10)
            known = {id(x) for x, held in zip(premises, span.holds([*map(row_of, premises)]), strict=True) if held}
            ready = [all(id(x) in known for x in rule.premises) for rule in rules]
            if not any(ready):
                return False
            fired = [rule for rule, go in zip(rules, ready, strict=True) if go]
            rules[:] = [rule for rule, go in zip(rules, ready, strict=True) if not go]
            learn([x for rule in fired for x in rule.conclusions])
            undone |= {rule.undoes: None for rule in fired if rule.undoes}
        self.undone |= undone
        return True
