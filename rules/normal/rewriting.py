"""Swapping parts of a normal form for equal values, at every depth."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from functools import lru_cache

from hypergraph import index as ix
from hypergraph.index import Ix, Symbol
from rules.normal import algebra as al
from rules.normal import binding
from rules.normal import functions as fn
from rules.normal.terms import Datum, Factor, Number, Poly, Term, data_of, datum, factor, poly, single
from rules.signs import FINITE, NONNEGATIVE, NONZERO

SumChange = Callable[[tuple[Symbol, ...], Poly], Poly | None]
"""From the variables of a sum and what it adds up, its value."""


@lru_cache(1 << 14)
def factors(p: Poly) -> frozenset[Factor]:
    """The factors of `p` at every depth."""
    own = {f for t, _ in p.terms for f, _ in t.powers}
    data = data_of([*(x for t, _ in p.terms for x in t.guard), *(x for f in own for x in f.index)])
    return frozenset(own).union(*(factors(q) for q in (*(q for f in own for q in f.args), *(d.value for d in data))))


def replaced(
    p: Poly, names: Collection[str], change: Callable[[Factor], Poly | None], avoid: Collection[Symbol]
) -> Poly:
    """`p` with factors of these names swapped for equal values, the outermost first. `change` may use `avoid`."""

    def raised(f: Factor, e: Number) -> Poly | None:
        known = FINITE if e == int(e) else NONNEGATIVE
        return None if (value := change(f)) is None else fn.power(value, e, known & NONZERO if e < 0 else known)

    return rewritten(p, avoid, names, raised)


def rewritten(
    p: Poly,
    avoid: Collection[Symbol],
    names: Collection[str] = (),
    power: Callable[[Factor, Number], Poly | None] = lambda f, e: None,
    total: SumChange | None = None,
) -> Poly:
    """As `replaced`, for powers of the factors of these names, and for sums."""

    @functools.cache
    def in_poly(q: Poly) -> Poly:
        if not (total and q.height) and not any(f.name in names for f in factors(q)):
            return q
        if len(q.terms) != 1 or q.terms[0][1] != 1:
            return al.settle(al.join(al.scale(in_poly(poly([(t, 1)])), c) for t, c in q.terms))
        t = q.terms[0][0]
        if t.bound:
            return in_sum(q, t)
        parts, guard = [in_factor(f, e) for f, e in t.powers], frozenset(map(in_index, t.guard))
        same = (parts, guard) == ([single(f, e) for f, e in t.powers], t.guard)
        return q if same else al.guarded(guard, al.mul(*parts))

    def in_sum(q: Poly, t: Term) -> Poly:
        variables, body = al.opened(t, avoid)
        if total and (value := total(variables, in_poly(body))) is not None:
            return value
        return q if in_poly(body) is body else binding.bind(variables, in_poly(body))

    def in_index(x: Ix) -> Ix:
        return sum((c * ix.product(map(in_atom, m)) for m, c in ix.terms_of(x)), 0) if data_of([x]) else x

    def in_atom(a: ix.Atom) -> Ix:
        if isinstance(a, Datum) and (value := in_poly(a.value)) is not a.value:
            return datum(value, a.lows, a.highs)
        return in_index(a.top) // a.bottom if isinstance(a, ix.Floor) else a.ix

    def in_factor(f: Factor, e: Number) -> Poly:
        if f.name in names and (value := power(f, e)) is not None:
            return value
        index = tuple(map(in_index, f.index))
        if f.name == "apply" and f.name in names and any(g.name == "apply" for q in f.args for g in factors(q)):
            # A ranking of one row may be made of the entry of another, which says what row that is.
            variables, opened = al.arguments(f, avoid)
            if (changed := [*map(in_poly, opened)]) != opened:
                return single(al.application(f.tag, index, variables, changed), e)
        if f.name in ("load", "apply", "exists"):
            return single(factor(f.name, *f.args, tag=f.tag, index=index, binds=f.binds), e)
        args = tuple(map(in_poly, f.args))
        return single(f, e) if (index, args) == (f.index, f.args) else fn.remake(f, index, args, e)

    return in_poly(p)
