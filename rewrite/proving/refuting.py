"""The search for inputs and weights at which two deterministic graphs differ."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hypergraph import ops
from hypergraph.deadline import Deadline, OutOfTime
from hypergraph.evaluate import Values
from hypergraph.index import Symbol
from hypergraph.wire import Wire
from rewrite.proving.gaps import FAINT, difference, gap, largest
from rewrite.proving.locating import diverging
from rewrite.proving.points import Point, Run, Undefined
from rewrite.proving.problem import MOST_EFFORT, Problem
from rewrite.proving.rounding import trusted
from rewrite.proving.sampling import ORDINARY, representable
from rewrite.proving.sides import Call
from rewrite.proving.thresholds import boundaries
from rewrite.proving.verdict import Counterexample, Difference

PLAIN = 1e-6
"""A relative difference that is plain to see. The search goes on while it has only smaller ones."""

_LEAST = 2e-7
"""Below float32's precision a difference is mentioned, but is no counterexample."""
_Change = Callable[..., dict[Wire, Values]]


@dataclass(frozen=True)
class _Find:
    point: Point
    ordinary: bool
    differences: dict[int, Difference]

    @property
    def strength(self) -> float:
        return max(d.relative for d in self.differences.values())


class Refuter:
    """Keeps its place in the search, so that a short look can come before the proof and a long one after."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.tried = self.defined = 0
        self.unconfirmed = ""
        """Why the latest apparent difference did not count."""
        self._best: _Find | None = None
        self._series = self._points()

    def at(self, point: Point, run: Run, deadline: Deadline) -> Counterexample | None:
        """A plain counterexample near an ordinary point, if the graphs differ there."""
        self._consider(point, run, True, deadline)
        return self._finish(deadline) if self._best and self._best.strength >= PLAIN else None

    def search(self, count: int, deadline: Deadline, seconds: float, thorough: bool) -> Counterexample | None:
        """Try more points. A faint difference is returned only if the search is `thorough`."""
        searching = deadline.share(0.8, seconds)
        with contextlib.suppress(OutOfTime):
            points = itertools.islice(self._series, count)
            near_thresholds = ((p, False) for p in boundaries(self.problem, searching)) if thorough else ()
            for point, ordinary in itertools.chain(points, near_thresholds):
                self._consider(point, self.problem.evaluated(point, searching), ordinary, searching)
                if self._best and self._best.strength >= PLAIN and (found := self._finish(deadline)):
                    return found
        return self._finish(deadline) if thorough and self._best else None

    def _points(self) -> Iterator[tuple[Point, bool]]:
        sampler = self.problem.sampler
        choices = [sizes for sizes in sampler.telling_sizes() if self.problem.effort(sizes) <= MOST_EFFORT]
        for sizes in choices:
            yield sampler.draw(ORDINARY, sizes, 1), True
        if not choices:
            return
        for point in sampler.with_sentinels(sampler.draw(ORDINARY, choices[0], 0)):
            yield point, True
        # Long sizes are slow, so they get only a turn now and then.
        turns: list[dict[Symbol, int]] = [x for sizes in choices for x in (choices[0], choices[0], sizes)]
        tame = set(sampler.tame)
        for seed, (recipe, sizes) in enumerate(zip(sampler.recipes(), itertools.cycle(turns)), 2):
            yield (
                sampler.draw(recipe, sizes, seed),
                recipe.inputs == recipe.weights == 1 and recipe.style != "mixed" and recipe.style != "special",
            )
            if tame and seed % 3 == 0:
                sampler.tame = set()
                wild = sampler.draw(recipe, sizes, seed)
                sampler.tame = tame
                yield wild, False

    def _consider(self, point: Point, run: Run | None, ordinary: bool, deadline: Deadline) -> None:
        self.tried, self.defined = self.tried + 1, self.defined + (run is not None)
        least = 10 * self._best.strength if self._best else FAINT
        if run and (differences := self._confirmed(point, run, min(least, PLAIN), deadline)):
            found = _Find(point, ordinary or bool(self._best and self._best.ordinary), differences)
            self._best = found if not self._best or found.strength > self._best.strength else self._best

    def _confirmed(self, point: Point, run: Run, least: float, deadline: Deadline) -> dict[int, Difference]:
        """The results that differ by more than rounding can explain."""
        problem = self.problem
        if _strength(run.results(problem.left.results), run.results(problem.right.results)) < least:
            return {}
        try:
            values = trusted(problem.results, point, deadline, problem.coarse)
        except Undefined as error:
            self.unconfirmed = str(error)
            return {}
        found = {}
        count = len(problem.left.results)
        for number, ((a, a_error), (b, b_error)) in enumerate(zip(values[:count], values[count:], strict=True)):
            if (apart := gap(a, b) > a_error + b_error).any():
                found[number] = difference(problem.result_name(number), a, b, apart)
        return found

    def _finish(self, deadline: Deadline) -> Counterexample | None:
        """The best find, simplified and replayed. It is dropped if the models themselves do not differ on it."""
        assert self._best
        found, self._best = self._best, None
        if found.strength < _LEAST and all(
            abs(d.left - d.right) < _LEAST * abs(d.left) for d in found.differences.values()
        ):
            self.unconfirmed = f"it is only {found.strength:.0e} of the result, as if a constant were cut short"
            return None
        for candidate in (self._simplified(found, deadline.share(0.3, 1.5)), found):
            run = self.problem.evaluated(candidate.point, deadline)
            assert run
            where = diverging(self.problem.left, self.problem.right, min(candidate.differences), run)
            differences = tuple(candidate.differences.values())
            example = self.problem.counterexample(
                candidate.point, where, deadline, differences=differences, ordinary=candidate.ordinary
            )
            replayed = self._replays(example, candidate)
            if replayed is not False:
                return dataclasses.replace(example, replayed=bool(replayed))
            self.unconfirmed = "the models themselves refuse it, or do not show it, when run in torch"
        return None

    def _replays(self, example: Counterexample, found: _Find) -> bool | None:
        """Whether the models differ where the graphs do, or None if they cannot be run."""
        problem = self.problem
        left, right = _replayed(problem, example)
        if left is None or right is None:
            # A model that runs on its own example and fails on this one is undefined here.
            usual = problem.counterexample(problem.sampler.given(found.point), example.where, Deadline(math.inf))
            fails = [
                result is None and own is not None
                for result, own in zip((left, right), _replayed(problem, usual), strict=True)
            ]
            return False if any(fails) else None
        if not len(left) == len(right) == len(problem.left.results):
            return None
        for k, d in found.differences.items():
            if left[k].shape != right[k].shape or left[k].size != d.size:
                return None
            if gap(left[k], right[k]).max() >= abs(d.left - d.right) / 2:
                return True
        return False

    def _simplified(self, found: _Find, deadline: Deadline) -> _Find:
        """The same difference at a plainer point, as far as there is time to look for one."""
        least = (
            min(found.strength / 10, 100 * PLAIN)
            if found.strength < PLAIN
            else max(PLAIN, min(found.strength / 10, 1e-3))
        )
        point = found.point
        with contextlib.suppress(OutOfTime):
            for change in self._plainer(found):
                candidate = point.with_values(change(point))
                run = self.problem.evaluated(candidate, deadline)
                results = run.results(self.problem.results) if run else []
                if run and _strength(results[: len(results) // 2], results[len(results) // 2 :]) >= least:
                    point = candidate
            run = self.problem.evaluated(point, deadline)
            if point is not found.point and run and (differences := self._confirmed(point, run, least, deadline)):
                simple = _Find(point, found.ordinary, differences)
                return simple if simple.strength >= least else found
        return found

    def _plainer(self, found: _Find) -> Iterator[_Change]:
        """Changes towards the user's own values, ordinary magnitudes and short numbers."""
        sampler = self.problem.sampler
        free = [w for w in sampler.leaves if w not in sampler.pinned]
        if self.problem.effort(found.point.sizes) > 2e6:
            return
        usual = sampler.given(sampler.draw(ORDINARY, found.point.sizes, 0)).values
        weights = [w for w in free if isinstance(w.op, ops.Weight)]
        for group in [weights, *([w] for w in free if not found.ordinary and len(free) <= 24)]:
            yield lambda _, group=group: {w: usual[w] for w in group}
        inputs = [w for w in free if isinstance(w.op, ops.Input) and found.point.values[w].dtype.kind == "f"]
        for digits in (2, 1):
            yield lambda p, digits=digits: {w: sampler.respecting(w, _rounded(p.values[w], digits)) for w in inputs}


def _replayed(problem: Problem, example: Counterexample) -> list[list[Values] | None]:
    call, states = Call(example.args, example.kwargs), (example.state, example.right_state)
    return [side.replay(call, state) for side, state in zip(problem.sides, states, strict=True)]


def _rounded(x: Values, digits: int) -> Values:
    """To a binary fraction with about so many decimal digits, which prints short and is exact."""
    size = float(np.abs(x[np.isfinite(x)]).max(initial=0))
    unit = 2.0 ** (np.ceil(np.log2(size)) - 3 * digits) if size else 1
    return representable(np.asarray(np.round(x / unit) * unit + 0.0))


def _strength(left: Sequence[Values], right: Sequence[Values]) -> float:
    """The largest relative difference. One that only involves infinities counts as faint."""
    strength = 0.0
    for a, b in zip(left, right, strict=True):
        gaps = gap(a, b)
        finite = float(gaps[np.isfinite(gaps)].max(initial=0)) / largest(a, b)
        # An entry that is small beside its neighbours can still be wrong in every digit.
        with np.errstate(all="ignore"):
            local = np.any(np.isinf(gaps) | (gaps > 1e-3 * (np.abs(a * 1.0) + np.abs(b * 1.0))))
        strength = max(strength, finite, FAINT if local else 0)
    return strength
