"""Which positions of a streamed axis a tile needs, under masks that are no single interval or that come from data."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from hypergraph import build as b
from hypergraph.index import Ix, key_of, nonnegative, positions, substitute, symbols_of
from hypergraph.passes.axes import inlined, keep, used
from hypergraph.wire import Array, Wire, walk
from rewrite.optimising.sparsity import has_data
from rewrite.optimising.tiling.occupancy import weakest
from rules.block_masks import is_intricate
from rules.normal.normaliser import Normaliser
from rules.normal.terms import TooHard, data_of
from rules.signs import SignAnalysis

_MOST_DEPTH = 16


@functools.lru_cache(32)
def needed_positions(reductions: Sequence[tuple[Wire, int]], cuts: frozenset[Wire]) -> Array | None:
    """A boolean for each position of the axis, which is false only where no reduction has a term.

    It is a guess, which the induction over the loop then proves. So it looks no further than that does, to the `cuts`.
    """
    vectors = []
    for wire, k in reductions:
        if wire.op.extreme:
            mask = _differs(wire.operands[0], -wire.op.extreme * math.inf, cuts)
        else:
            mask = _all([_differs(x, 0, cuts) for x in wire.operands])
        vectors.append(_somewhere(mask, k, cuts))
    needed = _any(vectors)
    return None if b.value_of(needed) is not None else b.materialise(needed).array


def _all(masks: Sequence[Array]) -> Array:
    return functools.reduce(functools.partial(b.pointwise, "and"), dict.fromkeys(masks))


def _any(masks: Sequence[Array]) -> Array:
    return functools.reduce(functools.partial(b.pointwise, "or"), dict.fromkeys(masks))


def _differs(x: Array, neutral: float, cuts: frozenset[Wire], depth: int = 0) -> Array:
    """A mask outside which `x` is `neutral`: zero or an infinity."""
    everywhere, name = b.constant(1, "bool", x.shape), x.wire.op.label
    if (value := b.value_of(x)) is not None:
        return b.constant(int(value != neutral), "bool", x.shape)
    if x.dtype == "bool":
        return everywhere if neutral else x
    if x.wire in cuts or not x.wire.is_pointwise or depth > _MOST_DEPTH:
        return everywhere
    operands = inlined(x)

    def of(y: Array, value: float = neutral) -> Array:
        return _differs(y, value, cuts, depth + 1)

    if name == "where":
        condition, shown, other = operands[0], of(operands[1]), of(operands[2])
        if 0 not in (b.value_of(shown), b.value_of(other)):
            return _any([shown, other])
        return _any([_all([condition, shown]), _all([b.pointwise("not", condition), other])])
    if name in ("cast", "copy", "detach") or (name in ("relu", "abs") and not neutral):
        return of(operands[0])
    if name == "exp" and not neutral:
        return of(operands[0], -math.inf)
    if name == "add":
        return (_all if neutral else _any)([*map(of, operands)])
    if name == "contract" and not neutral:
        return _all([*map(of, operands)])
    factors = [b.value_of(y) for y in operands]
    if name == "contract" and factors.count(None) == 1:
        sign = math.prod(math.copysign(1, float(c)) for c in factors if c is not None)
        return of(operands[factors.index(None)], sign * neutral)
    return everywhere


def _somewhere(mask: Array, k: int, cuts: frozenset[Wire], negated: bool = False) -> Array:
    """For each position of axis `k`, at least whether a mask, or its negation, holds anywhere across the others."""
    name, wanted = mask.wire.op.label, b.pointwise("not", mask) if negated else mask
    if b.value_of(wanted) is not None:
        return keep(wanted, [k])
    if is_intricate(mask.wire):
        return b.constant(1, "bool", mask.shape[k : k + 1])
    if not has_data(mask.wire) and cuts.isdisjoint(walk([mask.wire])):
        return _by_position(wanted, k)
    if name in ("not", "copy") and mask.wire not in cuts:
        return _somewhere(inlined(mask)[0], k, cuts, negated != (name == "not"))
    if name in ("and", "or") and mask.wire not in cuts:
        parts = [_somewhere(x, k, cuts, negated) for x in inlined(mask)]
        return _any(parts) if (name == "or") != negated else _all(parts)
    others, along = sorted(used(mask) - {k}), [k] if mask.uses(k) else []
    # The negation comes last, where it has the fewest entries.
    found = b.reduce("min" if negated else "max", keep(mask, others + along), range(len(others)))
    return (b.pointwise("not", found) if negated else found).expand(mask.shape[k : k + 1])


def _by_position(mask: Array, k: int) -> Array:
    """As `_somewhere`, in closed form. The normal form writes the mask as a union of regions, each of inequalities."""
    shape = mask.shape[k : k + 1]
    normaliser = Normaliser(frozenset(), lambda w: w, SignAnalysis())
    try:
        ((point, _),) = normaliser.points(mask.shape)
        terms = normaliser.read(mask, point, False).terms
    except TooHard:
        return b.constant(1, "bool", shape)
    (position,) = symbols_of(point[k])
    regions: list[frozenset[Ix]] = []
    for guard in (t.guard for t, c in terms if c > 0):
        bounds = (y for x in guard if not data_of([x]) for y in weakest(x, guard, position))
        region = frozenset(substitute(y, {position: positions(shape)[0]}) for y in bounds)
        if not any(_is_within(region, other) for other in regions):
            regions = [other for other in regions if not _is_within(other, region)] + [region]
    never, always = (b.constant(value, "bool", shape) for value in (0, 1))
    parts = (_all([always, *(b.holds(shape, y) for y in sorted(region, key=key_of))]) for region in regions)
    return _any([never, *parts])


def _is_within(region: frozenset[Ix], other: frozenset[Ix]) -> bool:
    return all(any(nonnegative(y - x) for x in region) for y in other)
