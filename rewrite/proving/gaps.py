"""How far apart two results are."""

from __future__ import annotations

import math

import numpy as np

from hypergraph.evaluate import Values
from rewrite.proving.verdict import Difference

FAINT = 1e-12
"""The relative size that is given to a difference in which only infinities and NaNs take part."""


def gap(a: Values, b: Values) -> Values:
    """The distance, entry by entry. It is infinite where only one of the two is NaN."""
    if a.dtype.kind not in "fc":
        return np.where(a == b, 0, np.maximum(1, np.abs(a.astype(np.float64) - b.astype(np.float64))))
    with np.errstate(all="ignore"):
        distance = np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, distance)


def largest(*arrays: Values) -> float:
    """The greatest finite magnitude, which is never quite zero."""
    return max(float(np.abs(x[np.isfinite(x)] * 1.0).max(initial=1e-300)) for x in arrays)


def difference(name: str, a: Values, b: Values, apart: Values) -> Difference:
    """How a result differs at the entries that are `apart`."""
    gaps = gap(a, b)
    finite = np.where(apart & np.isfinite(gaps), gaps, 0)
    entry = tuple(map(int, np.unravel_index(np.argmax(finite if finite.any() else apart), gaps.shape)))
    relative = float(finite.max()) / largest(a, b) if finite.any() else FAINT
    return Difference(name, entry, float(a[entry].real), float(b[entry].real), int(apart.sum()), gaps.size, relative)
