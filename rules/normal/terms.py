"""The data of the normal form. Everything is interned, so equal forms are one object.

Invariant: a factor with a negative exponent is not zero, and one with a fractional exponent is not
negative, wherever the guard of its term holds.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from hypergraph.deadline import is_overdue
from hypergraph.index import Atom, Ix, Shape, Symbol, atoms_of, key_of, symbol, symbols_of

Number: TypeAlias = int | Fraction
Guard: TypeAlias = "frozenset[Ix]"
"""Holds where all of its expressions are non-negative."""
Powers: TypeAlias = "tuple[tuple[Factor, Number], ...]"
Reads: TypeAlias = "frozenset[tuple[str, Shape]]"
"""Index tuples, each with a description of its place that no change of variables alters."""

ALWAYS: Guard = frozenset()
MAX_TERMS = 20_000

_T = TypeVar("_T")
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_work: ContextVar[Iterator[int] | None] = ContextVar("work", default=None)


class TooHard(Exception):
    """The normal form is too large, too slow, or outside what is modelled. Nothing follows from it."""


class Captured(TooHard):
    """A free variable has the name that a binder needs."""


@contextmanager
def work_limit(ticks: int) -> Iterator[None]:
    """Give up after so many elementary steps, of which there are a few thousand a second."""
    token = _work.set(iter(range(ticks)))
    try:
        yield
    finally:
        _work.reset(token)


def tick(terms: int = 0) -> None:
    if (left := _work.get()) is not None and next(left, None) is None:
        raise TooHard("it takes too much work")
    if terms > MAX_TERMS:
        raise TooHard(f"the normal form has more than {MAX_TERMS:,} terms")
    if is_overdue():
        raise TooHard("the time ran out")


def _intern(kind: type[_T], *fields: Any) -> _T:
    found: _T | None = _interned.get((kind, *fields))
    if found is None:
        made = kind(*fields)
        with _interning:  # Another thread may have made the same one meanwhile.
            found = _interned.setdefault((kind, *fields), made)
    return found


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="surrogatepass"), digest_size=12).hexdigest()


class Factor:
    """An unknown number: `name` applied to indices and to polynomials, in which it may bind variables.

    `key` orders factors. `skeleton` is the same with every index left out. `height` is the depth of the
    binders inside; a binder's variables are named by its height, so a name is never captured.
    """

    def __init__(self, name: str, tag: Hashable, index: Shape, args: tuple[Poly, ...], binds: Shape) -> None:
        self.name, self.tag, self.index, self.args, self.binds = name, tag, index, args, binds
        inner = frozenset[Symbol]().union(*(p.symbols for p in args)) - free_symbols(binds)
        self.symbols: frozenset[Symbol] = free_symbols(index) | inner
        self.height: int = max([height_of(index), *(p.height + bool(binds) for p in args)])
        self.key: str = _hash(name, tag, [*map(key_of, index + binds)], [p.key for p in args])
        self.skeleton: str = _hash(name, tag, [p.skeleton for p in args])

    @cached_property
    def reads(self) -> Reads:
        inner = {read for p in self.args for term, _ in p.terms for read in term.reads} | reads_of(self.index)
        own = [(f"{self.name != 'load':d}{self.skeleton}", self.index)] if self.index else []
        return frozenset([*own, *((place + self.skeleton[:6], index) for place, index in inner)])

    @property
    def ranked(self) -> Ix | None:
        """If this is an entry of a ranking, such as a top-k or a sort, the number of things that are ranked."""
        if self.name != "apply" or not isinstance(self.tag, tuple) or not self.tag[0].ranks:
            return None
        extent: Ix = self.tag[3][0][0]
        return extent

    def __repr__(self) -> str:
        # Shared parts make the full text exponentially long, so arguments are left out.
        return self.name + (str(list(self.index)) if self.index else "") + ("(…)" if self.args else "")


class Term:
    """The product of `powers` where `guard` holds and zero elsewhere, summed over all integers for `bound`."""

    def __init__(self, bound: tuple[Symbol, ...], guard: Guard, powers: Powers) -> None:
        self.bound, self.guard, self.powers = bound, guard, powers
        self.symbols: frozenset[Symbol] = free_symbols(guard).union(*(f.symbols for f, _ in powers)) - set(bound)
        own = int(bound[0].name[1:].split("_")[0]) if bound else 0
        self.height: int = max([own, height_of(guard), *(f.height for f, _ in powers)])
        self.key: str = _hash(len(bound), sorted(map(key_of, guard)), [(f.key, str(e)) for f, e in powers])

    @cached_property
    def skeleton(self) -> str:
        return _hash(sorted({f.skeleton for f, _ in self.powers}))

    @cached_property
    def reads(self) -> Reads:
        return reads_of(self.guard).union(*(f.reads for f, _ in self.powers), (("~", (x,)) for x in self.guard))

    @property
    def is_member(self) -> bool:
        """Whether this stands for a set, of which a maximum is taken. Its entries are then not counted."""
        return any(f.name == "member" for f, _ in self.powers)

    def __repr__(self) -> str:
        parts = ([f"Σ{list(self.bound)}"] if self.bound else []) + sorted(f"[{x} >= 0]" for x in self.guard)
        return " ".join(parts + [f"{f}^{e}" if e != 1 else str(f) for f, e in self.powers]) or "1"


class Poly:
    """A sum of terms with rational coefficients."""

    def __init__(self, terms: tuple[tuple[Term, Number], ...]) -> None:
        self.terms = terms

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset[Symbol]().union(*(t.symbols for t, _ in self.terms))

    @cached_property
    def height(self) -> int:
        return max((t.height for t, _ in self.terms), default=0)

    @cached_property
    def key(self) -> str:
        return _hash([(t.key, str(c)) for t, c in self.terms])

    @cached_property
    def skeleton(self) -> str:
        return _hash(sorted({t.skeleton for t, _ in self.terms}))

    @cached_property
    def is_finite(self) -> bool:
        return not any(f.name == "inf" for t, _ in self.terms for f, _ in t.powers)

    @property
    def number(self) -> Number | None:
        if not self.terms:
            return 0
        return self.terms[0][1] if len(self.terms) == 1 and self.terms[0][0] is UNIT else None

    @property
    def factor(self) -> Factor | None:
        """The factor that this is, if it is no more than that."""
        match self.terms:
            case [(t, 1)] if not t.guard and not t.bound and len(t.powers) == 1 and t.powers[0][1] == 1:
                return t.powers[0][0]
        return None

    def __repr__(self) -> str:
        return " + ".join(f"{c}·{t}" for t, c in self.terms[:4]) + (" + …" if len(self.terms) > 4 else "") or "0"


class Datum(Atom):
    """An integer that depends on the data, within known bounds. It lets data into indices and guards."""

    def __init__(self, value: Poly, lows: Shape, highs: Shape) -> None:
        self.value = value
        super().__init__(f"~{value.key}{[*map(key_of, lows)]}{[*map(key_of, highs)]}", lows, highs, value.symbols)

    def substitute(self, values: Mapping[Symbol, Ix]) -> Ix:
        from rules.normal.algebra import substitute

        return datum(substitute(self.value, values), self.lows, self.highs)

    def __repr__(self) -> str:
        return f"⟨{self.value}⟩"


def factor(name: str, *args: Poly, tag: Hashable = None, index: Shape = (), binds: Shape = ()) -> Factor:
    return _intern(Factor, name, tag, index, args, binds)


def term(guard: Guard = ALWAYS, powers: Iterable[tuple[Factor, Number]] = (), bound: Iterable[Symbol] = ()) -> Term:
    return _intern(Term, tuple(bound), guard, tuple(sorted(powers, key=lambda power: power[0].key)))


def poly(terms: Iterable[tuple[Term, Number]]) -> Poly:
    total: dict[Term, Number] = {}
    for t, c in terms:
        total[t] = total[t] + c if t in total else c
    tick(len(total))
    return _intern(Poly, tuple(sorted(((t, c) for t, c in total.items() if c), key=lambda pair: pair[0].key)))


def datum(value: Poly, lows: Shape, highs: Shape) -> Ix:
    from rules.normal.algebra import to_index

    known = to_index(value)
    return _intern(Datum, value, lows, highs).ix if known is None else known


def number(value: Number) -> Poly:
    return poly([(UNIT, value)])


def single(f: Factor, exponent: Number = 1) -> Poly:
    return poly([(term(ALWAYS, [(f, exponent)]), 1)])


def free_symbols(expressions: Iterable[Ix]) -> frozenset[Symbol]:
    return frozenset[Symbol]().union(*map(symbols_of, expressions))


def data_of(expressions: Iterable[Ix]) -> list[Datum]:
    return [a for x in expressions if not isinstance(x, int) for a in atoms_of(x) if isinstance(a, Datum)]


def height_of(expressions: Iterable[Ix]) -> int:
    return max((d.value.height for d in data_of(expressions)), default=0)


def reads_of(expressions: Iterable[Ix]) -> Reads:
    return frozenset(read for d in data_of(expressions) for t, _ in d.value.terms for read in t.reads)


def fresh(avoid: Iterable[Symbol], ranges: Iterable[tuple[Shape, Shape]]) -> list[Symbol]:
    """New variables with these lower and upper bounds. The names repeat where they can, so that caches hit."""
    taken, made, k = {s.name for s in avoid}, [], 0
    for lows, highs in ranges:
        while f"v{k}" in taken:
            k += 1
        made.append(symbol(f"v{k}", "local", lows, highs))
        k += 1
    return made


def bound_name(height: int, k: int, highs: Shape = ()) -> Symbol:
    return symbol(f"b{height}_{k}", "local", (0,) * len(highs), highs)


UNIT = term()
ZERO, ONE = number(0), number(1)
INF = single(factor("inf"))
MINUS_INF = poly([(INF.terms[0][0], -1)])
