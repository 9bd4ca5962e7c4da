"""A whole ranking is a permutation: sorting it gives its inverse, and counting finds places in it."""

from __future__ import annotations

from fractions import Fraction

from hypergraph import index as ix
from hypergraph.index import Ix, Symbol
from rules.normal import algebra as al
from rules.normal import binding
from rules.normal import functions as fn
from rules.normal.terms import Datum, Factor, Poly, data_of, datum, factor, free_symbols, fresh, poly, single

_INVERSE = "inverse"


def is_inverse(f: Factor) -> bool:
    return isinstance(f.tag, tuple) and f.tag[-1] == _INVERSE


def ranking_at(x: Ix | None) -> Factor | None:
    """The entry of a ranking, or of the inverse of one, that an index is."""
    match ix.terms_of(x or 0):
        case [((Datum() as unknown,), 1)] if (f := unknown.value.factor) and f.ranked is not None:
            return f
    return None


def permutation_along(p: Poly, position: Symbol, extent: Ix) -> Factor | None:
    """The ranking of `extent` things whose entry at `position` a value is."""
    f = ranking_at(al.to_index(p))
    if f and f.index == (position.ix,) and f.ranked == extent and all(position not in q.symbols for q in f.args):
        return f
    return None


def inverse_at(f: Factor, position: Ix) -> Ix:
    """An entry of the inverse of the permutation that `f` is an entry of."""
    assert f.ranked is not None
    inverse = factor(f.name, *f.args, tag=_inverse_tag(f), index=(position,), binds=f.binds)
    return datum(cancelled(inverse), (0,), (f.ranked - 1,))


def cancelled(f: Factor) -> Poly:
    """The value of a factor. A permutation at an entry of its own inverse is the position of that entry."""
    inner = ranking_at(f.index[0]) if f.ranked is not None else None
    if inner and (inner.tag, inner.args, inner.binds) == (_inverse_tag(f), f.args, f.binds):
        return al.from_index(inner.index[0])
    return single(f)


def by_counting(ranking: Factor, test: Factor) -> Poly | None:
    """A comparison of a position with how many keys pass a threshold, as a test of the key that is ranked there.

    So the ends of the groups in a counting sort say which group each sorted entry is in.
    """
    sums = [(t, c) for t, c in test.args[0].terms if t.bound]
    if len(sums) != 1 or sums[0][0].powers:
        return None
    ((counted, slope),) = sums
    count = poly([(counted, 1)])
    position = al.to_index(al.sub(count, al.scale(test.args[0], 1 / Fraction(slope))))
    if position is None or (found := _threshold(ranking, count, test.symbols)) is None:
        return None
    passes, variable = found
    extent = ranking.ranked or 0

    def exceeds(place: Ix) -> Poly:
        """Whether the count is above `place`. The keys that pass are those that come first."""
        entry = factor(ranking.name, *ranking.args, tag=_forward_tag(ranking), index=(place,), binds=ranking.binds)
        there = al.substitute(passes, {variable: datum(cancelled(entry), (0,), (extent - 1,))})
        inside = al.guarded(frozenset([place, extent - 1 - place]), there)
        return al.join([al.monomial(frozenset([-1 - place]), ()), inside])

    if test.name == "zero":
        return al.sub(exceeds(position - 1), exceeds(position))
    return exceeds(position) if slope > 0 else al.complement(exceeds(position - 1))


def _threshold(ranking: Factor, count: Poly, taken: frozenset[Symbol]) -> tuple[Poly, Symbol] | None:
    """Whether the key at a new variable reaches some threshold, if `count` is the number of keys that do."""
    (variable,) = fresh(taken | ranking.symbols, [((0,), ((ranking.ranked or 0) - 1,))])
    (bound,) = free_symbols(ranking.binds)
    key = al.substitute(ranking.args[0], {bound: variable.ix})
    for condition in sorted(count.terms[0][0].guard, key=ix.key_of):
        offset = ix.from_terms((m, c) for m, c in ix.terms_of(condition) if not data_of(a.ix for a in m))
        if ix.symbols_of(offset) <= count.symbols and key.is_finite:
            passes = fn.positive(al.add(key, al.from_index(offset + 1)))
            if binding.total([variable], passes) is count:
                return passes, variable
    return None


def _forward_tag(f: Factor) -> object:
    return _inverse_tag(f) if is_inverse(f) else f.tag


def _inverse_tag(f: Factor) -> tuple[object, ...]:
    assert isinstance(f.tag, tuple)
    return f.tag[:-1] if is_inverse(f) else (*f.tag, _INVERSE)
