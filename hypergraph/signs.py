"""Sets of signs: the ranges of values that the operators' records, the checker and the laws speak in."""

from __future__ import annotations

from typing import TypeAlias

Signs: TypeAlias = frozenset[int]
"""Out of −2 for −∞, −1, 0, 1, and 2 for +∞."""

POSITIVE: Signs = frozenset([1])
NONNEGATIVE: Signs = frozenset([0, 1])
NONZERO: Signs = frozenset([-1, 1])
FINITE: Signs = frozenset([-1, 0, 1])
ANY: Signs = FINITE | {-2, 2}
NAMED: dict[str, Signs] = {
    "positive": POSITIVE,
    "nonnegative": NONNEGATIVE,
    "negative": frozenset([-1]),
    "nonpositive": frozenset([-1, 0]),
    "nonzero": NONZERO,
}


def sum_signs(a: Signs, b: Signs) -> Signs:
    def of(x: int, y: int) -> Signs:
        if abs(x) == 2 or abs(y) == 2:
            return frozenset([-2 if -2 in (x, y) else 2])
        return FINITE if x * y < 0 else frozenset([x or y])

    return frozenset[int]().union(*(of(x, y) for x in a for y in b))


def product_signs(a: Signs, b: Signs) -> Signs:
    return frozenset(max(-2, min(2, x * y)) for x in a for y in b)


def signs_between(low: float, high: float) -> Signs:
    """Those of a finite value in a closed interval."""
    possible = {-1: low < 0, 0: low <= 0 <= high, 1: high > 0}
    return frozenset(sign for sign, fits in possible.items() if fits)
