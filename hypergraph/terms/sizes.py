"""Solving the equations between sizes that alignment finds."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from hypergraph.errors import AxisError
from hypergraph.index import Ix, Symbol, exact_quotient, linear_in, nonnegative, substitute, symbol, symbols_of

Fault: TypeAlias = Callable[[], str]
"""The message for a constraint, written only if it fails, and then with what is known of the sizes."""


class Sizes:
    """The unknowns are settings and fresh labels. Labels give way to settings, and later unknowns to earlier."""

    def __init__(self) -> None:
        self.names: dict[Symbol, str] = {}
        """Every unknown, oldest first."""
        self.needed: set[str] = set()
        """After `finish`: the settings in constraints that only values can decide, such as that one divides another."""
        self._order: dict[Symbol, int] = {}
        self._settings: dict[str, Symbol] = {}
        self._values: dict[Symbol, Ix] = {}
        self._equations: list[tuple[Ix, Fault]] = []
        self._inequalities: list[tuple[Ix, Fault]] = []
        self._final: dict[Symbol, Ix] = {}

    def fresh(self, name: str) -> Symbol:
        return self._noted(symbol(f"{name}#{len(self.names)}", "local", (1,), ()), name)

    def setting(self, size: Symbol) -> Symbol:
        if size.name not in self._settings:
            self._settings[size.name] = self._noted(size, size.name)
        return self._settings[size.name]

    def _noted(self, unknown: Symbol, name: str) -> Symbol:
        self.names[unknown], self._order[unknown] = name, len(self._order)
        return unknown

    def resolve(self, x: Ix) -> Ix:
        while known := symbols_of(x) & self._values.keys():
            x = replace(x, {s: self._values[s] for s in known})
        return x

    def final(self, x: Ix) -> Ix:
        """`x` in the symbols that the graph uses."""
        x = self.resolve(x)
        values = {s: self._final[s] for s in symbols_of(x) if s in self._final}
        return replace(x, values | {s: rebound(s, self.final).ix for s in symbols_of(x) if s.kind == "loop"})

    def show(self, x: Ix) -> Ix:
        x = self.resolve(x)
        return replace(x, {s: symbol(self.names[s], "size", (1,), ()).ix for s in symbols_of(x) if s in self.names})

    def equate(self, a: Ix, b: Ix, fault: Fault) -> None:
        if a != b:
            self._equations.append((a - b, fault))
            self._solve(rounding=False)

    def require(self, x: Ix, fault: Fault) -> None:
        """`x` must not be negative."""
        self._inequalities.append((x, fault))

    def check(self) -> None:
        for x, fault in self._inequalities:
            if isinstance(value := self.resolve(x), int) and value < 0:
                raise AxisError(fault())

    def free(self, ends: Iterable[Ix], since: int = 0) -> dict[str, Symbol]:
        """The unknowns that have no value, each with a name of its own. Labels count from number `since`.

        Those in `ends`, the sizes of the inputs and outputs, are named first: their order does not depend on
        how the term is bracketed.
        """
        first = [s for x in ends for s in sorted(symbols_of(self.resolve(x))) if self._order.get(s, -1) >= since]
        named = {name: s for name, s in self._settings.items() if s not in self._values}
        for unknown in dict.fromkeys([*first, *list(self.names)[since:]]):
            if unknown.kind == "local" and unknown not in self._values:
                name = self.names[unknown]
                names = (f"{name}_{k}" if k > 1 else name for k in range(1, len(self.names) + 2))
                self.names[unknown] = name = next(n for n in names if n not in named and n not in self._settings)
                named[name] = unknown
        return dict(sorted(named.items(), key=lambda item: self._order[item[1]]))

    def finish(self, ends: Sequence[Ix]) -> tuple[str, ...]:
        """Settle what is left, and give the names of the free sizes."""
        self.free(ends)  # So that the names are those by which `sized` finds the labels.
        self._solve(rounding=True)
        self.check()
        free = self.free(ends)
        self._final = {s: s.ix if s.kind == "size" else symbol(n, "size", (1,), ()).ix for n, s in free.items()}
        unmet = [x for x, _ in self._inequalities if not self._ensure(self.final(x))]
        self.needed = {s.name for s in _symbols(map(self.final, [*(x for x, _ in self._equations), *unmet]))}
        return tuple(free)

    def _solve(self, rounding: bool) -> None:
        progress = True
        while progress:
            progress = False
            for number, (x, fault) in enumerate(self._equations):
                x = self.resolve(x)
                if x == 0:
                    del self._equations[number]
                elif not self._eliminate(x, fault, rounding):
                    continue
                progress = True
                break

    def _eliminate(self, x: Ix, fault: Fault, rounding: bool) -> bool:
        """Give a value to an unknown of `x = 0`. With `rounding`, a label may become a quotient."""
        unknowns = sorted(symbols_of(x) & self._order.keys(), key=lambda s: (s.kind != "local", -self._order[s]))
        lines = [(s, *line) for s in unknowns if (line := linear_in(x, s))]
        for unknown, slope, rest in lines:
            value = exact_quotient(-rest, slope)
            if value is None and isinstance(slope, int) and isinstance(rest, int):
                raise AxisError(fault())
            if value is not None and (unknown.kind == "local" or all(s.kind != "local" for s in symbols_of(value))):
                return self._assign(unknown, value, fault)
        if nonnegative(x - 1) or nonnegative(-x - 1):
            raise AxisError(fault())
        for unknown, slope, rest in lines if rounding else ():
            sign = 1 if nonnegative(slope - 1) else -1
            if unknown.kind == "local" and nonnegative(sign * slope - 1):
                return self._assign(unknown, -sign * rest // (sign * slope), fault)
        return False

    def _assign(self, unknown: Symbol, value: Ix, fault: Fault) -> bool:
        for fact in unknown.facts():
            if nonnegative(-1 - replace(self.resolve(fact), {unknown: value})):
                raise AxisError(fault())
            if not isinstance(value, int) and value not in (s.ix for s in symbols_of(value)):
                self.require(fact, fault)
        self._values[unknown] = value
        return True

    def _ensure(self, x: Ix) -> bool:
        """Raise the least value of a size until `x >= 0`, as a window needs of the axis that it slides along."""
        if nonnegative(x):
            return True
        for size in sorted(s for s in symbols_of(x) if s.kind == "size"):
            line = linear_in(x, size)
            if symbols_of(x) == {size}:
                least = bisect.bisect(range(1 << 40), False, key=lambda n: _holds(x, size, n))
                lows: tuple[Ix, ...] = (*(low for low in size.lows if not isinstance(low, int)), least)
            elif line and line[0] == 1:
                lows = (*size.lows, -line[1])
            else:
                continue
            larger = symbol(size.name, "size", lows, size.highs)
            circular = any(size in symbols_of(low) for s in _symbols(self._final.values()) for low in s.lows)
            if (
                not circular
                and not size.highs
                and larger.least >= size.least
                and nonnegative(replace(x, {size: larger.ix}))
            ):
                self._final = {s: replace(value, {size: larger.ix}) for s, value in self._final.items()}
                return True
        return False


def replace(x: Ix, values: Mapping[Symbol, Ix]) -> Ix:
    try:
        return substitute(x, values)
    except (ValueError, ZeroDivisionError):
        raise AxisError(f"the size {x} divides by something that is not positive") from None


def rebound(counter: Symbol, change: Callable[[Ix], Ix]) -> Symbol:
    """A loop symbol carries its range, so it changes with the sizes."""
    return symbol(counter.name, counter.kind, tuple(map(change, counter.lows)), tuple(map(change, counter.highs)))


def _holds(x: Ix, size: Symbol, value: int) -> bool:
    return value > 0 and nonnegative(replace(x, {size: value}))


def _symbols(expressions: Iterable[Ix]) -> set[Symbol]:
    return {s for x in expressions for s in symbols_of(x)}
