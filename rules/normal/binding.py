"""Summing over index variables. Only one-to-one changes of variables and exact counts are used.

A sum runs over all integers, with its range in the guard. Its variables are changed until the arrays
are read at the plainest indices, so a reshaped, shifted, flipped or tiled sum ends in the same term.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from hypergraph import index as ix
from hypergraph.index import Floor, Ix, Shape, Symbol, key_of, linear_in, symbols_of
from rules.normal import algebra
from rules.normal.guards import implies, plain, span, tidy
from rules.normal.terms import (
    Captured,
    Guard,
    Poly,
    Term,
    TooHard,
    bound_name,
    data_of,
    free_symbols,
    fresh,
    height_of,
    poly,
    term,
    tick,
)

Variables = tuple[Symbol, ...]
_MAX_DEPTH = 60
_MAX_ORDERS = 24


def total(variables: Sequence[Symbol], body: Poly) -> Poly:
    """The sum of a finite `body` over the ranges of the variables."""
    ranges = frozenset(x for v in variables for x in v.facts())
    unbounded = fresh({*body.symbols, *variables}, [((), ())] * len(variables))
    renaming = {old: new.ix for old, new in zip(variables, unbounded, strict=True)}
    inside = frozenset(ix.substitute(x, renaming) for x in ranges)
    return algebra.settle(bind(tuple(unbounded), algebra.guarded(inside, algebra.substitute(body, renaming))))


def bind(variables: Variables, body: Poly, depth: int = 0) -> Poly:
    """The sum of `body` over all integers, for variables that have no bounds of their own."""
    if not variables:
        return body
    if depth > _MAX_DEPTH:
        raise TooHard("a sum has no plain form")
    parts = []
    for t, c in body.terms:
        if t.bound:
            inner, summand = algebra.opened(t, variables)
            parts.append(algebra.scale(bind(variables + inner, summand, depth + 1), c))
        else:
            parts.append(algebra.scale(_close(variables, t, depth + 1), c))
    return algebra.join(parts)


@lru_cache(1 << 16)
def _close(variables: Variables, t: Term, depth: int) -> Poly:
    tick()
    for step in (_pin, _split, _count):
        for v in variables:
            if (simpler := step(v, variables, t)) is not None:
                return bind(*simpler, depth)
    values, order = _straighten(variables, t)
    if len(order) < len(variables) and any(values[v] != v.ix for v in variables) and depth < _MAX_DEPTH // 2:
        # Some variable has left the indices, so it may now be counted.
        straight = algebra.rebuilt(t.guard, t.powers, values)
        if any(_count(v, variables, u) for u, _ in straight.terms for v in variables if not u.bound):
            return bind(variables, straight, depth)
    order += [v for v in variables if v not in order]
    used = [f.height for f, _ in t.powers if not f.symbols.isdisjoint(variables)]
    around = [x for x in t.guard if not symbols_of(x).isdisjoint(variables)]
    height = 1 + max([*used, height_of(around), height_of(values.values())])
    bound = [bound_name(height, k) for k in range(len(order))]
    if not t.symbols.isdisjoint(bound):
        raise Captured("a variable would be captured")
    names = {v: b.ix for v, b in zip(order, bound, strict=True)}
    closed = algebra.rebuilt(t.guard, t.powers, {v: ix.substitute(values[v], names) for v in variables})
    if any(u.bound for u, _ in closed.terms):
        return bind(variables, algebra.rebuilt(t.guard, t.powers, values), depth)
    return poly((term(u.guard, u.powers, bound), c) for u, c in closed.terms)


def _without(variables: Variables, v: Symbol) -> Variables:
    return tuple(u for u in variables if u is not v)


def pinned(guard: Guard, v: Symbol) -> Ix | None:
    """The one value that a variable can have where the guard holds."""
    for x in sorted(guard, key=lambda x: (len(ix.terms_of(x)), key_of(x))):
        if v in symbols_of(x) and (line := linear_in(x, v)) and line[0] in (1, -1) and implies(guard, -x):
            return -line[0] * line[1]
    low, high = span(guard, v)
    return int(low) if low == high else None


def _pin(v: Symbol, variables: Variables, t: Term) -> tuple[Variables, Poly] | None:
    value = pinned(t.guard, v)
    return None if value is None else (_without(variables, v), algebra.rebuilt(t.guard, t.powers, {v: value}))


def digits(v: Symbol, t: Term, avoid: Iterable[Symbol]) -> tuple[Symbol, Symbol, Ix] | None:
    """A high and a low digit, and `v` in terms of them, such that some division of `v` disappears."""
    floors = {a for _, index in t.reads for x in index if v in symbols_of(x) for a in ix.atoms_of(x)}
    for atom in sorted(a for a in floors if isinstance(a, Floor) and v in a.symbols and a.symbols <= t.symbols):
        line = linear_in(atom.top, v)
        if line is None or not isinstance(slope := line[0], int) or not slope:
            continue
        if (base := ix.exact_quotient(atom.bottom, abs(slope))) is None:
            continue
        high, low = fresh({*t.symbols, *avoid}, [((), ()), ((0,), (base - 1,))])
        value = (base * high.ix + low.ix - (line[1] if abs(slope) == 1 else 0)) * (1 if slope > 0 else -1)
        left = ix.atoms_of(atom.substitute({v: value}))
        if not any(isinstance(a, Floor) and low in a.symbols for a in left):
            return high, low, value
    return None


def _split(v: Symbol, variables: Variables, t: Term) -> tuple[Variables, Poly] | None:
    if (found := digits(v, t, variables)) is None:
        return None
    high, low, value = found
    body = algebra.rebuilt(t.guard, t.powers, {v: value})
    (loose,) = fresh({*t.symbols, *variables, high, low}, [((), ())])
    inside = frozenset(ix.substitute(x, {low: loose.ix}) for x in low.facts())
    return (*_without(variables, v), high, loose), algebra.guarded(inside, algebra.substitute(body, {low: loose.ix}))


def _count(v: Symbol, variables: Variables, t: Term) -> tuple[Variables, Poly] | None:
    """Sum over a variable that only the guard holds: multiply by the number of its values."""
    if any(v in f.symbols for f, _ in t.powers) or any(v in d.symbols for d in data_of(t.guard)):
        return None
    others, ends = _without(variables, v), _ends(t.guard, v)
    if ends is not None:
        lows, highs = ends
        rest = [x for x in t.guard if v not in symbols_of(x)]
        pieces: list[tuple[Guard, Ix]]
        if (only := next((low for low in lows if low in highs), None)) is not None:
            left = (ix.substitute(x, {v: only}) for x in t.guard)
            pieces = [(frozenset(plain(x) for x in left if not ix.nonnegative(x)), 1)]
        elif t.is_member:
            pieces = [(frozenset([*rest, *(plain(high - low) for low in lows for high in highs)]), 1)]
        else:
            pieces = [
                (frozenset(map(plain, [*rest, high - low, *is_low, *is_high])), high - low + 1)
                for low, is_low in _extremes(lows, 1)
                for high, is_high in _extremes(highs, -1)
            ]
        atoms = [a for guard, size in pieces for x in (*guard, size) for a in ix.atoms_of(x)]
        if not any(isinstance(a, Floor) and not a.symbols.isdisjoint(others) for a in atoms):
            counted = (algebra.mul(algebra.monomial(g, t.powers), algebra.from_index(size)) for g, size in pieces)
            return others, algebra.join(counted)
    low, high = span(t.guard, v)
    if high - low < 4:
        return others, algebra.join(algebra.rebuilt(t.guard, t.powers, {v: k}) for k in range(int(low), int(high) + 1))
    return None


def _ends(guard: Guard, v: Symbol) -> tuple[list[Ix], list[Ix]] | None:
    """The guard's lower and upper bounds on a variable."""
    lows: list[Ix] = []
    highs: list[Ix] = []
    for x in sorted((x for x in guard if v in symbols_of(x)), key=key_of):
        if (line := linear_in(x, v)) is None:
            return None
        slope, rest = line
        if ix.interval(slope)[0] > 0:
            lows.append((slope - 1 - rest) // slope)
        elif ix.interval(slope)[1] < 0:
            highs.append(rest // -slope)
        else:
            return None
    return (lows, highs) if lows and highs else None


def _extremes(values: Sequence[Ix], sign: int) -> Iterable[tuple[Ix, list[Ix]]]:
    """Each value, with the conditions under which it is the first of the largest (or smallest)."""
    for k, value in enumerate(values):
        yield value, [sign * (value - other) - (j < k) for j, other in enumerate(values) if j != k]


def _straighten(variables: Variables, t: Term) -> tuple[dict[Symbol, Ix], list[Symbol]]:
    """A unimodular change of variables that brings the indices to Hermite form, and the order of its pivots."""
    groups: dict[str, set[Shape]] = {}
    for place, index in t.reads:
        if place[0] != "~" and not free_symbols(index).isdisjoint(variables):
            groups.setdefault(place, set()).add(tuple(_outer_part(x, t.symbols) for x in index))
    tied = [sorted(groups[place], key=lambda index: [*map(key_of, index)]) for place in sorted(groups)]
    if math.prod(math.factorial(len(group)) for group in tied) > _MAX_ORDERS:
        return _hermite(variables, [x for group in tied for index in group for x in index])
    # Reads in like places have no order of their own, so each order is tried and the least outcome kept.
    orders = itertools.product(*map(itertools.permutations, tied))
    choices = [_hermite(variables, [x for group in order for index in group for x in index]) for order in orders]

    def outcome(choice: tuple[dict[Symbol, Ix], list[Symbol]]) -> tuple[object, ...]:
        names = {v: bound_name(0, k).ix for k, v in enumerate(choice[1])}
        values = {v: ix.substitute(x, names) for v, x in choice[0].items()}
        reads = [sorted([key_of(ix.substitute(x, values)) for x in index] for index in group) for group in tied]
        guard = tidy(frozenset(ix.substitute(x, values) for x in t.guard if not data_of([x]))) or ()
        return reads, sorted(map(key_of, guard))

    return choices[0] if len(choices) == 1 else min(choices, key=outcome)


def _outer_part(x: Ix, visible: frozenset[Symbol]) -> Ix:
    """An index without what depends on the data or on variables that are bound further in."""
    kept = ((m, c) for m, c in ix.terms_of(x) if all(a.symbols <= visible and not data_of([a.ix]) for a in m))
    return ix.from_terms(kept)


def _hermite(variables: Variables, forms: Sequence[Ix]) -> tuple[dict[Symbol, Ix], list[Symbol]]:
    values: dict[Symbol, Ix] = {v: v.ix for v in variables}
    order: list[Symbol] = []

    def change(v: Symbol, value: Ix) -> None:
        values.update({u: ix.substitute(x, {v: value}) for u, x in values.items()})

    for form in forms:
        while len(order) < len(variables):
            x = ix.substitute(form, values)
            lines = {v: linear_in(x, v) for v in variables if v not in order and v in symbols_of(x)}
            slopes = {v: line[0] for v, line in lines.items() if line and symbols_of(line[0]).isdisjoint(variables)}
            if not lines or len(slopes) < len(lines):
                break
            pivot = min(slopes, key=lambda v: (not isinstance(slopes[v], int), min(map(abs, ix.interval(slopes[v])))))
            slope = slopes[pivot]
            if ix.interval(slope)[1] < 0:
                change(pivot, -pivot.ix)
                continue
            # Subtracting anything that does not hold the pivot from it is one-to-one on the integers.
            shift = ix.from_terms(_quotient(m, c, slope) for m, c in ix.terms_of(x - slope * pivot.ix))
            change(pivot, pivot.ix - shift)
            if len(slopes) == 1 or shift == 0:
                order.append(pivot)
                break
    return values, order


def _quotient(monomial: tuple[ix.Atom, ...], c: int, slope: Ix) -> tuple[tuple[ix.Atom, ...], int]:
    if isinstance(slope, int):
        return monomial, c // slope
    parts = ix.terms_of(ix.exact_quotient(ix.from_terms([(monomial, c)]), slope) or 0)
    return parts[0] if len(parts) == 1 else ((), 0)
