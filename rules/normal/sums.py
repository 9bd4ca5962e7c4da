"""Other views of a sum: written out term by term, or taken in another order."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping

import numpy as np

from hypergraph import index as ix
from hypergraph.index import Ix, Symbol
from rules.normal import algebra as al
from rules.normal import binding
from rules.normal.guards import span, tidy
from rules.normal.rewriting import factors, replaced, rewritten
from rules.normal.terms import Factor, Poly, data_of, fresh, number

_LONGEST = 64

Tables = Mapping[object, np.ndarray[tuple[int, ...], np.dtype[np.generic]]]
"""The contents of integer tables, by the tag of their loads."""


def looked_up(p: Poly, tables: Tables, avoid: Collection[Symbol]) -> Poly:
    """`p` with the values of the table entries that it reads at known places."""

    def entry(f: Factor) -> Poly | None:
        if f.tag not in tables:
            return None
        at = tuple(x for x, n in zip(f.index, tables[f.tag].shape, strict=True) if isinstance(x, int) and 0 <= x < n)
        return number(int(tables[f.tag][at])) if len(at) == len(f.index) else None

    return replaced(p, ["load"], entry, avoid) if tables else p


def written_out(p: Poly, tables: Tables, avoid: Collection[Symbol]) -> Poly:
    """`p` with the short sums written out that run along a table, a top-k, or an axis that is read at a number."""
    reads = [f for f in factors(p) if f.name in ("load", "apply")]
    axes = {(f.tag, k) for f in reads for k, x in enumerate(f.index) if isinstance(x, int)}
    axes |= {(f.tag, k) for f in reads for k in range(len(f.index)) if f.tag in tables or f.ranked is not None}

    def write(variables: tuple[Symbol, ...], body: Poly) -> Poly | None:
        along = [x for f in factors(body) for k, x in enumerate(f.index) if (f.tag, k) in axes and not data_of([x])]
        for v in variables:
            spans = [span(t.guard, v) for t, _ in body.terms]
            low, high = min((s[0] for s in spans), default=0), max((s[1] for s in spans), default=0)
            if high - low < _LONGEST and any(v in ix.symbols_of(x) for x in along):
                terms = al.join(al.substitute(body, {v: k}) for k in range(int(low), int(high) + 1))
                return al.settle(binding.bind(tuple(u for u in variables if u is not v), terms))
        return None

    return rewritten(p, avoid, total=write)


def near_the_step(p: Poly, tables: Tables, avoid: Collection[Symbol]) -> Poly:
    """`p` with the sums written out that run over two or three positions beside a loop's counter."""

    def write(variables: tuple[Symbol, ...], body: Poly) -> Poly | None:
        guard = body.terms[0][0].guard if len(body.terms) == 1 else ()
        for v, above, below in itertools.product(variables, sorted(guard, key=ix.key_of), guard):
            low, gap = v.ix - above, above + below
            beside = ix.symbols_of(low)
            if isinstance(gap, int) and gap <= 2 and beside and all(s.kind == "loop" for s in beside):
                terms = al.join(al.substitute(body, {v: low + k}) for k in range(gap + 1))
                return al.settle(binding.bind(tuple(u for u in variables if u is not v), terms))
        return None

    return rewritten(p, avoid, total=write) if any(s.kind == "loop" for s in p.symbols) else p


def reordered(p: Poly, tables: Tables, avoid: Collection[Symbol]) -> Poly:
    """`p` with each `Σ f(order[k])` as `Σ f(k)`, where `order` is a whole ranking or a table that permutes."""

    def reorder(variables: tuple[Symbol, ...], body: Poly) -> Poly | None:
        for f in sorted(factors(body), key=lambda f: f.key) if len(body.terms) == 1 else ():
            v = next((v for v in variables if f.index == (v.ix,)), None)
            if v is None or (extent := _permuted(f, tables)) is None or any(v in q.symbols for q in f.args):
                continue
            t, whole = body.terms[0][0], tidy(frozenset([v.ix, extent - 1 - v.ix]))
            if t.bound or not whole or not whole <= t.guard or not f.symbols <= body.symbols:
                continue
            taken = {*avoid, *body.symbols, *variables}
            (place,) = fresh(taken, [((0,), (extent - 1,))])
            rest = al.scale(al.monomial(t.guard - whole, t.powers), body.terms[0][1])
            rest = replaced(rest, [f.name], {f: al.from_index(place.ix)}.get, {*taken, place})
            if v not in rest.symbols:
                rest = al.guarded(whole, al.substitute(rest, {place: v.ix}))
                return al.settle(binding.bind(variables, rest))
        return None

    return rewritten(p, avoid, total=reorder) if any(_permuted(f, tables) is not None for f in factors(p)) else p


def _permuted(f: Factor, tables: Tables) -> Ix | None:
    """The length of the permutation of which a factor is an entry, if it is one."""
    if f.name == "load" and (table := tables.get(f.tag)) is not None:
        return len(table) if table.ndim == 1 and np.array_equal(np.sort(table), np.arange(len(table))) else None
    return f.ranked
