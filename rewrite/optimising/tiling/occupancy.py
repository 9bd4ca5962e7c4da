"""Where along its axis a masked reduction has any terms, so that a loop can leave out the empty tiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import Floor, Ix, Shape, Symbol, key_of, linear_in, nonnegative, substitute, symbols_of, terms_of
from hypergraph.wire import Wire, walk
from rules.normal import algebra, functions
from rules.normal.guards import implies
from rules.normal.normaliser import Normaliser, extreme
from rules.normal.terms import Guard, TooHard, data_of
from rules.signs import SignAnalysis


@lru_cache(32)  # The plans for one region differ mostly in sizes that do not enter here.
def occupied_range(
    reductions: Sequence[tuple[Wire, int]], extent: Ix, cuts: frozenset[Wire], signs: SignAnalysis
) -> tuple[Shape, Shape]:
    """Lower and upper limits on an axis, outside which every reduction meets only its neutral element."""
    cone = list(walk((w for wire, _ in reductions for w in wire.inputs), cuts.__contains__))
    if b.HOLDS not in cone:
        return (0,), (extent,)
    # Spelling out a product of matrices takes long, and hardly ever shows a mask.
    products = (w for w in cone if isinstance(w.op, ops.Contract) and len(w.operands) > 1 and not w.is_pointwise)
    normaliser = Normaliser(cuts.union(products), lambda w: w, signs)
    regions: list[tuple[Guard, Symbol]] = []
    try:
        for wire, k in reductions:
            ((point, _),) = normaliser.points(wire.operands[0].shape)
            value = algebra.mul(*(normaliser.read(x, point, False) for x in wire.operands))
            value = functions.members(algebra.scale(value, extreme(wire))) if extreme(wire) else value
            (position,) = symbols_of(point[k])
            regions += [(frozenset(algebra.free_constraints(t)), position) for t, _ in value.terms]
    except TooHard:
        return (0,), (extent,)
    limits: list[list[Ix]] = [[0], [extent - 1]]
    for guard, position in regions:
        for sign, limit in (found for x in sorted(guard, key=key_of) for found in _limits(x, position)):
            known = limits[sign < 0]
            if all(implies(g, sign * (j.ix - limit)) for g, j in regions) and not _dominated(limit, known, sign):
                known[:] = [old for old in known if not _dominated(old, [limit], sign)] + [limit]
    if len(limits[1]) == 1:
        # Where the mask is a union, as a prefix's is with a triangle, the sum of two limits may bound both parts.
        highs = [
            limit
            for guard, j in regions
            for x in sorted(guard, key=key_of)
            for sign, limit in _limits(x, j)
            if sign < 0
        ]
        sums = (a + c + 1 for a, c in itertools.combinations(dict.fromkeys(highs), 2))
        valid = (x for x in sums if not _dominated(x, limits[1], -1) and all(implies(g, x - j.ix) for g, j in regions))
        limits[1] += itertools.islice(valid, 1)
    return tuple(limits[0]), tuple(high + 1 for high in limits[1])


def weakest(x: Ix, guard: Guard, position: Symbol) -> Iterator[Ix]:
    """Inequalities, in the position alone, that follow from `x >= 0` within a guard. There may be none."""
    others = sorted(s for s in symbols_of(x) if s.kind == "local" and s is not position)
    corners = itertools.product(*([s.lows[0], s.highs[0]] for s in others))
    guesses = (substitute(x, dict(zip(others, corner, strict=True))) for corner in corners)
    return itertools.islice((y for y in guesses if implies(guard, y)), 1)


def _dominated(limit: Ix, others: Sequence[Ix], sign: int) -> bool:
    return any(nonnegative(sign * (other - limit)) for other in others)


def _limits(x: Ix, position: Symbol) -> Iterator[tuple[int, Ix]]:
    """Guesses at bounds on a position that follow from `x >= 0` throughout a tile: 1 for a lower, −1 for an upper."""
    for monomial, c in terms_of(x):
        if len(monomial) == 1 and abs(c) == 1 and isinstance(a := monomial[0], Floor) and position in a.symbols:
            x = (x - c * a.ix) * a.bottom + (a.top if c == 1 else a.bottom - 1 - a.top)
            break
    line = linear_in(x, position)
    if line is None or not isinstance(slope := line[0], int) or not slope or data_of([x]):
        return
    limit = (slope - 1 - line[1]) // slope if slope > 0 else line[1] // -slope
    others = sorted(s for s in symbols_of(limit) if s.kind == "local")
    for corner in itertools.product(*([s.lows[0], s.highs[0]] for s in others)):
        yield (1 if slope > 0 else -1), substitute(limit, dict(zip(others, corner, strict=True)))
