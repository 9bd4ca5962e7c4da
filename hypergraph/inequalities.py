"""Fourier–Motzkin elimination with integer tightening. It may miss a contradiction, but never invents one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

Row: TypeAlias = dict[int, int]
"""The inequality `sum(coefficient * x[column]) >= 0`, where `x[0]` is one."""

_Tightest: TypeAlias = dict[tuple[tuple[int, int], ...], int]
_MAX_ROWS = 2000


def solvable(rows: Iterable[Row]) -> bool:
    """False only if the rows have no common integer solution."""
    system: _Tightest = {}
    if not all(_include(system, row) for row in rows):
        return False
    while system:
        above = Counter(column for left in system for column, c in left if c > 0)
        below = Counter(column for left in system for column, c in left if c < 0)
        # Eliminating a column with unit coefficients loses nothing over the integers, so those go first.
        lossy = {column for left in system for column, c in left if abs(c) > 1}
        column = min(above | below, key=lambda k: (above[k] * below[k] > 0 and k in lossy, above[k] * below[k]))
        if above[column] * below[column] > _MAX_ROWS:
            return True
        touched = [left for left in system if any(k == column for k, _ in left)]
        taken = [{**dict(left), 0: system.pop(left)} for left in touched]
        for p in (row for row in taken if row[column] > 0):
            for q in (row for row in taken if row[column] < 0):
                if not _include(system, {k: p.get(k, 0) * -q[column] + q.get(k, 0) * p[column] for k in p | q}):
                    return False
    return True


def _include(system: _Tightest, row: Row) -> bool:
    """Add a row, unless it is a contradiction by itself."""
    left = sorted((column, c) for column, c in row.items() if column and c)
    if not left:
        return row.get(0, 0) >= 0
    divisor = math.gcd(*(c for _, c in left))
    key, constant = tuple((column, c // divisor) for column, c in left), row.get(0, 0) // divisor
    system[key] = min(constant, system.get(key, constant))
    return True
