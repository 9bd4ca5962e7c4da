"""Sums, products, substitution and case splits of normal forms."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

from hypergraph import index as ix
from hypergraph.index import Ix, Symbol
from rules.normal import binding, functions, rankings
from rules.normal.guards import cells, implies, negate, possible, tidy
from rules.normal.terms import (
    ALWAYS,
    INF,
    MINUS_INF,
    ONE,
    UNIT,
    ZERO,
    Captured,
    Factor,
    Guard,
    Number,
    Poly,
    Powers,
    Term,
    TooHard,
    bound_name,
    factor,
    free_symbols,
    fresh,
    number,
    poly,
    single,
    term,
    tick,
)

Values: TypeAlias = tuple[tuple[Symbol, Ix], ...]
MAX_CASES = 2000
TESTS = ("pos", "zero")
"""The factors that are one where their argument is positive, or zero, and are zero elsewhere."""


def scale(p: Poly, c: Number) -> Poly:
    if c == 1:
        return p
    return poly((t, d * c if _is_finite(t) else d * ((c > 0) - (c < 0))) for t, d in p.terms)


def _is_finite(t: Term) -> bool:
    return t.powers != INF.terms[0][0].powers


def join(parts: Iterable[Poly]) -> Poly:
    """The sum of parts that are finite, or that hold under disjoint guards."""
    return poly(pair for p in parts for pair in p.terms)


def add(*parts: Poly) -> Poly:
    if all(p.is_finite for p in parts):
        return join(parts)
    return by_cases(lambda *ps: MINUS_INF if MINUS_INF in ps else INF if INF in ps else join(ps), *parts)


def sub(a: Poly, b: Poly) -> Poly:
    return add(a, scale(b, -1))


def mul(*parts: Poly) -> Poly:
    result = ONE
    for p in parts:
        result = _product(result, p) if result.is_finite and p.is_finite else by_cases(_unbounded_product, result, p)
    return result


def _unbounded_product(a: Poly, b: Poly) -> Poly:
    if a.is_finite and b.is_finite:
        return _product(a, b)
    a, b = (b, a) if a.is_finite else (a, b)
    above, below = functions.positive(b), functions.positive(scale(b, -1))
    return join([functions.select(above, a, ZERO), functions.select(below, scale(a, -1), ZERO)])


def _product(a: Poly, b: Poly) -> Poly:
    if a is ONE or b is ONE:
        return b if a is ONE else a
    tick(len(a.terms) * len(b.terms) // 8)
    return poly((u, c * d * e) for s, c in a.terms for t, d in b.terms for u, e in _term_product(s, t).terms)


@lru_cache(1 << 16)
def _term_product(s: Term, t: Term) -> Poly:
    s, t = (t, s) if t.bound or s is UNIT else (s, t)
    if t is UNIT:
        return poly([(s, 1)])
    if not s.bound:
        return monomial(s.guard | t.guard, s.powers + t.powers)
    if not t.bound and not t.guard and t.symbols.isdisjoint(s.bound):
        own = dict(s.powers)
        # A whole power of a sum would be multiplied out, and may bring bound variables of its own.
        if not any(f.name == "base" and e + own.get(f, 0) >= 1 for f, e in t.powers):
            return poly((term(u.guard, u.powers, s.bound), c) for u, c in monomial(s.guard, s.powers + t.powers).terms)
    variables, body = opened(s, t.symbols)
    return binding.bind(variables, _product(body, poly([(t, 1)])))


def monomial(guard: Guard, powers: Iterable[tuple[Factor, Number]]) -> Poly:
    """A guarded product of powers, with like factors combined."""
    tidied = tidy(guard) if guard else guard
    if tidied is None:
        return ZERO
    exponents: dict[Factor, Number] = {}
    for f, e in powers:
        exponents[f] = 1 if f.name in TESTS else exponents.get(f, 0) + e
    whole = ONE
    for f, e in exponents.items():
        if f.name == "prime" and not 0 <= e < 1:
            whole, exponents[f] = scale(whole, functions.prime_power(f, math.floor(e))), e % 1
        elif f.name == "base" and e >= 1:
            whole, exponents[f] = mul(whole, *[f.args[0]] * math.floor(e)), e % 1
        elif f.name == "zero" and factor("pos", *f.args) in exponents:
            return ZERO
    return _product(poly([(term(tidied, [(f, e) for f, e in exponents.items() if e]), 1)]), whole)


def times(p: Poly, powers: Sequence[tuple[Factor, Number]]) -> Poly:
    """`p` times powers of factors that hold none of its bound variables. Exponents add before anything expands."""
    parts = []
    for t, c in p.terms:
        inner = [(f, e) for f, e in t.powers if not f.symbols.isdisjoint(t.bound)]
        outer = [(f, e) for f, e in t.powers if f.symbols.isdisjoint(t.bound)]
        parts.append(mul(poly([(term(t.guard, inner, t.bound), c)]), monomial(ALWAYS, [*outer, *powers])))
    return settle(join(parts))


def guarded(guard: Guard, p: Poly) -> Poly:
    """`p` where the guard holds, and zero elsewhere."""
    return _product(monomial(guard, ()), p) if guard else p


def from_index(x: Ix) -> Poly:
    parts = (scale(monomial(ALWAYS, [(factor("index", index=(a.ix,)), 1) for a in m]), c) for m, c in ix.terms_of(x))
    return join(parts)


def to_index(p: Poly) -> Ix | None:
    """The index expression that `p` is, if it is one."""
    total: Ix = 0
    for t, c in p.terms:
        if t.bound or t.guard or c != int(c) or any(f.name != "index" or e != int(e) or e < 0 for f, e in t.powers):
            return None
        total = total + int(c) * ix.product(f.index[0] for f, e in t.powers for _ in range(int(e)))
    return total


def substitute(p: Poly, values: Mapping[Symbol, Ix]) -> Poly:
    """Replace free index variables, and restore the normal form."""
    if p.symbols.isdisjoint(values):
        return p
    return settle(join(scale(_in_term(t, _relevant(values, t.symbols)), c) for t, c in p.terms))


def _relevant(values: Mapping[Symbol, Ix], symbols: frozenset[Symbol]) -> Values:
    return tuple(sorted(((s, values[s]) for s in symbols if s in values and values[s] != s.ix), key=lambda v: v[0].key))


def opened(t: Term, avoid: Iterable[Symbol] = (), values: Values = ()) -> tuple[tuple[Symbol, ...], Poly]:
    """What a term sums, with new free variables in the place of its bound ones."""
    avoid = {*avoid, *t.symbols, *free_symbols(x for _, x in values)}
    variables = fresh(avoid, [((), ())] * len(t.bound))
    renaming = dict(values) | {old: new.ix for old, new in zip(t.bound, variables, strict=True)}
    return tuple(variables), rebuilt(t.guard, t.powers, renaming)


def rebuilt(guard: Guard, powers: Powers, values: Mapping[Symbol, Ix]) -> Poly:
    """A guarded product after a substitution."""
    tidied = tidy(frozenset(ix.substitute(x, values) for x in guard))
    if tidied is None:
        return ZERO
    simple: list[tuple[Factor, Number]] = []
    others = ONE
    for f, e in powers:
        relevant = _relevant(values, f.symbols)
        if not relevant:
            simple.append((f, e))
            continue
        p = _in_factor(f, e, relevant)
        if len(p.terms) == 1 and p.terms[0][1] == 1 and not (t := p.terms[0][0]).bound and not t.guard:
            simple += t.powers
        else:
            others = _product(others, p)
    return _product(monomial(tidied, simple), others)


@lru_cache(1 << 16)
def _in_term(t: Term, values: Values) -> Poly:
    return binding.bind(*opened(t, (), values)) if values else poly([(t, 1)])


@lru_cache(1 << 16)
def _in_factor(f: Factor, exponent: Number, values: Values) -> Poly:
    inner = dict(values)
    index = tuple(ix.substitute(x, inner) for x in f.index)
    if f.name == "load":
        return single(factor("load", tag=f.tag, index=index), exponent)
    if f.name == "apply":
        moved = application(f.tag, index, *arguments(f, free_symbols(inner.values()), inner))
        return rankings.cancelled(moved) if exponent == 1 else single(moved, exponent)
    return functions.remake(f, index, [substitute(p, inner) for p in f.args], exponent)


def arguments(
    f: Factor, avoid: Iterable[Symbol], values: Mapping[Symbol, Ix] | None = None
) -> tuple[list[Symbol], list[Poly]]:
    """The arguments of an application after a substitution, with new free variables in the place of its bound ones."""
    old = [s for x in f.binds for s in ix.symbols_of(x) if s.kind == "local"]
    new = fresh(f.symbols.union(avoid), [(s.lows, s.highs) for s in old])
    renaming = {**(values or {}), **{a: b.ix for a, b in zip(old, new, strict=True)}}
    return new, [substitute(p, renaming) for p in f.args]


def application(tag: object, index: Sequence[Ix], variables: Sequence[Symbol], args: Sequence[Poly]) -> Factor:
    """Entry `index` of an unknown function of whole arrays, each given by its entry at `variables`."""
    height = 1 + max((p.height for p in args), default=0)
    names = {v: bound_name(height, k, v.highs).ix for k, v in enumerate(variables)}
    if any(not p.symbols.isdisjoint(free_symbols(names.values())) for p in args):
        raise Captured("a variable would be captured")
    closed = [substitute(p, names) for p in args]
    return factor("apply", *closed, tag=tag, index=tuple(index), binds=tuple(names.values()))


def free_constraints(t: Term) -> list[Ix]:
    return [x for x in t.guard if ix.symbols_of(x).isdisjoint(t.bound)]


def assume(p: Poly, context: Guard) -> Poly:
    """`p`, simplified for where the context holds."""
    parts = []
    for t, c in p.terms:
        if t.guard and possible(t.guard | context):
            kept = t.guard
            for x in sorted(t.guard, key=ix.key_of):
                # A bound variable keeps its range, so that the sum stays finite outside the context too.
                if ix.symbols_of(x).isdisjoint(t.bound) and implies(context, x):
                    kept = kept - {x}
            parts.append((term(kept, t.powers, t.bound), c))
        elif not t.guard:
            parts.append((t, c))
    return settle(poly(parts))


def cases(parts: Sequence[Poly], context: Guard = ALWAYS) -> Iterator[tuple[Guard, list[Poly]]]:
    """Disjoint guards that cover the context, each with the parts as they are there: free of outer guards."""
    stack, count = [(context, [assume(p, context) if context else p for p in parts])], 0
    while stack:
        guard, current = stack.pop()
        open_questions = [x for p in current for t, _ in p.terms if t.guard for x in free_constraints(t)]
        if not open_questions:
            yield guard, [p if p.is_finite else _infinite(p) for p in current]
            continue
        if (count := count + 1) > MAX_CASES:
            raise TooHard(f"there are more than {MAX_CASES:,} cases")
        question = min(open_questions, key=ix.key_of)
        for answer in (question, negate(question)):
            if (narrower := tidy(guard | {answer})) is not None:
                stack.append((narrower, [assume(p, narrower | {answer}) for p in current]))


def _infinite(p: Poly) -> Poly:
    # An infinity is only ever made under a guard that excludes every other term.
    (c,) = (c for t, c in p.terms if not _is_finite(t))
    return INF if c > 0 else MINUS_INF


def by_cases(function: Callable[..., Poly], *parts: Poly) -> Poly:
    """Apply a function that expects no outer guards, and so only finite values or `±INF` itself."""
    return settle(join(guarded(guard, function(*current)) for guard, current in cases(parts)))


@lru_cache(1 << 14)
def settle(p: Poly) -> Poly:
    """Combine terms that differ only in their guards, so that ranges that were split join up again."""
    for _ in range(8):
        if not any(t.guard for t, _ in p.terms):
            break
        groups: dict[tuple[tuple[Symbol, ...], Powers], list[tuple[Term, Number]]] = defaultdict(list)
        for t, c in p.terms:
            groups[t.bound, t.powers].append((t, c))
        parts = []
        for (bound, powers), group in groups.items():
            before = [(t.guard, c) for t, c in group]
            after = before if len(group) == 1 else cells(before, count=not group[0][0].is_member)
            for guard, c in after:
                t = term(guard, powers, bound)
                unchanged = not bound or any(guard == old for old, _ in before)
                parts.append(poly([(t, c)]) if unchanged else scale(binding.bind(*opened(t)), c))
        settled = _absorb(join(parts))
        if settled is p:
            break
        p = settled
    return poly((t, 1) for t, _ in p.terms) if p.terms and p.terms[0][0].is_member else p


def _absorb(p: Poly) -> Poly:
    """Move the end of a range by one, if the term that enters or leaves it stands beside the sum."""
    fewest: dict[str, int] = {}
    for t, _ in p.terms:
        fewest[t.skeleton] = min(len(t.bound), fewest.get(t.skeleton, len(t.bound)))
    present = dict(p.terms)
    for t, c in p.terms:
        for x in sorted(t.guard, key=ix.key_of) if len(t.bound) > fewest[t.skeleton] else ():
            for move in (1, -1) if not t.is_member else (1,):
                edge, moved = x + (move > 0), t.guard - {x} | {x + move}
                slab = tidy(t.guard - {x} | {edge, -edge})
                if slab is None or ix.symbols_of(x).isdisjoint(t.bound):
                    continue
                neighbour = scale(binding.bind(*opened(term(slab, t.powers, t.bound))), c * move)
                if neighbour.terms and all(u is not t and present.get(u) == d for u, d in neighbour.terms):
                    whole = scale(binding.bind(*opened(term(moved, t.powers, t.bound))), c)
                    return _absorb(join([p, poly([(t, -c)]), scale(neighbour, -1), whole]))
    return p


def complement(p: Poly) -> Poly:
    return settle(join([number(1), scale(p, -1)]))
