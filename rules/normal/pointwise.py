"""The pointwise functions of normal forms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from fractions import Fraction

from hypergraph import ops
from hypergraph.ops.formula import OPERANDS
from hypergraph.signs import FINITE, POSITIVE
from rules.normal import algebra as al
from rules.normal import functions as fn
from rules.normal.terms import Poly, number


def _either(*conditions: Poly) -> Poly:
    return al.complement(al.mul(*map(al.complement, conditions)))


_PRIMITIVES: dict[str, Callable[..., Poly]] = {
    "add": al.add,
    "mul": al.mul,
    "and": al.mul,
    "or": _either,
    "not": al.complement,
    "exp": fn.exp,
    "relu": fn.relu,
    "sign": lambda x: al.sub(fn.positive(x), fn.positive(al.scale(x, -1))),
}
POWERS = {"recip": Fraction(-1), "sqrt": Fraction(1, 2), "rsqrt": Fraction(-1, 2)}


def is_spelled_out(name: str) -> bool:
    """Whether `function_value` can say more of a pointwise function than that it is one."""
    return name in _PRIMITIVES or ops.POINTWISE[name].definition is not None


def function_value(name: str, *args: Poly, inside: bool = False) -> Poly:
    """A pointwise function of normal forms, by the definition in its record.

    `inside` says that the arguments lie in its domain, as all do within a definition of a function that is total.
    """
    if name in _PRIMITIVES:
        return _PRIMITIVES[name](*args)
    function = ops.POINTWISE[name]
    if function.definition is not None:
        operands = dict(zip(OPERANDS, args, strict=False))
        within = functools.partial(function_value, inside=not function.partial)
        return function.definition.compute(operands, fn.constant, within)
    if name in POWERS:
        return fn.power(args[0], POWERS[name], function.domain & FINITE if inside else FINITE)
    if name == "log":
        return fn.log(args[0], POSITIVE if inside else FINITE)
    if name == "where":
        return fn.select(*args)
    return compare(name, *args) if name in ("lt", "le", "eq") else fn.unknown(name, *args)


def compare(name: str, a: Poly, b: Poly) -> Poly:
    def decide(x: Poly, y: Poly) -> Poly:
        if x is y:
            return number(name != "lt")
        gap = al.settle(al.sub(y, x))
        if name == "eq":
            return fn.is_zero(gap)
        return fn.positive(gap) if name == "lt" else al.complement(fn.positive(al.scale(gap, -1)))

    return al.by_cases(decide, a, b)


def divide(name: str, a: Poly, b: Poly) -> Poly:
    top, bottom = al.to_index(a), al.to_index(b)
    if top is None or not isinstance(bottom, int) or bottom <= 0:
        return fn.unknown(name, a, b)
    return al.from_index(top // bottom if name == "floordiv" else top % bottom)
