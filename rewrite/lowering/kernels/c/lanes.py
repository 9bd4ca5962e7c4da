"""What a statement looks like from the lanes of a vector: how its indices move, and which shape of loop fits it."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from hypergraph.dtypes import is_float
from hypergraph.index import Floor, Ix, Symbol, atoms_of, from_terms, linear_in, symbols_of, terms_of
from rewrite.lowering.kernels import grid, tiles
from rewrite.lowering.kernels.tiles import Assign, Read, Work, extent

PADDING = 16
"""A tile's lane axis is padded to a multiple of this, which is whole vectors on every machine."""
_WORTH_WALKING = 8
_SMALL_INDEX = 1 << 28


class Slope(NamedTuple):
    """An index moves by `step` from one lane to the next, for as long as none of `floors` changes."""

    step: Ix
    floors: tuple[Floor, ...]


@lru_cache(1 << 12)
def slope(x: Ix, lane: Symbol | None) -> Slope | None:
    """None if the index is not linear in the lane, even piece by piece."""
    if lane not in symbols_of(x):
        return Slope(0, ())
    floors = tuple(dict.fromkeys(a for a in atoms_of(x) if isinstance(a, Floor) and lane in a.symbols))
    steps = []
    for part in (x, *(floor.top for floor in floors)):
        steps.append(linear_in(from_terms(term for term in terms_of(part) if lane in term[0]), lane))
    if None in steps or any(lane in symbols_of(floor.bottom) for floor in floors):
        return None
    assert steps[0] is not None
    return Slope(steps[0][0], floors)


@lru_cache(1 << 12)
def fits_a_lane(x: Ix) -> bool:
    """Whether 32 bits hold every partial result of an index, so that all lanes can work it out at once."""
    floors = [a for a in atoms_of(x) if isinstance(a, Floor)]
    sizes = (abs(c) * math.prod(max(-a.least, a.most, 1) for a in monomial) for monomial, c in terms_of(x))
    is_small = sum(sizes) < _SMALL_INDEX
    return is_small and all(isinstance(a.bottom, int) and fits_a_lane(a.top + a.bottom) for a in floors)


def is_linear(x: Ix, lane: Symbol | None) -> bool:
    return (line := slope(x, lane)) is not None and not line.floors


def gather_slope(read: tiles.Gather, lane: Symbol | None) -> Slope | None:
    return None if any(lane in x.symbols for x in read.operands) else slope(read.index[0], lane)


def rows_of(statement: Work, lane: Symbol | None) -> Symbol | None:
    """The axis along which a product's block of sums shares the vectors that it loads."""
    product = tiles.reduction_in(statement.value)
    if not isinstance(product, tiles.Product) or lane not in statement.axes:
        return None
    vectors = [side.symbols for side in product.operands if lane in side.symbols]
    free = [axis for axis in statement.axes if not any(axis in symbols for symbols in vectors)]
    return max(free, key=lambda axis: axis.most, default=None)


def walked_axis(statement: Work, lane: Symbol | None) -> tuple[Symbol, Read] | None:
    """Of a product's several summed axes, a long one along which its broadcast operand is contiguous, and that operand.

    It is the innermost loop, so that the rest of each row's address, and its padding, are worked out only outside.
    """
    product = tiles.reduction_in(statement.value)
    if product is None or len(product.axes) < 2 or rows_of(statement, lane) is None:
        return None
    for read in (x for x in product.operands if isinstance(x, Read) and tiles.is_load(x) and lane not in x.symbols):
        for axis in product.axes:
            is_long = isinstance(length := extent(axis), int) and length >= _WORTH_WALKING
            is_unpadded = all(axis not in symbols_of(x) for x in tuple(read.indices())[1:])
            if is_long and is_unpadded and slope(read.index[0], axis) == Slope(1, ()):
                return axis, read
    return None


def transposed_run(statement: Work, lane: Symbol | None) -> tiles.Axes:
    """If a statement only transposes floats into a tile, its axes that are one run in the buffer, slowest first."""
    read = statement.value
    if not isinstance(statement, Assign) or not isinstance(read, Read) or not isinstance(read.source, tiles.Buffer):
        return ()
    line = slope(read.index[0], lane)
    if type(read) is not Read or not is_float(read.dtype) or line is None or line.floors or line.step in (0, 1):
        return ()
    steps = {slope(read.index[0], axis): axis for axis in statement.axes if axis is not lane}
    run: tiles.Axes = ()
    while (axis := steps.pop(Slope(grid.entries(run), ()), None)) is not None and isinstance(extent(axis), int):
        run = (axis, *run)
    return run if grid.entries(run) >= PADDING else ()


def sides_of(statement: Work, lane: Symbol | None) -> tuple[Symbol, Symbol] | None:
    """For a product whose summed axis lies along the lanes, an axis of each operand alone, the longer first."""
    product = tiles.reduction_in(statement.value)
    if not isinstance(product, tiles.Product) or lane not in product.axes:
        return None
    left, right = (side.symbols for side in product.operands)
    own = ([axis for axis in statement.axes if axis in only] for only in (left - right, right - left))
    longest = [max(axes, key=lambda axis: axis.most) for axes in own if axes]
    if len(longest) < 2 or not all(math.isfinite(axis.most) for axis in longest):
        return None
    shorter, longer = sorted(longest, key=lambda axis: axis.most)
    return longer, shorter
