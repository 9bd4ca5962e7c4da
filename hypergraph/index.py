"""Quasi-affine integer expressions: the language of sizes, reindexings and positional masks.

An expression is a Python `int` or an `Index`, a polynomial over atoms. Each atom carries its own
bounds, so an expression simplifies without any context. A remainder is stored as
`x - d * (x // d)`, which makes a split followed by a merge cancel by plain arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias

from hypergraph.inequalities import Row, solvable

Ix: TypeAlias = "int | Index"
Shape: TypeAlias = "tuple[Ix, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Kind: TypeAlias = Literal["size", "axis", "loop", "local"]


class Atom:
    """An integer unknown, at least each of `lows` and at most each of `highs`. Atoms are interned."""

    def __init__(self, key: str, lows: Shape, highs: Shape, symbols: frozenset[Symbol]) -> None:
        self.key, self.lows, self.highs, self.symbols = key, lows, highs, symbols
        self.least: float = max((interval(low)[0] for low in lows), default=-math.inf)
        self.most: float = min((interval(high)[1] for high in highs), default=math.inf)
        self.ix = Index((((self,), 1),))

    def facts(self) -> list[Ix]:
        """Expressions that are never negative."""
        return [*(self.ix - low for low in self.lows), *(high - self.ix for high in self.highs)]

    def substitute(self, values: Mapping[Symbol, Ix]) -> Ix:
        raise NotImplementedError

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key


class Symbol(Atom):
    """A free size, a position along an axis of an edge, a loop counter, or a local of some algorithm."""

    def __init__(self, name: str, kind: Kind, lows: Shape, highs: Shape) -> None:
        self.name, self.kind = name, kind
        # Atoms are interned by their keys, so a local must not have that of a loop counter.
        tag = "lc" if kind == "local" else kind[:2]
        key = f"{name!r}{tag}[{','.join(map(key_of, lows))};{','.join(map(key_of, highs))}]"
        super().__init__(key, lows, highs, frozenset([self]))

    def substitute(self, values: Mapping[Symbol, Ix]) -> Ix:
        return values.get(self, self.ix)

    def __reduce__(self) -> tuple[Any, ...]:
        return symbol, (self.name, self.kind, self.lows, self.highs)

    def __repr__(self) -> str:
        return self.name


class Floor(Atom):
    """`top // bottom`, for a positive `bottom`. Made by `//`, which simplifies first."""

    def __init__(self, top: Index, bottom: Ix) -> None:
        self.top, self.bottom = top, bottom
        low, high = bounds(top)
        lows: list[Ix] = [0] if low >= 0 else []
        highs: list[Ix] = []
        if isinstance(bottom, int):
            lows = [int(low) // bottom] if low > -math.inf else []
            highs = [int(high) // bottom] if high < math.inf else []
        count = exact_quotient(_corner(top) + 1, bottom)
        if isinstance(count, Index) or (count is not None and not highs):
            highs += [count - 1] if nonnegative(count * bottom - 1 - top) else []
        key = f"({top.key})/({key_of(bottom)})"
        super().__init__(key, tuple(lows), tuple(highs), top.symbols | symbols_of(bottom))

    def facts(self) -> list[Ix]:
        rest = self.top - self.bottom * self.ix
        return [*super().facts(), rest, self.bottom - 1 - rest]

    def substitute(self, values: Mapping[Symbol, Ix]) -> Ix:
        return substitute(self.top, values) // substitute(self.bottom, values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _floor, (self.top, self.bottom)

    def __repr__(self) -> str:
        top, bottom = (f"({x})" if " " in str(x) else str(x) for x in (self.top, self.bottom))
        return f"({top} // {bottom})"


class Index:
    """A polynomial over atoms that is not a constant. `==` compares the expressions, not their values."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self.symbols: frozenset[Symbol] = frozenset().union(*(a.symbols for m, _ in terms for a in m))

    @property
    def key(self) -> str:
        """Text that identifies the expression, the same in every process."""
        return "+".join("*".join([str(c), *(a.key for a in m)]) for m, c in self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.terms == other.terms

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.terms,)

    def __add__(self, other: Ix) -> Ix:
        return self if other == 0 else from_terms([*self.terms, *terms_of(other)])

    def __mul__(self, other: Ix) -> Ix:
        if other == 1:
            return self
        return from_terms((tuple(sorted(m + n)), c * d) for m, c in self.terms for n, d in terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Ix:
        return Index(tuple((m, -c) for m, c in self.terms))

    def __sub__(self, other: Ix) -> Ix:
        return self + -other

    def __rsub__(self, other: Ix) -> Ix:
        return -self + other

    def __floordiv__(self, other: Ix) -> Ix:
        return _divide(self, other)

    def __rfloordiv__(self, other: Ix) -> Ix:
        return _divide(other, self)

    def __mod__(self, other: Ix) -> Ix:
        return self - other * (self // other)

    def __rmod__(self, other: Ix) -> Ix:
        return other - self * (other // self)

    def __repr__(self) -> str:
        parts = []
        for monomial, c in sorted(self.terms, key=lambda term: (not term[0], term[1] < 0)):
            coefficient = [] if abs(c) == 1 and monomial else [str(abs(c))]
            factors = [*coefficient, *map(repr, monomial)]
            parts.append(("- " if c < 0 else "+ ") + " * ".join(factors))
        text = " ".join(parts)
        return text[2:] if text[0] == "+" else "-" + text[2:]


# Unlike a cache alone, `setdefault` gives two threads that make one atom the same object.
_symbols: dict[str, Symbol] = {}
_floors: dict[tuple[Index, Ix], Floor] = {}


@cache
def symbol(name: str, kind: Kind, lows: Shape, highs: Shape, /) -> Symbol:
    made = Symbol(name, kind, lows, highs)
    return _symbols.setdefault(made.key, made)


def size(name: str, low: int = 1, high: int | None = None) -> Index:
    """A symbolic size between `low` and `high`, both included."""
    return symbol(name, "size", (low,), () if high is None else (high,)).ix


@cache
def axis(number: int, extent: Ix, /) -> Symbol:
    """The position along an edge's or an array's axis `number`."""
    return symbol(f"i{number}", "axis", (0,), (extent - 1,))


@cache
def positions(shape: Shape) -> Shape:
    """The identity reindexing of `shape`. The only position along an axis of size one is zero."""
    return tuple(0 if extent == 1 else axis(k, extent).ix for k, extent in enumerate(shape))


def product(sizes: Iterable[Ix]) -> Ix:
    result: Ix = 1
    for extent in sizes:
        result = result * extent
    return result


def terms_of(x: Ix) -> tuple[tuple[Monomial, int], ...]:
    return x.terms if isinstance(x, Index) else (((), x),) if x else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Ix:
    total: dict[Monomial, int] = {}
    for monomial, c in terms:
        total[monomial] = total.get(monomial, 0) + c
    kept = sorted(term for term in total.items() if term[1])
    return Index(tuple(kept)) if kept and kept[-1][0] else total.get((), 0)


def key_of(x: Ix) -> str:
    return x.key if isinstance(x, Index) else str(x)


def symbols_of(x: Ix) -> frozenset[Symbol]:
    return x.symbols if isinstance(x, Index) else frozenset()


def atoms_of(x: Ix) -> list[Atom]:
    """Every atom of `x`, those inside divisions included."""
    found = [a for m, _ in terms_of(x) for a in m]
    return found + [b for a in found if isinstance(a, Floor) for b in atoms_of(a.top) + atoms_of(a.bottom)]


def sizes_in(
    shapes: Iterable[tuple[Shape, Sequence[int]]], known: Mapping[Symbol, int] | None = None
) -> dict[Symbol, int]:
    """The values of the symbols in some shapes, each of which is given with an instance of it."""
    sizes = dict(known or {})
    for shape, instance in shapes:
        for extent, actual in zip(shape, instance, strict=False):
            unknown = [s for s in symbols_of(extent) if s not in sizes]
            if len(unknown) == 1 and (line := linear_in(extent, unknown[0])):
                sizes[unknown[0]] = (actual - compute(line[1], sizes)) // compute(line[0], sizes)
    return sizes


def linear_in(x: Ix, variable: Symbol) -> tuple[Ix, Ix] | None:
    """`(a, b)` with `x = a * variable + b` and neither holding the variable, if there are such."""
    slope, rest = [], []
    for monomial, c in terms_of(x):
        others = tuple(a for a in monomial if variable not in a.symbols)
        if len(others) == len(monomial):
            rest.append((monomial, c))
        elif len(others) == len(monomial) - 1 and variable in monomial:
            slope.append((others, c))
        else:
            return None
    return from_terms(slope), from_terms(rest)


def substitute(x: Ix, values: Mapping[Symbol, Ix]) -> Ix:
    """Replace symbols, all at once."""
    if isinstance(x, int) or x.symbols.isdisjoint(values):
        return x
    if len(x.terms) == 1 and x.terms[0][0][0].ix == x:
        return x.terms[0][0][0].substitute(values)
    terms: list[tuple[Monomial, int]] = []
    for monomial, c in x.terms:
        value = product(a.ix if a.symbols.isdisjoint(values) else a.substitute(values) for a in monomial)
        terms += [(m, c * d) for m, d in terms_of(value)]
    return from_terms(terms)


def compute(x: Ix, values: Mapping[Symbol, Any]) -> Any:
    """The value of `x`, where symbols are numbers or arrays of any library."""
    total: Any = 0
    for monomial, c in terms_of(x):
        term: Any = c
        for a in monomial:
            if isinstance(a, Floor):
                term = term * (compute(a.top, values) // compute(a.bottom, values))
            else:
                assert isinstance(a, Symbol)
                term = term * values[a]
        total = total + term
    return total


def exact_quotient(top: Ix, bottom: Ix) -> Ix | None:
    """`top / bottom` if that is a polynomial."""
    quotient, rest = _long_division(top, bottom)
    return quotient if rest == 0 else None


def interval(x: Ix) -> tuple[float, float]:
    """Numeric bounds, term by term: quick, and loose when terms depend on each other."""
    low: float = 0
    high: float = 0
    for monomial, c in terms_of(x):
        ends: list[float] = [c]
        for a in monomial:
            ends = [e * f if e and f else 0 for e in ends for f in (a.least, a.most)]
        low, high = low + min(ends), high + max(ends)
    return low, high


@lru_cache(1 << 16)
def bounds(x: Ix) -> tuple[float, float]:
    """As `interval`, but it sees remainders."""
    low, high = interval(x)
    for monomial, c in terms_of(x):
        if len(monomial) == 1 and isinstance(a := monomial[0], Floor) and isinstance(d := a.bottom, int) and c % d == 0:
            times = -c // d
            rest = bounds(x - times * (a.top - d * a.ix))
            low, high = max(low, rest[0] + min(0, times * (d - 1))), min(high, rest[1] + max(0, times * (d - 1)))
    return low, high


def nonnegative(x: Ix, given: Iterable[Ix] = ()) -> bool:
    """Whether `x >= 0` certainly holds wherever all of `given` are `>= 0`."""
    return interval(x)[0] >= 0 or not feasible([-1 - x, *given])


def feasible(constraints: Iterable[Ix]) -> bool:
    """False only if no integers make all of `constraints` non-negative."""
    return _feasible(frozenset(constraints))


@lru_cache(1 << 17)
def _feasible(constraints: frozenset[Ix]) -> bool:
    if any(interval(x)[1] < 0 for x in constraints):
        return False
    rows: list[Row] = []
    columns: dict[Monomial, int] = {(): 0}
    pending = sorted(constraints, key=key_of)
    while pending and len(rows) < 400:
        terms = terms_of(pending.pop())
        for monomial, _ in terms:
            if monomial not in columns:
                columns[monomial] = len(columns)
                pending += _facts(monomial)
        rows.append({columns[m]: c for m, c in terms})
    return solvable(rows)


@lru_cache(1 << 16)
def _facts(monomial: Monomial) -> list[Ix]:
    """What bounds a product of atoms: each atom's facts, times the others where those are non-negative."""
    # A remainder by a symbolic size holds its quotient only in a product, and is bounded by the quotient's facts.
    facts: list[Ix] = [fact for a in monomial if len(monomial) > 1 and isinstance(a, Floor) for fact in a.facts()[-2:]]
    for k, a in enumerate(monomial[:4]):
        others = monomial[:k] + monomial[k + 1 :]
        if all(b.least >= 0 for b in others):
            facts += [fact * from_terms([(others, 1)]) for fact in a.facts()]
    return facts


def _corner(x: Ix) -> Ix:
    """A guess at the largest value of `x`, in terms of sizes."""
    atoms = [[a.highs[-1] if a.highs and _varies(a) else a.ix for a in m] for m, _ in terms_of(x)]
    return sum((c * product(factors) for factors, (_, c) in zip(atoms, terms_of(x), strict=True)), 0)


def _varies(atom: Atom) -> bool:
    return any(s.kind != "size" for s in atom.symbols)


def _long_division(top: Ix, bottom: Ix) -> tuple[Ix, Ix]:
    """`(q, r)` with `top = q * bottom + r`, where `r` has no multiple of `bottom`'s leading term."""
    lead, scale = max(terms_of(bottom), key=lambda term: (len(term[0]), term[0]))
    quotient: Ix = 0
    for _ in range(32):
        parts = []
        for monomial, c in terms_of(top):
            if c % scale == 0 and all(monomial.count(a) >= lead.count(a) for a in lead):
                rest = list(monomial)
                for a in lead:
                    rest.remove(a)
                parts.append((tuple(rest), c // scale))
        if not parts:
            break
        part = from_terms(parts)
        quotient, top = quotient + part, top - part * bottom
    return quotient, top


@cache
def _floor(top: Index, bottom: Ix, /) -> Floor:
    # Not by its key: the loads of two kernels can have one name.
    return _floors.setdefault((top, bottom), Floor(top, bottom))


@lru_cache(1 << 16)
def _divide(top: Ix, bottom: Ix) -> Ix:
    if interval(bottom)[0] <= 0 and not nonnegative(bottom - 1):
        raise ValueError(f"an index can be divided only by a positive size, not by {bottom}")
    quotient, rest = _long_division(top, bottom)
    if isinstance(bottom, int):
        whole = dict(terms_of(rest)).get((), 0) // bottom
        quotient, rest = quotient + whole, rest - whole * bottom
        low, high = bounds(rest)
        if math.isfinite(low) and math.isfinite(high) and low // bottom == high // bottom:
            return quotient + int(low) // bottom
        # A large negative coefficient may be a small positive one, less a multiple of the divisor.
        small = from_terms((monomial, c % bottom) for monomial, c in terms_of(rest))
        if small != rest and interval(small)[0] >= 0 and interval(small)[1] < bottom:
            return quotient + from_terms((monomial, c // bottom) for monomial, c in terms_of(rest))
    if nonnegative(rest) and nonnegative(bottom - 1 - rest):
        return quotient
    if isinstance(rest, int):
        return quotient - 1 + _floor(_as_index(rest + bottom), bottom).ix
    for monomial, c in rest.terms:
        if c == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], Floor):
            return quotient + (inner.top + (rest - inner.ix) * inner.bottom) // (inner.bottom * bottom)
    for factor in _common_factors(rest, bottom):
        # (f·a + b) // (f·d) = a // d, when 0 <= b < f.
        coarse, fine = _long_division(rest, factor)
        if isinstance(factor, int):
            carry = dict(terms_of(fine)).get((), 0) // factor
            coarse, fine = coarse + carry, fine - carry * factor
        smaller = exact_quotient(bottom, factor)
        if smaller is not None and nonnegative(fine) and nonnegative(factor - 1 - fine):
            return quotient + coarse // smaller
    return quotient + _floor(rest, bottom).ix


def _common_factors(top: Index, bottom: Ix) -> list[Ix]:
    if len(terms_of(bottom)) != 1:
        return []
    ((lead, scale),) = terms_of(bottom)
    shared = (from_terms([(tuple(a for a in lead if a in m), math.gcd(c, scale))]) for m, c in top.terms if m)
    return [f for f in dict.fromkeys(shared) if f != 1 and f != bottom and interval(f)[0] > 0]


def _as_index(x: Ix) -> Index:
    assert isinstance(x, Index)
    return x
