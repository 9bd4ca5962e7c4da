"""Powers, exponentials, logarithms, comparisons and maxima of normal forms, with their side conditions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from hypergraph.exact import Exact, Irrational
from hypergraph.index import Shape, Symbol, interval, key_of, nonnegative
from hypergraph.ops import POINTWISE
from hypergraph.signs import signs_between
from rules.normal import algebra as al
from rules.normal import binding
from rules.normal.guards import implies, negate
from rules.normal.terms import (
    ALWAYS,
    INF,
    MINUS_INF,
    ONE,
    UNIT,
    ZERO,
    Factor,
    Guard,
    Number,
    Poly,
    Powers,
    Term,
    TooHard,
    data_of,
    datum,
    factor,
    number,
    poly,
    single,
    term,
)
from rules.signs import FINITE, NONNEGATIVE, NONZERO, POSITIVE, Signs, sum_signs

UNDEFINED = single(factor("undefined"))
"""Stands for `1/0` and the like. Its value is zero, but no proof gets to use that."""
PI = factor("pi")


def constant(value: Exact) -> Poly:
    if isinstance(value, Fraction):
        return number(value)
    if isinstance(value, Irrational):
        size = _rational_power(abs(value.ratio), Fraction(1, value.root))
        rest = al.monomial(ALWAYS, [(PI, value.pi), (factor("log", number(2)), value.ln2)])
        return al.scale(al.mul(size, rest), 1 if value.ratio > 0 else -1)
    if math.isnan(value):
        raise TooHard("NaN is not an extended real")
    return INF if value > 0 else MINUS_INF


def prime_power(prime: Factor, exponent: int) -> Fraction:
    assert isinstance(prime.tag, int)
    if abs(exponent) > 4096:
        raise TooHard("a constant is too large")
    return Fraction(prime.tag) ** exponent


def _primes(value: Number) -> list[tuple[int, int]]:
    """Factors and their exponents. What trial division leaves is taken as a power of one more prime."""
    found = []
    for n, exponent in ((value.numerator, 1), (value.denominator, -1)):
        for p in range(2, 5000):
            while n % p == 0:
                found.append((p, exponent))
                n //= p
        for k in (2, 3):
            while n > 1 and (root := _whole_root(n, k)) ** k == n:
                n, exponent = root, exponent * k
        if n > 1:
            found.append((n, exponent))
    return found


def _whole_root(n: int, k: int) -> int:
    """The k-th root rounded down, by Newton's method from above."""
    root = 1 << (n.bit_length() // k + 1)
    while (lower := ((k - 1) * root + n // root ** (k - 1)) // k) < root:
        root = lower
    return root


@lru_cache(1 << 10)
def _rational_power(value: Number, exponent: Number) -> Poly:
    return al.monomial(ALWAYS, [(factor("prime", tag=p), e * exponent) for p, e in _primes(value)])


def _factor_signs(f: Factor, exponent: Number = 1) -> Signs:
    found = FINITE
    if f.name in ("exp", "prime", "pi") or (f.name == "log" and f.args[0].number is not None):
        found = POSITIVE
    elif f.name in (*al.TESTS, "root?", "exists"):
        found = NONNEGATIVE
    elif f.name == "load":
        assert isinstance(f.tag, tuple)
        found = frozenset(f.tag[1])
    elif f.name == "index":
        found = signs_between(*interval(f.index[0]))
    elif f.name in ("base", "recip?"):
        found = signs(f.args[0])
    if exponent != int(exponent):
        found &= NONNEGATIVE
    elif exponent % 2 == 0:
        found = frozenset(map(abs, found))
    return found & NONZERO if exponent < 0 else found


@lru_cache(1 << 14)
def signs(p: Poly, context: Guard = ALWAYS) -> Signs:
    """The signs that a finite value can have where the context holds."""
    found = frozenset([0])
    for t, c in p.terms:
        own = frozenset([1 if c > 0 else -1])
        for f, e in t.powers:
            own = frozenset(a * b for a in own for b in _factor_signs(f, e))
        own = sum_signs(own, own) | own if t.bound else own
        found = sum_signs(found, own if 0 in own or occupied(t, context) else own | {0})
    return found


def occupied(t: Term, context: Guard = ALWAYS) -> bool:
    """Whether the guard of a term certainly holds for some values of its bound variables."""
    if not t.guard:
        return True
    somewhere = exists(poly([(t, 1)]))
    return any(all(implies(context, x) for x in u.guard) for u, _ in somewhere.terms)


def exists(p: Poly) -> Poly:
    """One where the guard of some term holds for some values of its bound variables, and zero elsewhere."""
    nowhere = ONE
    for t, _ in p.terms:
        nowhere = al.settle(al.mul(nowhere, _nowhere(_widened(t, p), t.bound)))
    return al.complement(nowhere)


def _widened(t: Term, union: Poly) -> Guard:
    """A guard without the tests of data that only keep it apart from another: `a or (b and not a)` is `a or b`."""
    guard, others = t.guard, [u.guard for u, _ in union.terms if u is not t and u.bound == t.bound]
    for x in sorted(guard, key=key_of) if t.bound else ():
        if data_of([x]) and any(negate(x) in other and other - {negate(x)} <= guard - {x} for other in others):
            guard = guard - {x}
    return guard


@lru_cache(1 << 14)
def _nowhere(guard: Guard, bound: tuple[Symbol, ...]) -> Poly:
    result = ONE
    marked = term(guard, [(factor("member", ZERO), 1)], bound)
    for t, _ in binding.bind(*al.opened(marked)).terms:
        outer = frozenset(al.free_constraints(t))
        if t.bound:
            claim = poly([(term(t.guard - outer, t.powers, t.bound), 1)])
            outer |= {datum(single(factor("exists", claim)), (0,), (1,)) - 1}
        result = al.settle(al.mul(result, al.complement(al.monomial(outer, ()))))
    return result


def content(p: Poly, allowed: Callable[[Factor, Number], bool]) -> tuple[Fraction, Powers, Poly]:
    """`(c, m, q)` with `p = c · m · q`: a positive number, a product of allowed powers, and the rest."""
    tables = [dict(t.powers) for t, _ in p.terms]
    common = []
    for f in dict.fromkeys(f for table in tables for f in table):
        lowest = min(table.get(f, 0) for table in tables)
        holders = [t for (t, _), table in zip(p.terms, tables, strict=True) if table.get(f, 0) == lowest]
        if not lowest or not allowed(f, lowest) or any(not f.symbols.isdisjoint(t.bound) for t, _ in p.terms):
            continue
        # What an exponent says about a factor is known only where its term is not empty.
        if _factor_signs(f) == POSITIVE or (lowest > 0 and lowest == int(lowest)) or any(map(occupied, holders)):
            common.append((f, lowest))
    if common:
        # A test has no inverse, so it is struck out.
        tests = {f for f, _ in common if f.name in al.TESTS}
        p = poly((term(t.guard, [(f, e) for f, e in t.powers if f not in tests], t.bound), c) for t, c in p.terms)
        p = al.times(p, [(f, -e) for f, e in common if f not in tests])
    lead = abs(Fraction(_lead(p))) or Fraction(1)
    return lead, tuple(common), al.scale(p, 1 / lead)


def _lead(p: Poly) -> Number:
    """The coefficient by which a sum is scaled. The choice depends on indices as little as it can."""
    return min(p.terms, key=lambda pair: (pair[0] is not UNIT, pair[0].skeleton, pair[0].key))[1] if p.terms else 0


def is_positive(f: Factor, exponent: Number) -> bool:
    return _factor_signs(f) == POSITIVE or (exponent != int(exponent) and exponent < 0)


def power(p: Poly, exponent: Number, known: Signs = FINITE) -> Poly:
    """`p ** exponent`, where `p` is known to have one of these signs."""
    if exponent == int(exponent) and exponent >= 0:
        if exponent > 64:
            raise TooHard("an exponent is too large")
        return al.mul(*[p] * int(exponent))
    return al.by_cases(lambda q: _power(q, exponent, known), p)


@lru_cache(1 << 14)
def _power(p: Poly, exponent: Number, known: Signs) -> Poly:
    whole = exponent == int(exponent)
    if not p.is_finite:
        if p is MINUS_INF and not whole:
            raise TooHard("a root of −∞")
        return ZERO if exponent < 0 else INF
    if p is ZERO:
        return ZERO if exponent > 0 else UNDEFINED
    known &= signs(p)
    c, common, rest = content(p, lambda f, e: whole or is_positive(f, e) or (e != int(e) and known <= POSITIVE))
    if whole and _lead(rest) < 0:
        c, rest = -c, al.scale(rest, -1)
    result = number(c ** int(exponent)) if whole else _rational_power(c, exponent)
    for f, e in common:
        sure = known <= NONZERO or not whole or _factor_signs(f, e) <= NONZERO
        part = al.monomial(ALWAYS, [(f, e * exponent)]) if sure else single(factor("recip?", single(f, e)), -exponent)
        result = al.mul(result, part)
    if rest is ONE:
        return result
    if whole:
        sure = known <= NONZERO or signs(rest) <= NONZERO
        return al.mul(
            result, single(factor("base", rest), exponent) if sure else single(factor("recip?", rest), -exponent)
        )
    return al.mul(result, _root(rest, Fraction(exponent), known & signs(rest)))


def _root(p: Poly, exponent: Fraction, known: Signs) -> Poly:
    """A fractional power of a value with no positive factor left in it."""
    if not known <= NONNEGATIVE:
        return single(factor("root?", p, tag=str(exponent)))
    if exponent < 0 and 0 in known:
        return power(_root(p, -exponent, known), -1)
    match p.terms:
        case [(t, 1)] if (
            not t.bound and len(t.powers) > 1 and all(_factor_signs(f) <= NONNEGATIVE for f, _ in t.powers)
        ):
            return al.monomial(ALWAYS, [(f, e * exponent) for f, e in t.powers])
        case [(t, 1)] if not t.bound and len(t.powers) == 1:
            ((f, e),) = t.powers
            if f.name in al.TESTS:
                return p
            if e % 2 != 0 or _factor_signs(f) <= NONNEGATIVE:
                return al.monomial(ALWAYS, [(f, e * exponent)])
            if (whole := e * exponent) == int(whole):
                body = al.monomial(ALWAYS, [(f, whole)])
                return al.mul(body, al.sub(al.scale(positive(single(f)), 2), ONE)) if whole % 2 else body
    return al.monomial(ALWAYS, [(factor("base", p), exponent)])


def exp(p: Poly) -> Poly:
    return al.by_cases(_exp, p)


def _exp(p: Poly) -> Poly:
    if not p.is_finite:
        return INF if p is INF else ZERO
    powers, others = [], []
    for t, c in p.terms:
        if not t.bound and len(t.powers) == 1 and t.powers[0][0].name == "log" and t.powers[0][1] == 1:
            others.append(power(t.powers[0][0].args[0], c, POSITIVE))
        else:
            powers.append((factor("exp", poly([(t, 1)])), c))
    return al.mul(al.monomial(ALWAYS, powers), *others)


def log(p: Poly, known: Signs = FINITE) -> Poly:
    return al.by_cases(lambda q: _log(q, known), p)


def _log(p: Poly, known: Signs) -> Poly:
    if not p.is_finite or p is ZERO:
        return MINUS_INF if p is ZERO else INF if p is INF else UNDEFINED
    known &= signs(p)
    if 0 in known:
        return select(is_zero(p), MINUS_INF, _log(p, known - {0}))
    if known != POSITIVE:
        return single(factor("log?", p))
    c, common, rest = content(p, is_positive)
    parts = [al.scale(single(factor("log", number(prime))), e) for prime, e in _primes(c)]
    for f, e in common:
        argument = number(f.tag) if isinstance(f.tag, int) else f.args[0] if f.name in ("base", "exp") else single(f)
        parts.append(al.scale(argument if f.name == "exp" else single(factor("log", argument)), e))
    return al.join([*parts, ZERO if rest is ONE else single(factor("log", rest))])


def positive(p: Poly) -> Poly:
    """One where `p > 0`, else zero."""
    return al.by_cases(lambda q: _test(q)[0], p)


def is_zero(p: Poly) -> Poly:
    return al.by_cases(lambda q: _test(q)[1], p)


@lru_cache(1 << 14)
def _test(p: Poly) -> tuple[Poly, Poly]:
    """The indicators of `p > 0` and of `p = 0`."""
    if not p.is_finite or p.number is not None:
        return number(p is INF or (p.number or 0) > 0), number(p is ZERO)
    if (x := al.to_index(al.scale(p, math.lcm(*(c.denominator for _, c in p.terms))))) is not None:
        return al.monomial(frozenset([x - 1]), ()), al.monomial(frozenset([x, -x]), ())
    known = signs(p)
    if len(known) == 1:
        return number(known == POSITIVE), number(0 in known)
    _, common, rest = content(p, lambda f, e: is_positive(f, e) or f.name in al.TESTS)
    if common:
        switch = al.monomial(ALWAYS, [(f, e) for f, e in common if f.name in al.TESTS])
        return al.mul(switch, positive(rest)), al.complement(al.mul(switch, al.complement(is_zero(rest))))
    flipped = _lead(rest) < 0
    rest = al.scale(rest, -1) if flipped else rest
    zero = single(factor("zero", rest)) if 0 in known else ZERO
    if 1 not in known or -1 not in known:
        return (al.complement(zero) if 1 in known else ZERO), zero
    above = single(factor("pos", rest))
    return (al.complement(al.join([above, zero])) if flipped else above), zero


def relu(p: Poly) -> Poly:
    return al.by_cases(_relu, p)


def _relu(p: Poly) -> Poly:
    if not p.is_finite or p is ZERO:
        return INF if p is INF else ZERO
    c, common, rest = content(p, lambda f, e: (_factor_signs(f, e) <= NONNEGATIVE and e > 0) or is_positive(f, e))
    outside = al.scale(al.monomial(ALWAYS, common), c)
    if signs(rest) <= NONNEGATIVE or 1 not in signs(rest):
        return p if 1 in signs(rest) else ZERO
    # Written so that the test for zero never appears: it would only multiply a zero.
    flipped = _lead(rest) < 0
    test = al.complement(positive(al.scale(rest, -1))) if flipped else positive(rest)
    return al.mul(outside, rest, test)


def as_guards(condition: Poly) -> Poly:
    """A value that is zero or one, with its comparisons moved into guards."""
    parts = []
    for t, c in condition.terms:
        tests = [f for f, _ in t.powers if f.name in al.TESTS]
        if t.bound or len(tests) < len(t.powers):
            return al.monomial(frozenset([datum(condition, (0,), (1,)) - 1]), ())
        parts.append(al.scale(al.monomial(t.guard | {datum(single(f), (0,), (1,)) - 1 for f in tests}, ()), c))
    return al.settle(al.join(parts))


def select(condition: Poly, a: Poly, b: Poly) -> Poly:
    """`a` where the condition is one, and `b` where it is zero."""
    if a.is_finite and b.is_finite:
        return al.settle(al.join([al.mul(condition, a), al.mul(al.complement(condition), b)]))
    # Both tests of one value cannot hold at once, so a case in which the condition is neither 0 nor 1 is empty.
    return al.by_cases(lambda chosen: a if chosen is ONE else b, as_guards(condition))


def members(p: Poly) -> Poly:
    """The set that holds the value of `p` alone, or nothing where that is −∞. `join` unites such sets."""
    return al.by_cases(lambda q: ZERO if q is MINUS_INF else single(factor("member", q)), p)


def supremum(elements: Poly) -> Poly:
    return al.by_cases(_supremum, al.settle(elements))


def _supremum(elements: Poly) -> Poly:
    endless = poly((t, 1) for t, _ in elements.terms if t.powers[0][0].args[0] is INF)
    finite = al.join([elements, al.scale(endless, -1)])
    return select(exists(endless), INF, select(exists(finite), _largest(finite), MINUS_INF))


def _largest(elements: Poly) -> Poly:
    """The maximum of a set of finite values. Where the set is empty, any finite value will do."""
    values = [t.powers[0][0].args[0] for t, _ in elements.terms]
    if not any(t.bound for t, _ in elements.terms) and len(values) <= 2:
        return al.add(values[1], relu(al.sub(*values))) if len(values) == 2 else values[0] if values else ZERO
    shift = ZERO
    if len(values) == 1 or all(occupied(t) for t, _ in elements.terms):
        tables, bound = [dict(p.terms) for p in values], {v for t, _ in elements.terms for v in t.bound}
        outer = {u for table in tables for u in table if u.symbols.isdisjoint(bound)}
        shift = poly((u, min(table.get(u, 0) for table in tables)) for u in outer)
    shifted = [al.sub(p, shift) for p in values]
    size = max((abs(Fraction(c)) for p in shifted for _, c in p.terms), default=Fraction(1))
    moved = [
        term(t.guard, [(factor("member", al.scale(p, 1 / size)), 1)], t.bound)
        for (t, _), p in zip(elements.terms, shifted, strict=True)
    ]
    inner = al.settle(al.join(binding.bind(*al.opened(t)) if shift.terms else poly([(t, 1)]) for t in moved))
    return al.join([shift, al.scale(single(factor("sup", inner)), size)])


def unknown(name: str, *args: Poly, tag: object = None) -> Poly:
    """A function of which no more is known than its symmetry and its values at some points."""

    function = POINTWISE.get(name)

    def at(*current: Poly) -> Poly:
        first = current[0]
        exact: Mapping[Any, Fraction | float] = function.values if function else {}
        point = first.number if first.is_finite else math.inf if first is INF else -math.inf
        if point in exact:
            return number(Fraction(exact[point]))
        if not all(p.is_finite for p in current):
            raise TooHard(f"{name} of an infinity")
        if name == "floor" and (whole := math.floor(dict(first.terms).get(UNIT, 0))):
            return al.add(at(al.sub(first, number(whole))), number(whole))
        if function and function.parity and _lead(first) < 0:
            return al.scale(single(factor(name, al.scale(first, -1))), function.parity)
        return single(factor(name, *current, tag=tag))

    return al.by_cases(at, *args)


def clamped(p: Poly, size: Poly) -> Poly:
    """An integer, brought into `range(size)`."""
    x, n = al.to_index(p), al.to_index(size)
    return (
        p
        if x is not None and n is not None and nonnegative(x) and nonnegative(n - 1 - x)
        else unknown("clamp", p, size)
    )


def remake(f: Factor, index: Shape, args: Sequence[Poly], exponent: Number) -> Poly:
    """A power of a factor whose indices or arguments have changed. What was known of it still holds."""
    known = FINITE if exponent == int(exponent) else NONNEGATIVE
    known = known & NONZERO if exponent < 0 else known
    match f.name:
        case "exp":
            return exp(al.scale(args[0], exponent))
        case "member":
            return members(args[0])
        case "base" | "index":
            value = args[0] if args else al.from_index(index[0])
        case "exists":
            value = exists(args[0])
            if len(value.terms) == 1 and len(args[0].terms) == 1 and args[0].terms[0][0].bound and value is not ONE:
                value = single(factor("exists", args[0]))
        case "recip?":
            value = power(args[0], -1)
        case "root?":
            value = power(args[0], Fraction(str(f.tag)))
        case "log" | "log?":
            value = log(args[0], POSITIVE) if f.name == "log" else unknown("log?", args[0])
        case "pos" | "zero":
            value = positive(args[0]) if f.name == "pos" else is_zero(args[0])
        case "clamp":
            value = clamped(*args)
        case "sup":
            value = al.by_cases(_largest, args[0])
        case _:
            value = unknown(f.name, *args, tag=f.tag)
    return power(value, exponent, known)
