"""Identities that have no place in a normal form, as they would make it large, but may make a difference vanish."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from fractions import Fraction

from hypergraph import index as ix
from hypergraph.index import Symbol
from hypergraph.inequalities import Row, solvable
from rules.normal import algebra as al
from rules.normal import binding
from rules.normal import functions as fn
from rules.normal.guards import cells, implies, span, tidy
from rules.normal.order import core
from rules.normal.rankings import by_counting, is_inverse
from rules.normal.rewriting import factors, replaced, rewritten
from rules.normal.terms import (
    ALWAYS,
    ONE,
    UNIT,
    ZERO,
    Factor,
    Guard,
    Number,
    Poly,
    Powers,
    Term,
    data_of,
    datum,
    factor,
    free_symbols,
    fresh,
    number,
    poly,
    single,
)
from rules.signs import NONZERO

Decided = tuple[tuple[Poly, int], ...]
"""Values whose signs have been chosen."""

_MAX_MULTIPLE = 12


def expanded(p: Poly) -> Poly | None:
    """`p` after the first family of identities that changes it, if any does."""
    inside = factors(p)
    rankings = [f for f in sorted(inside, key=lambda f: f.key) if len(f.args) == 1]
    extents = {f.tag: f.ranked for f in rankings if f.ranked is not None and not is_inverse(f)}
    orders = {
        f.args: f for f in rankings if f.ranked is not None and f.args[0].symbols <= p.symbols | free_symbols(f.binds)
    }
    waves = ("sin", "cos")
    identities: list[tuple[Collection[str], Callable[[Factor], Poly | None]]] = [
        (["sup"], _flattened),
        (["sup"], _taken_apart),
        (["sup"], _peeled),
        *((["sup"], functools.partial(_attained, tag, extent)) for tag, extent in extents.items()),
        *((al.TESTS, functools.partial(by_counting, f)) for f in orders.values()),
        (al.TESTS, _sign_of_product),
        (waves, functools.partial(_angle_sum, _units(f.args[0] for f in inside if f.name in waves))),
    ]
    for names, identity in identities:
        if (changed := replaced(p, names, identity, p.symbols)) is not p:
            return changed
    return next((changed for last in (_pythagoras, _symmetric) if (changed := last(p)) is not p), None)


def _sets(elements: Poly) -> Iterator[tuple[tuple[Symbol, ...], Guard, Poly]]:
    """Each part of a set: its variables, where they range, and the value of a member."""
    for t, _ in elements.terms:
        variables, body = al.opened(t, elements.symbols) if t.bound else ((), poly([(t, 1)]))
        for u, _ in body.terms:
            yield variables, u.guard, u.powers[0][0].args[0]


def _largest(variables: tuple[Symbol, ...], guard: Guard, elements: Poly) -> Poly:
    return fn.remake(factor("sup"), (), [al.settle(binding.bind(variables, al.guarded(guard, elements)))], 1)


def _flattened(f: Factor) -> Poly | None:
    """A maximum of maxima is one maximum. A `sup` only ever stands where its set has members."""
    parts, changed = [], False
    for variables, guard, value in _sets(f.args[0]):
        inner = [
            (t, c)
            for t, c in value.terms
            if c > 0 and not t.bound and [(g.name, e) for g, e in t.powers] == [("sup", 1)]
        ]
        elements = fn.members(value)
        if len(inner) == 1 and not inner[0][0].guard:
            (t, c), changed = inner[0], True
            rest, nested = al.sub(value, poly(inner)), t.powers[0][0].args[0]
            opened = [al.opened(u, {*value.symbols, *variables, *f.symbols}) for u, _ in nested.terms]
            elements = al.join(
                binding.bind(own, al.guarded(u.guard, fn.members(al.add(rest, al.scale(u.powers[0][0].args[0], c)))))
                for own, body in opened
                for u, _ in body.terms
            )
        parts.append(binding.bind(variables, al.guarded(guard, elements)))
    return _largest((), frozenset(), al.join(parts)) if changed else None


def _taken_apart(f: Factor) -> Poly | None:
    """The maximum of a union is the larger of the maxima of its parts."""
    terms = [t for t, _ in f.args[0].terms]
    if not 1 < len(terms) <= 4 or not all(map(fn.occupied, terms)):
        return None
    parts = [_largest((), frozenset(), poly([(t, 1)])) for t in terms]
    return functools.reduce(lambda a, b: al.add(b, fn.relu(al.sub(a, b))), parts)


def _peeled(f: Factor) -> Poly | None:
    """The maximum of an increasing function is that function of the maximum."""
    match list(_sets(f.args[0])):
        case [(variables, guard, value)] if variables:
            inner, outer = core(value, variables, strict=False)
            return None if inner is value else outer(_largest(variables, guard, fn.members(inner)))
    return None


def _attained(tag: object, extent: ix.Ix, f: Factor) -> Poly | None:
    """The maximum of a vector is its entry at the position that a top-k puts first."""
    match list(_sets(f.args[0])):
        case [((v,), guard, value)] if guard == tidy(frozenset([v.ix, extent - 1 - v.ix])):
            (position,) = fresh(value.symbols, [((0,), (extent - 1,))])
            vector, _ = core(al.substitute(value, {v: position.ix}), [position], strict=True)
            first = datum(single(al.application(tag, (0,), [position], [vector])), (0,), (extent - 1,))
            return al.substitute(value, {v: first})
    return None


def _sign_of_product(f: Factor) -> Poly | None:
    """The sign of a product is the product of the signs."""
    _, common, rest = fn.content(f.args[0], lambda g, e: e == int(e))
    parts = [(single(g), int(e)) for g, e in common] + [(rest, 1)]
    if not common or (parts[0][1] == 1 and len(common) == 1 and rest.number is not None):
        return None
    signs = [(fn.positive(q), fn.positive(al.scale(q, -1)), e) for q, e in parts]
    nonzero = al.mul(*(al.add(up, down) for up, down, _ in signs))
    sign = al.mul(*(al.add(up, al.scale(down, (-1) ** abs(e))) for up, down, e in signs))
    return al.complement(nonzero) if f.name == "zero" else al.scale(al.add(nonzero, sign), Fraction(1, 2))


def summands(p: Poly, avoid: Collection[Symbol]) -> list[Poly] | None:
    """What the sums in `p` add up, with those over equally many variables taken together, if there are sums."""
    groups: dict[int, list[Poly]] = {}
    for t, c in p.terms:
        variables = fresh({*avoid, *p.symbols}, [((), ())] * len(t.bound))
        renaming = {
            old: new.ix for old, new in zip(sorted(t.bound, key=lambda v: span(t.guard, v)), variables, strict=True)
        }
        groups.setdefault(len(t.bound), []).append(al.scale(al.rebuilt(t.guard, t.powers, renaming), c))
    return [al.join(group) for group in groups.values()] if any(groups) else None


def generalised(p: Poly, guard: Guard, avoid: Collection[Symbol]) -> tuple[Poly, Guard] | None:
    """`p` and the guard, with a new variable for an integer of the data that the guard says something about."""
    for unknown in sorted(set(data_of(guard))):
        f = unknown.value.factor
        if f and f.name in ("load", "apply") and f in factors(p):
            (v,) = fresh({*avoid, *p.symbols}, [(unknown.lows, unknown.highs)])
            scope = {*avoid, *p.symbols, v}
            change = functools.partial(replaced, names=[f.name], change={f: al.from_index(v.ix)}.get, avoid=scope)
            holds = change(al.monomial(guard, ()))
            if len(holds.terms) == 1 and (changed := change(p)) is not p:
                return changed, holds.terms[0][0].guard
    return None


def _symmetric(p: Poly) -> Poly:
    """`p` without the sums that cancel once variables that play the same part may change places."""
    groups: dict[tuple[tuple[Symbol, ...], Powers], list[tuple[Term, Number]]] = {}
    for t, c in p.terms:
        groups.setdefault((t.bound, t.powers), []).append((t, c))
    kept = []
    for (bound, powers), group in groups.items():
        pieces: list[tuple[Guard, Number]] = []
        if len(group) > 1 and 1 < len(bound) <= 5:
            variables = [v.ix for v in fresh(p.symbols, [((), ())] * len(bound))]
            orders = [dict(zip(bound, order, strict=True)) for order in itertools.permutations(variables)]
            bodies = [al.rebuilt(ALWAYS, powers, order) for order in orders]
            for order in (order for order, body in zip(orders, bodies, strict=True) if body is bodies[0]):
                guards = [(tidy(frozenset(ix.substitute(x, order) for x in t.guard)), c) for t, c in group]
                pieces += [(guard, c) for guard, c in guards if guard is not None]
        kept += [] if len(pieces) > len(group) and not cells(pieces, count=True) else group
    return poly(kept)


def _units(angles: Iterator[Poly]) -> dict[str, Fraction]:
    """For each kind of term in some angles, the largest number of which all its coefficients are multiples."""
    units: dict[str, Fraction] = {}
    for t, c in (pair for angle in angles for pair in angle.terms):
        a, b = units.get(t.skeleton, Fraction(0)), Fraction(c)
        units[t.skeleton] = Fraction(math.gcd(a.numerator, b.numerator), math.lcm(a.denominator, b.denominator))
    return units


def _angle_sum(units: Mapping[str, Fraction], f: Factor) -> Poly | None:
    """The sine or cosine of a sum, in terms of those of its parts. Quarter turns are known exactly."""
    cos, sin, count = ONE, ZERO, 0
    for t, c in f.args[0].terms:
        unit = units.get(t.skeleton) or abs(Fraction(c))
        if poly([(t, 1)]) is single(fn.PI) and (2 * c) % 1 == 0:
            steps, count = [(ZERO, ONE)] * int(2 * c % 4), count + 2
        else:
            times = Fraction(c) / unit
            times = times if times.denominator == 1 and abs(times) <= _MAX_MULTIPLE else Fraction(1)
            part = poly([(t, c / abs(times))])
            steps = [(fn.unknown("cos", part), fn.unknown("sin", part))] * int(abs(times))
            count += len(steps)
        for a, b in steps:
            cos, sin = al.sub(al.mul(cos, a), al.mul(sin, b)), al.add(al.mul(sin, a), al.mul(cos, b))
    return None if count <= 1 else cos if f.name == "cos" else sin


def _pythagoras(p: Poly) -> Poly:
    """`p` with each squared sine written as one less a squared cosine."""

    def change(f: Factor, e: Number) -> Poly | None:
        if e < 2 or e != int(e):
            return None
        square = al.complement(single(factor("cos", *f.args), 2))
        return al.mul(fn.power(square, e // 2), fn.power(single(f), e % 2))

    return rewritten(p, p.symbols, ["sin"], change)


def by_sign(p: Poly, guard: Guard, decided: Decided) -> Iterator[tuple[Poly, Guard, Decided]] | None:
    """`p` in each case that the sign of one compared value leaves possible, or None if nothing is compared."""
    settled = {q for q, _ in decided}
    tests = [f for f in factors(p) if f.name in al.TESTS and f.symbols <= p.symbols and f.args[0] not in settled]
    if (
        any(f.name in al.TESTS and f.args[0] in settled for f in factors(p))
        and (again := _given(p, decided))[0] is not p
    ):
        return iter([(*again, decided)])
    if not tests:
        return None
    q = min(tests, key=lambda f: (len(factors(f.args[0])), f.key)).args[0]
    choices = [(*decided, (q, sign)) for sign in (1, -1, 0) if sign in fn.signs(q)]
    possible = (choice for choice in choices if _consistent(choice) and _given(indicator(guard), choice)[0] is not ZERO)
    return ((*_given(p, choice), choice) for choice in possible)


def _given(p: Poly, decided: Decided) -> tuple[Poly, Guard]:
    """`p` where the signs are as decided, and what the last of them means for guards."""
    signs, (q, sign) = dict(decided), decided[-1]
    avoid = p.symbols.union(*(value.symbols for value in signs))

    def change(f: Factor) -> Poly | None:
        known = signs.get(f.args[0])
        if f.name == "recip?" and known is None and f.symbols <= avoid:
            return None if _consistent((*decided, (f.args[0], 0))) else fn.power(f.args[0], -1, NONZERO)
        if known is None or f.name in al.TESTS:
            return None if known is None else number(known == (f.name == "pos"))
        if f.name == "recip?":
            return fn.power(f.args[0], -1, frozenset([known])) if known else None
        return fn.power(f.args[0], Fraction(str(f.tag)), frozenset([known])) if known == 1 else None

    p = replaced(p, (*al.TESTS, "recip?", "root?"), change, avoid)
    for t, c in q.terms if sign == 0 else ():
        rest = al.sub(q, poly([(t, c)]))
        if (unknown := poly([(t, 1)]).factor) and unknown not in factors(rest):
            value = al.scale(rest, -1 / Fraction(c))
            p = replaced(p, [unknown.name], {unknown: value}.get, avoid)
            break
    truths = {name: datum(single(factor(name, q)), (0,), (1,)) for name in al.TESTS}
    return p, frozenset(x - 1 if sign == (name == "pos") else -x for name, x in truths.items())


def by_magnitude(p: Poly, guard: Guard, decided: Decided) -> Iterator[Poly] | None:
    """`p` where a factor under a root or a logarithm is zero, a positive number, and minus one, as far as it can be."""
    signs = dict(decided)
    inside = [f.args[0] for f in factors(p) if f.name in ("log", "base", "root?", "recip?")]
    common = {f for q in inside for f, _ in fn.content(q, lambda f, e: f.name == "load")[1]}
    unsure = [f for f in common if f.symbols <= p.symbols and -1 in fn.signs(single(f))]
    if not unsure:
        return None
    unknown = min(unsure, key=lambda f: f.key)
    size = single(factor("load", tag=(("magnitude", unknown.tag), (1,)), index=unknown.index))
    possible = [signs[single(unknown)]] if single(unknown) in signs else sorted(fn.signs(single(unknown)))
    avoid = p.symbols | free_symbols(guard)

    def at(q: Poly, sign: int) -> Poly:
        return replaced(q, ["load"], {unknown: al.scale(size, sign)}.get, avoid)

    return (at(p, sign) for sign in possible if at(indicator(guard), sign) is not ZERO)


def indicator(guard: Guard) -> Poly:
    """The product of the comparisons that a guard holds as unknowns. It is one wherever the guard holds."""
    result = ONE
    for unknown in sorted(set(data_of(guard))):
        if (f := unknown.value.factor) and f.name in al.TESTS:
            if implies(guard, unknown.ix - 1):
                result = al.mul(result, unknown.value)
            elif implies(guard, -unknown.ix):
                result = al.mul(result, al.complement(unknown.value))
    return result


def _consistent(decided: Decided) -> bool:
    """False only if no reals have these signs. Each term counts as an unknown of its own.

    With the number one as a positive unknown the system is homogeneous, so if the reals solve it, integers do.
    """
    columns: dict[Term, int] = {UNIT: 1}
    for q, _ in decided:
        for t, _ in q.terms:
            columns.setdefault(t, len(columns) + 1)
    rows: list[Row] = []
    claims = [(q, frozenset([sign])) for q, sign in decided] + [(u := poly([(t, 1)]), fn.signs(u)) for t in columns]
    for q, signs in claims:
        whole = al.scale(q, math.lcm(*(c.denominator for _, c in q.terms)))
        for side in (1, -1):
            if -side not in signs:
                rows.append({0: -(0 not in signs), **{columns[t]: side * int(c) for t, c in whole.terms}})
    return solvable(rows)
