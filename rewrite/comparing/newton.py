"""Newton's method on a state: finding inputs at which it takes a given value."""

from __future__ import annotations

import numpy as np

from hypergraph.evaluate import Values
from rewrite.comparing.states import Part, States, gaps

_STEP = 1e-6
_DAMPINGS = 0.5 ** np.arange(12)


def jacobian(states: States, a: Part, point: Values) -> Values:
    """By central differences, along the real inputs. It is zero where the part is not finite."""
    steps = _STEP * np.eye(len(point))[states.real]
    values = states.values(a.side, np.concatenate([point + steps, point - steps]))[:, a.places]
    with np.errstate(all="ignore"):
        slopes = (values[: len(steps)] - values[len(steps) :]).T / (2 * _STEP)
    return np.asarray(np.nan_to_num(slopes, posinf=0, neginf=0))


def solve(states: States, a: Part, goal: Values, start: Values, rounds: int) -> tuple[Values, float]:
    """The best point found, and how far the part is from the goal there."""

    def misses(points: Values) -> Values:
        with np.errstate(all="ignore"):
            distances = np.linalg.norm(gaps(states.values(a.side, points)[:, a.places], goal), axis=1)
        return np.asarray(np.nan_to_num(distances, nan=np.inf, posinf=np.inf))

    point, miss = start, misses(start[None])[0]
    for _ in range(rounds if miss < np.inf and states.real.any() else 0):
        value = states.values(a.side, point[None])[0, a.places]
        with np.errstate(all="ignore"):
            rest = np.where(value == goal, 0, goal - value)
        step = np.zeros_like(point)
        step[states.real] = np.linalg.lstsq(jacobian(states, a, point), rest, rcond=1e-9)[0]
        # A long step would land where a saturating function is flat.
        step *= min(1, (2 + np.abs(point).max()) / max(np.abs(step).max(), 1e-300))
        tried = point + _DAMPINGS[:, None] * step
        found = misses(tried)
        if not found.min() < 0.999 * miss:
            break
        point, miss = tried[found.argmin()], found.min()
    return point, float(miss)
