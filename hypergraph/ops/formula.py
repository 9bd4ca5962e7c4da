"""Formulas in the pointwise functions, for the columns of a record. Any domain can compute one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias, TypeVar

from hypergraph.exact import Exact, Irrational, snap

T = TypeVar("T")
Part: TypeAlias = "Formula | int | float | Fraction | Irrational"


@dataclass(frozen=True, eq=False)
class Formula:
    """A pointwise function or "mul" of other formulas. With no operands it is a number, or else a variable."""

    name: str
    operands: tuple[Formula, ...] = ()
    number: Exact | None = None

    def compute(self, variables: Mapping[Formula, T], number: Callable[[Exact], T], apply: Callable[..., T]) -> T:
        """The value in a domain that has these numbers, and where `apply(name, *operands)` is a function's value."""
        values = dict(variables)

        def value(part: Formula) -> T:
            if part.number is not None:
                return number(part.number)
            if part not in values:
                values[part] = apply(part.name, *map(value, part.operands))
            return values[part]

        return value(self)

    def __add__(self, other: Part) -> Formula:
        return call("add", self, other)

    def __radd__(self, other: Part) -> Formula:
        return call("add", other, self)

    def __mul__(self, other: Part) -> Formula:
        return call("mul", self, other)

    def __rmul__(self, other: Part) -> Formula:
        return call("mul", other, self)

    def __neg__(self) -> Formula:
        return -1 * self

    def __sub__(self, other: Formula | int) -> Formula:
        return self + -other

    def __rsub__(self, other: Part) -> Formula:
        return other + -self

    def __truediv__(self, other: Formula | int) -> Formula:
        return self * (Fraction(1, other) if isinstance(other, int) else call("recip", other))

    def __rtruediv__(self, other: Part) -> Formula:
        return other * call("recip", self)

    def __lt__(self, other: Part) -> Formula:
        return call("lt", self, other)

    def __gt__(self, other: Part) -> Formula:
        return call("lt", other, self)

    def __le__(self, other: Part) -> Formula:
        return call("le", self, other)

    def __ge__(self, other: Part) -> Formula:
        return call("le", other, self)


def call(name: str, *operands: Part) -> Formula:
    return Formula(name, tuple(map(_formula, operands)))


def where(condition: Formula, chosen: Part, otherwise: Part) -> Formula:
    return call("where", condition, chosen, otherwise)


def _formula(part: Part) -> Formula:
    if isinstance(part, Formula):
        return part
    return Formula("number", number=snap(float(part)) if isinstance(part, int | float) else part)


X, Y, Z = OPERANDS = (Formula("x"), Formula("y"), Formula("z"))
RESULT = Formula("result")
COTANGENT = Formula("cotangent")
"""The gradient that reaches the result."""
