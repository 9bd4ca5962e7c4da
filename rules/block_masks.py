"""Masks of positions that are too intricate to reason about, and are worked out into tables of blocks instead."""

from __future__ import annotations

import functools
import math

import numpy as np

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import apply, reapply
from hypergraph.evaluate import Evaluator, Values
from hypergraph.index import Floor, atoms_of, positions, symbols_of
from hypergraph.passes.axes import inlined, keep, spread, used
from hypergraph.wire import Array, Wire, walk

BLOCK = 64
_BAND = 8 * BLOCK
_MOST_TESTS = 3
"""A window with sinks has this many inequalities. The normal form of a tiled loop grows steeply with more."""
_LONGEST = 1 << 14
"""A mask with rows and columns this long takes a few seconds to go through."""
_WORTH = 0.1
"""The least share of the blocks that a table must show to be hidden."""


@functools.lru_cache(1 << 10)
def is_intricate(mask: Wire) -> bool:
    """Whether a mask is of positions alone, has a small fixed size, and is more than a few plain inequalities."""
    if mask.dtype != "bool" or not mask.operands:
        return False
    cone = list(walk([mask]))
    if not all(w.op.broadcasts if w.operands else isinstance(w.op, ops.Constant | ops.Position) for w in cone):
        return False
    tests = {x.index[0] for w in cone for x in w.operands if isinstance(x.wire.op, ops.Position)}
    symbols = {s for x in (*tests, *mask.shape) for s in symbols_of(x)}
    if any(s.kind == "size" or s.most > _LONGEST for s in symbols):
        return False
    divides = any(isinstance(a, Floor) for x in tests for a in atoms_of(x))
    return divides or len(tests) > _MOST_TESTS or b.POSITION in cone or len(cone) > 4 * _MOST_TESTS


@functools.lru_cache(1 << 6)
def with_tables(wire: Wire) -> Array | None:
    """An edge that masks with −∞ or with zero, with a table beside each intricate part of its mask.

    None if it has no such part, or if too few blocks are hidden throughout.
    """
    if wire.free or wire.dtype == "bool" or wire.op.label not in ("where", "cast") or wire.inputs[0].dtype != "bool":
        return None
    mask, *choices = wire.operands
    values = [b.value_of(x) for x in choices] or [1, 0]
    if (fill := next((fill for fill in (-math.inf, 0) if fill in values), None)) is None:
        return None
    if any(float(value or 0) < 0 and value != fill for value in values):
        return None
    tabulated = _tabulated(mask, shown=values[1] == fill)
    return None if tabulated == mask else reapply(wire, [tabulated, *choices])


def _tabulated(mask: Array, shown: bool) -> Array:
    """The same mask, in terms that tell a block in which it never has the value `shown`."""
    name = mask.wire.op.label
    if is_intricate(mask.wire):
        return _with_table(mask, shown)
    if name not in ("and", "or", "not") or not mask.wire.is_pointwise:
        return mask
    parts = [_tabulated(x, shown != (name == "not")) for x in inlined(mask)]
    return mask if parts == inlined(mask) else b.pointwise(name, *parts)


def _with_table(mask: Array, shown: bool) -> Array:
    """`anywhere and mask`, or `everywhere or mask`, where the first says how the mask holds in each block."""
    axes = sorted(used(mask))
    own = keep(mask, axes)
    sizes = [n for n in own.shape if isinstance(n, int)]
    if not 2 <= len(sizes) == own.rank or min(sizes[-2:]) < 4 * BLOCK or math.prod(sizes) > _LONGEST**2:
        return mask
    table = _folded(own, np.logical_or if shown else np.logical_and, *sizes[-2:])
    if (table != shown).mean() < _WORTH:
        return mask
    *batch, row, column = positions(own.shape)
    entries = Wire(ops.Table.of(table, "bool")).array.reindex(own.shape, (*batch, row // BLOCK, column // BLOCK))
    return b.pointwise("and" if shown else "or", spread(entries, axes, mask.shape), mask)


def _folded(mask: Array, fold: np.ufunc, rows: int, columns: int) -> Values:
    """One entry for each block of the last two axes. One band of rows is held at a time."""
    bands = []
    for start in range(0, rows, _BAND):
        height = min(_BAND, rows - start)
        band = Evaluator({}).read(_only_what_is_read(mask.narrow(-2, start, height)))
        across = fold.reduceat(band, np.arange(0, columns, BLOCK), -1)
        bands.append(fold.reduceat(across, np.arange(0, height, BLOCK), -2))
    return np.concatenate(bands, -2)


@functools.lru_cache(1 << 8)
def _only_what_is_read(x: Array) -> Array:
    return apply(x.wire.op, [*map(_only_what_is_read, inlined(x))], x.rank) if x.wire.is_pointwise else x
