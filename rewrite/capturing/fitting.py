"""Finding the index expression behind an array. A guess counts only once every entry has confirmed it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from hypergraph import build as b
from hypergraph.evaluate import Evaluator
from hypergraph.index import Ix, positions
from hypergraph.wire import Array
from rewrite.capturing.positional import negate

Values: TypeAlias = np.ndarray[Any, Any]

_MAX_DIVISIONS = 3


def fit_integers(data: Values) -> Array | None:
    """A sum of quasi-affine functions, one for each axis."""
    if not data.size or (data.size > 1 and np.abs(data).max() >= 1 << 40):
        return None
    corner = int(data.flat[0])
    total: Ix = corner
    for k, position in enumerate(positions(data.shape)):
        line = _fit_line(np.moveaxis(data, k, -1)[(0,) * (data.ndim - 1)], position)
        if line is None:
            return None
        total += line - corner
    guess = b.position(data.shape, total)
    return guess if _confirmed(guess, data) else None


def fit_mask(data: Values) -> Array | None:
    """A mask, or the complement of one, in which each row is a run whose ends move evenly: bands, blocks, prefixes."""
    if data.all() or not data.any():
        return b.constant(int(data.all()), "bool", data.shape)
    varying = [k for k in range(data.ndim) if (data != data.take([0], k)).any()]
    if len(varying) > 2:
        return None
    plane = np.atleast_2d(data[tuple(slice(None) if k in varying else 0 for k in range(data.ndim))])
    for flipped in (False, True):
        for guess in _runs(plane != flipped):
            if _confirmed(guess, plane != flipped):
                p = positions(data.shape)
                return (negate(guess) if flipped else guess).reindex(data.shape, [0, *(p[k] for k in varying)][-2:])
    return None


def _runs(plane: Values) -> Iterator[Array]:
    rows, columns = plane.shape
    i, j = positions(plane.shape)
    filled = np.flatnonzero(plane.any(1))
    first, last = plane.argmax(1), columns - 1 - plane[:, ::-1].argmax(1)
    bounds = []
    for ends, edge, sign in ((first, 0, 1), (last, columns - 1, -1)):
        # A run that reaches the edge of the array says nothing about where it would have ended.
        free = filled[ends[filled] != edge]
        if free.size:
            start, stop = int(free[0]), int(free[-1]) + 1
            lines = [int(ends[start]) + i - start, _fit_line(ends[start:stop], i - start), _fit_line(ends, i)]
            bounds.append([b.holds(plane.shape, sign * (j - line)) for line in lines if line is not None])
    always = b.constant(1, "bool", plane.shape)
    extent = [b.holds(plane.shape, i - int(filled[0])), b.holds(plane.shape, int(filled[-1]) - i)]
    for limits in ([], extent) if filled.size < rows else ([],):
        for low in bounds[0] if bounds else [always]:
            for high in bounds[1] if len(bounds) > 1 else [always]:
                yield b.pointwise("and", always, low, high, *limits)


def _fit_line(values: Values, position: Ix) -> Ix | None:
    """`a + b·i + Σ c·((i + e) // d)`. Each division accounts for the first step that is still unexplained."""
    steps = np.diff(values)
    if not steps.size:
        return int(values[0])
    at = np.arange(1, len(values))
    for slope in dict.fromkeys(int(step) for step in steps[:2]):
        rest, line = steps - slope, int(values[0]) + slope * position
        # Any few numbers fit if there are enough terms, and are better left a table.
        for _ in range(min(_MAX_DIVISIONS, (len(values) + 1) // 3)):
            jumps = at[rest != 0]
            if not jumps.size:
                break
            first, height = int(jumps[0]), int(rest[jumps[0] - 1])
            period = int(jumps[1]) - first if jumps.size > 1 else max(first, len(values) - first)
            period = first if period < first or rest[first - 1 :: first].all() else period
            rest = rest - height * ((at - first) % period == 0)
            line += height * ((position + period - first) // period)
        if not rest.any():
            return line
    return None


def _confirmed(guess: Array, data: Values) -> bool:
    return bool(np.array_equal(Evaluator({}).read(guess), data))
