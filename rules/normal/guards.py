"""Conjunctions of integer inequalities: tidying them, and cutting overlapping ones into disjoint cells."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from hypergraph.index import (
    Atom,
    Floor,
    Ix,
    Symbol,
    atoms_of,
    feasible,
    from_terms,
    interval,
    key_of,
    nonnegative,
    substitute,
    symbols_of,
    terms_of,
)
from rules.normal.terms import Captured, Datum, Guard, Number, Term, data_of, free_symbols, reads_of, tick


def negate(x: Ix) -> Ix:
    return plain(-1 - x)


@lru_cache(1 << 16)
def plain(x: Ix) -> Ix:
    """An expression that is non-negative just where `x` is, with as few divisions and terms as can be had."""
    if isinstance(x, int):
        return x
    for monomial, c in x.terms:
        if len(monomial) == 1 and abs(c) == 1 and isinstance(a := monomial[0], Floor):
            rest = (x - c * a.ix) * a.bottom
            if not any(isinstance(b, Floor) for b in atoms_of(rest)):
                return plain(rest + a.top if c == 1 else rest + a.bottom - 1 - a.top)
    # x >= 0 just where x // d >= 0. That drops the low digits when they are known to stay low.
    sizes = {from_terms([(tuple(a for a in m if _is_size(a)), abs(c))]) for m, c in x.terms if m}
    for divisor in sorted({*sizes, math.gcd(*(c for m, c in x.terms if m))} - {1}, key=key_of):
        if interval(divisor)[0] > 0 and set(atoms_of(coarse := x // divisor)) <= set(atoms_of(x)):
            return plain(coarse)
    return x


def _is_size(atom: Atom) -> bool:
    return isinstance(atom, Symbol) and atom.kind == "size"


@lru_cache(1 << 16)
def tidy(guard: Guard) -> Guard | None:
    """The same guard with nothing redundant, or None if it cannot hold."""
    tick()
    kept = {plain(x) for x in guard}
    for witnessed in _witnessed(frozenset(kept)):
        kept = {plain(_set_to_one(x, witnessed)) for x in kept}
    parts = [_irredundant(part) for part in _components(kept)]
    return None if None in parts else frozenset(x for part in parts for x in part or ())


def possible(guard: Guard) -> bool:
    return tidy(guard) is not None


def implies(guard: Guard, x: Ix) -> bool:
    return x in guard or not possible(guard | {-1 - x})


def subtract(guard: Guard, other: Guard) -> list[Guard]:
    """Disjoint guards that cover where `guard` holds and `other` does not."""
    if not possible(guard | other):
        return [guard]
    parts = []
    for x in sorted(other - guard, key=key_of):
        if (part := tidy(guard | {-1 - x})) is not None:
            parts.append(part)
        guard = guard | {x}
    return parts


def cells(pieces: Sequence[tuple[Guard, Number]], count: bool) -> list[tuple[Guard, Number]]:
    """A sum of weighted guards as few disjoint ones. Without `count`, it is their union instead."""
    done: list[tuple[Guard, Number]] = []
    for guard, c in pieces:
        rest, split = [guard], []
        for other, d in done:
            if (both := tidy(guard | other)) is None:
                split.append((other, d))
                continue
            split += [(both, c + d if count else 1), *((part, d) for part in subtract(other, guard))]
            rest = [part for whole in rest for part in subtract(whole, other)]
        done = _joined([(g, d) for g, d in split + [(g, c if count else 1) for g in rest] if d])
    return done


def _joined(pieces: list[tuple[Guard, Number]]) -> list[tuple[Guard, Number]]:
    while True:
        for (a, c), (b, d) in itertools.combinations(pieces, 2):
            if c == d and (union := _union(a, b)) is not None:
                pieces = [piece for piece in pieces if piece[0] not in (a, b)] + [(union, c)]
                break
        else:
            return pieces


@lru_cache(1 << 14)
def _union(a: Guard, b: Guard) -> Guard | None:
    """One guard for `a or b`, if their own inequalities can express it."""
    hull = frozenset([*(x for x in a if implies(b, x)), *(x for x in b if implies(a, x))])
    return None if any(subtract(part, b) for part in subtract(hull, a)) else tidy(hull)


def span(guard: Guard, variable: Symbol) -> tuple[float, float]:
    """Numeric bounds on a variable where the guard holds."""
    known: dict[Atom, tuple[float, float]] = {}
    for x in [*sorted(guard, key=key_of)] * 3:
        for monomial, c in terms_of(x):
            if len(monomial) == 1:
                room = sum(
                    max(d * end for end in known[m[0]]) if len(m) == 1 and m[0] in known else _most(m, d)
                    for m, d in terms_of(x)
                    if m != monomial
                )
                low, high = known.get(monomial[0], (monomial[0].least, monomial[0].most))
                if room < math.inf:
                    limit = int(room) // abs(c)
                    known[monomial[0]] = (max(low, -limit), high) if c > 0 else (low, min(high, limit))
    return known.get(variable, (variable.least, variable.most))


def _most(monomial: tuple[Atom, ...], c: int) -> float:
    return interval(from_terms([(monomial, c)]))[1]


def _components(constraints: Iterable[Ix]) -> list[Guard]:
    """Groups that share no unknown, and so can be tidied apart."""
    groups: list[tuple[set[object], set[Ix]]] = []
    for x in constraints:
        atoms: set[object] = {a if not isinstance(a, Symbol) or a.kind != "loop" else "loop" for a in atoms_of(x)}
        linked = [group for group in groups if group[0] & atoms]
        groups = [group for group in groups if not group[0] & atoms]
        groups.append((atoms.union(*(g[0] for g in linked)), {x}.union(*(g[1] for g in linked))))
    return [frozenset(members) for _, members in groups]


@lru_cache(1 << 16)
def _irredundant(guard: Guard) -> Guard | None:
    if not feasible(guard) or _repeats_a_rank(guard):
        return None
    for x in sorted(guard, key=lambda x: (len(terms_of(x)), key_of(x)), reverse=True):
        if nonnegative(x, guard - {x}):
            guard = guard - {x}
    return guard


def _repeats_a_rank(guard: Guard) -> bool:
    """Whether a guard has two places in one ranking hold the same position, which cannot be."""
    ranks = [(d, f) for d in set(data_of(guard)) if (f := d.value.factor) and f.ranked is not None]
    return any(
        (f.tag, f.args) == (g.tag, g.args)
        and not any(feasible([*guard, x]) for x in (a.ix - b.ix - 1, b.ix - a.ix - 1))
        and not feasible([*guard, f.index[0] - g.index[0], g.index[0] - f.index[0]])
        for (a, f), (b, g) in itertools.combinations(ranks, 2)
    )


def _witnessed(guard: Guard) -> list[Datum]:
    """The "exists" unknowns in a guard for which the rest of the guard supplies an instance."""
    found = []
    for unknown in dict.fromkeys(data_of(guard)):
        if (claim := _claim(unknown)) is not None:
            rest = [x for x in guard if unknown not in atoms_of(x)]
            inside = {x for _, index in reads_of(rest) for x in index if symbols_of(x) <= free_symbols(rest)}
            candidates, met = sorted(inside, key=key_of), set(data_of(rest))
            # An inequality on data rules out most candidates at a glance, and another "exists" takes longest.
            needs = sorted(claim.guard, key=lambda x: (_has_claim(x), not data_of([x]), key_of(x)))
            for point in itertools.islice(itertools.product(candidates, repeat=len(claim.bound)), 64):
                with contextlib.suppress(Captured):
                    if all(_follows(_instance(x, claim.bound, point), rest, met) for x in needs):
                        found.append(unknown)
                        break
    return found


@lru_cache(1 << 14)
def _instance(x: Ix, variables: tuple[Symbol, ...], point: tuple[Ix, ...]) -> Ix:
    return substitute(x, dict(zip(variables, point, strict=True)))


def _follows(x: Ix, given: Sequence[Ix], met: set[Datum]) -> bool:
    """Whether `x >= 0`, where `x` may itself hold an "exists" that needs an instance. `met` is the data of `given`."""
    if _has_claim(x):
        return implies(frozenset(given), x)
    data = data_of([x])
    return interval(x)[0] >= 0 if data and met.isdisjoint(data) else nonnegative(x, given)


def _has_claim(x: Ix) -> bool:
    return any(map(_claim, data_of([x])))


def _claim(unknown: Datum) -> Term | None:
    f = unknown.value.factor
    return next((member for member, _ in f.args[0].terms), None) if f and f.name == "exists" else None


def _set_to_one(x: Ix, atom: Atom) -> Ix:
    return from_terms((tuple(a for a in m if a is not atom), c) for m, c in terms_of(x))
