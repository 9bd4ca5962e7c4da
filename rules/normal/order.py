"""Seeing through increasing functions: they move a maximum outward, and leave a ranking as it is."""

from __future__ import annotations

from collections.abc import Callable, Collection
from fractions import Fraction
from typing import TypeAlias

from hypergraph.index import Symbol
from hypergraph.ops import POINTWISE
from rules.normal import algebra as al
from rules.normal import functions as fn
from rules.normal.terms import ALWAYS, ONE, ZERO, Number, Poly, Term, poly, single
from rules.signs import NONNEGATIVE, NONZERO, POSITIVE

Increasing: TypeAlias = Callable[[Poly], Poly]


def core(p: Poly, variables: Collection[Symbol], strict: bool) -> tuple[Poly, Increasing]:
    """`(q, f)` with `p = f(q)`, where `f` does not depend on the variables and increases, strictly if asked.

    `f` may be applied only to values that `q` takes.
    """
    layers: list[Increasing] = []
    while p.is_finite and not p.symbols.isdisjoint(variables):
        p, layer = _affine(p, variables)
        layers.append(layer)
        if (found := _function(p, variables, strict)) is None:
            break
        p = found[0]
        layers.append(found[1])

    def outer(value: Poly) -> Poly:
        for layer in reversed(layers):
            value = layer(value)
        return value

    return p, outer


def _parts(p: Poly, variables: Collection[Symbol]) -> tuple[Poly, Poly]:
    """The terms that do not hold the variables, and those that do."""
    fixed = poly((t, c) for t, c in p.terms if t.symbols.isdisjoint(variables))
    return fixed, al.sub(p, fixed)


def _affine(p: Poly, variables: Collection[Symbol]) -> tuple[Poly, Increasing]:
    fixed, moving = _parts(p, variables)
    c, common, rest = fn.content(moving, lambda f, e: f.symbols.isdisjoint(variables) and fn.is_positive(f, e))
    size = max((abs(Fraction(d)) for _, d in rest.terms), default=Fraction(1))
    gain = al.scale(al.monomial(ALWAYS, common), c * size)
    return al.scale(rest, 1 / size), lambda y: al.add(fixed, al.mul(gain, y))


def _function(p: Poly, variables: Collection[Symbol], strict: bool) -> tuple[Poly, Increasing] | None:
    plain = len(p.terms) == 1 and not p.terms[0][0].bound and not p.terms[0][0].guard
    if plain and (found := _one_term(*p.terms[0], variables)):
        return found
    tests = {f for t, _ in p.terms if not t.bound for f, _ in t.powers if f.name == "pos"}
    if strict or len(tests) != 1:
        return None
    # The scale of a test's argument is arbitrary, so it is read off the terms that the test multiplies.
    (test,) = tests
    gated = al.join(
        al.scale(al.monomial(t.guard, dict(t.powers).items() - {(test, 1)}), c)
        for t, c in p.terms
        if not t.bound and test in dict(t.powers)
    )
    for candidate in (gated, al.scale(gated, -1), test.args[0], al.scale(test.args[0], -1)):
        for sign in (1, -1):
            rest = al.sub(p, al.scale(fn.relu(candidate), sign))
            if rest.symbols.isdisjoint(variables):
                return al.scale(candidate, sign), lambda y: al.add(rest, al.scale(fn.relu(al.scale(y, sign)), sign))  # noqa: B023
    return None


def _one_term(t: Term, sign: Number, variables: Collection[Symbol]) -> tuple[Poly, Increasing] | None:
    def through(argument: Poly, slope: Number, function: Increasing) -> tuple[Poly, Increasing]:
        turn = 1 if sign * slope > 0 else -1
        return al.scale(argument, turn), lambda y: al.scale(function(al.scale(y, turn)), sign)

    if all(f.name == "exp" for f, _ in t.powers):
        return through(al.join(al.scale(f.args[0], e) for f, e in t.powers), 1, fn.exp)
    match t.powers:
        case [(f, e)] if f.name == "base" and fn.signs(f.args[0]) <= NONNEGATIVE:
            return through(f.args[0], e, lambda y: fn.power(y, e, POSITIVE if e < 0 else NONNEGATIVE))
        case [(f, 1)] if f.name == "log":
            return through(f.args[0], 1, lambda y: fn.log(y, POSITIVE))
        case [(f, 1)] if f.name in POINTWISE and POINTWISE[f.name].slope > 0:
            return through(f.args[0], 1, lambda y: fn.unknown(f.name, y))
    for f, e in t.powers:
        # As in a sigmoid: u / (a + b·u) = (1 − a / (a + b·u)) / b.
        others = [(g, d) for g, d in t.powers if g is not f]
        if f.name == "base" and e == -1 and others and all(g.name == "exp" for g, _ in others):
            a, moving = _parts(f.args[0], variables)
            b = al.mul(moving, al.monomial(ALWAYS, [(g, -d) for g, d in others]))
            if a is not ZERO and b.symbols.isdisjoint(variables) and fn.signs(b) == POSITIVE:
                value = al.mul(al.sub(ONE, al.mul(a, single(f, -1))), fn.power(b, -1, NONZERO))
                return al.scale(value, sign), lambda y: y
    return None
