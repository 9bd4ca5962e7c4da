"""Deciding that two normal forms are the same function."""

from __future__ import annotations

import math

from hypergraph import index as ix
from hypergraph.index import Ix, Symbol
from hypergraph.wire import Array
from rules.normal import algebra as al
from rules.normal import binding, identities, sums
from rules.normal import functions as fn
from rules.normal.extremes import same_sets
from rules.normal.guards import span, tidy
from rules.normal.normaliser import Normaliser
from rules.normal.terms import ALWAYS, ONE, ZERO, Guard, Poly, free_symbols, fresh

_MAX_DEPTH = 32


def difference(
    normaliser: Normaliser, a: Array, b: Array, defined: tuple[bool, bool] = (False, False), context: Guard = ALWAYS
) -> Poly | None:
    """None if two arrays are equal wherever the context holds. Otherwise a difference that did not vanish."""
    for point, _ in normaliser.points(a.shape):
        if same_sets(normaliser, [(a, defined[0]), (b, defined[1])], point, context):
            continue
        left, right = normaliser.read(a, point, defined[0]), normaliser.read(b, point, defined[1])
        if (rest := _residue(normaliser, left, right, context, 0)) is not None:
            knows_more = normaliser.drop_idle_rectifiers() or normaliser.split_clamps()
            return difference(normaliser, a, b, defined, context) if knows_more else rest
    return None


def _residue(
    normaliser: Normaliser, a: Poly, b: Poly, context: Guard, depth: int, decided: identities.Decided = ()
) -> Poly | None:
    if a is b or tidy(context) is None:
        return None
    parts = [al.settle(al.sub(a, b))] if a.is_finite and b.is_finite else [a, b]
    for guard, current in al.cases(parts, context):
        if len(current) == 2 and current[0] is current[1]:
            continue
        if not all(p.is_finite for p in current):
            # Comparisons are unrelated unknowns in a guard, so the case may be one that cannot arise.
            arises = identities.indicator(guard)
            if arises is not ONE and _residue(normaliser, arises, ZERO, ALWAYS, depth + 1, decided) is None:
                continue
            return next(p for p in current if not p.is_finite)
        rest = current[0] if len(current) == 1 else al.assume(al.sub(*current), guard)
        if rest.terms and not _vanishes(normaliser, rest, guard, depth, decided):
            return rest
    return None


def _vanishes(normaliser: Normaliser, p: Poly, guard: Guard, depth: int, decided: identities.Decided) -> bool:
    """Whether `p` is zero where the guard holds, after one more change of view."""
    if depth >= _MAX_DEPTH:
        return False
    taken = free_symbols(guard).union(*(q.symbols for q, _ in decided))
    if (narrowed := _narrow(p, guard, taken)) is not None:
        values, extra = narrowed
        moved = frozenset(ix.substitute(x, values) for x in guard | extra)
        signs = tuple((al.substitute(q, values), sign) for q, sign in decided)
        return _residue(normaliser, al.substitute(p, values), ZERO, moved, depth + 1, signs) is None
    scope = p.symbols | taken
    views = (sums.looked_up, sums.reordered, sums.near_the_step)
    for view in (*views, sums.written_out) if normaliser.write_out else views:
        if (other := view(p, normaliser.tables, scope)) is not p:
            return _residue(normaliser, other, ZERO, guard, depth + 1, decided) is None
    if (changed := _cleared(p, guard) or identities.expanded(p)) is not None:
        return _residue(normaliser, changed, ZERO, guard, depth + 1, decided) is None
    if (general := identities.generalised(p, guard, taken)) is not None:
        return _residue(normaliser, general[0], ZERO, general[1], depth + 1, decided) is None
    inside = identities.summands(p, taken)
    if inside is not None and all(_residue(normaliser, q, ZERO, guard, depth + 1, decided) is None for q in inside):
        return True
    if (cases := identities.by_sign(p, guard, decided)) is not None:
        return all(_residue(normaliser, q, ZERO, guard | more, depth + 1, signs) is None for q, more, signs in cases)
    sizes = identities.by_magnitude(p, guard, decided)
    return sizes is not None and all(_residue(normaliser, q, ZERO, guard, depth + 1, decided) is None for q in sizes)


def _narrow(p: Poly, guard: Guard, taken: frozenset[Symbol]) -> tuple[dict[Symbol, Ix], Guard] | None:
    """A change of one free variable that covers the guard, and lets the indices see what the guard knows."""
    variables = sorted(s for s in p.symbols if s.kind == "local")
    for v in [*variables, *sorted(s for s in p.symbols if s.kind == "loop")]:
        if (value := binding.pinned(guard | frozenset(v.facts()), v)) is not None:
            return {v: value}, frozenset(v.facts())
    for v in variables:
        low, high = span(guard, v)
        if low > v.least or high < v.most:
            lows = (int(low),) if low > v.least else v.lows
            symbolic: list[Ix] = [x for x in v.highs if not isinstance(x, int)]
            highs = (int(high), *symbolic) if high < v.most else v.highs
            (boxed,) = fresh(p.symbols | taken, [(lows, highs)])
            return {v: boxed.ix}, frozenset(v.facts())
    for v in variables:
        for t, _ in p.terms:
            if v in t.symbols and (found := binding.digits(v, t, p.symbols | taken)) is not None:
                return {v: found[2]}, frozenset(v.facts())
    return None


def _cleared(p: Poly, guard: Guard) -> Poly | None:
    """`p` times one of its denominators, which is known not to be zero."""
    holders = [
        (f, e, t)
        for t, _ in p.terms
        for f, e in t.powers
        if f.name == "base" and e < 0 and f.symbols.isdisjoint(t.bound)
    ]
    for base in sorted({f for f, _, _ in holders}, key=lambda f: (-f.height, -len(f.reads), f.key)):
        if any(fn.occupied(t, guard) for f, _, t in holders if f is base):
            return al.times(p, [(base, math.ceil(-min(e for f, e, _ in holders if f is base)))])
    return None
