"""Maxima as sets: two are equal if their sets are, and an increasing function may be applied member by member."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from fractions import Fraction

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.dtypes import LOWEST
from hypergraph.index import Shape
from hypergraph.wire import Array, Wire
from rules.normal import algebra as al
from rules.normal import binding
from rules.normal import functions as fn
from rules.normal.guards import subtract, tidy
from rules.normal.normaliser import Normaliser, extreme
from rules.normal.pointwise import function_value, is_spelled_out
from rules.normal.terms import ONE, Guard, Poly, free_symbols, number, poly
from rules.signs import FINITE, NONNEGATIVE

_INCREASING = {"relu"} | {
    name
    for name, function in ops.POINTWISE.items()
    if function.slope > 0 and is_spelled_out(name) and (not function.partial or function.signs[1] in ({1}, {-1}))
}
"""The functions that never fall, over all the extended reals."""


def same_sets(normaliser: Normaliser, sides: list[tuple[Array, bool]], point: Shape, context: Guard) -> bool:
    """Whether two entries, each with whether it is known to be defined, are the extreme of one set."""
    signs = sorted({_extreme(x.wire) for x, _ in sides} - {0})
    for elements, sign in itertools.product((Normaliser.elements, _pushed_in), signs):
        sets = [elements(normaliser, x.wire, x.at(point), sign, defined) for x, defined in sides]
        if all(_covers(whole, part, context) for whole, part in (sets, sets[::-1])):
            return True
    return False


def _extreme(wire: Wire) -> int:
    while wire.op in (ops.Map("copy"), ops.Map("relu")):
        wire = wire.inputs[0]
    return extreme(wire)


def _covers(whole: Poly, part: Poly, context: Guard) -> bool:
    for t, _ in part.terms:
        left = [g for g in [tidy(t.guard | context)] if g is not None]
        for u, _ in whole.terms:
            if (u.bound, u.powers) == (t.bound, t.powers):
                left = [piece for g in left for piece in subtract(g, u.guard)]
        if left:
            return False
    return True


def _pushed_in(normaliser: Normaliser, wire: Wire, point: Shape, sign: int, defined: bool) -> Poly:
    """As `Normaliser.elements`, but `f(max(x))` is the set of all `f(x)`, if `f` increases and there is some `x`."""
    if found := _increasing(normaliser, wire, point):
        x, function = found
        inner = _pushed_in(normaliser, x.wire, x.at(point), sign, False)
        if fn.exists(inner) is ONE:
            parts = []
            for t, _ in inner.terms:
                variables, body = al.opened(t, free_symbols(point)) if t.bound else ((), poly([(t, 1)]))
                for u, _ in body.terms:
                    value = al.scale(function(al.scale(u.powers[0][0].args[0], sign)), sign)
                    parts.append(binding.bind(variables, al.guarded(u.guard, fn.members(value))))
            return al.settle(al.join(parts))
    return normaliser.elements(wire, point, sign, defined)


def _increasing(normaliser: Normaliser, wire: Wire, point: Shape) -> tuple[Array, Callable[[Poly], Poly]] | None:
    """An operand, and the wire's entry as a function of that operand's that never decreases."""
    op, operands = wire.op, wire.operands
    if wire in normaliser.cuts or wire.dtype not in LOWEST or not wire.is_pointwise:
        return None
    if isinstance(op, ops.Map) and op.name in _INCREASING:
        return operands[0], functools.partial(function_value, op.name)
    if (turn := extreme(wire)) and len(operands) == 2 and isinstance(edge := value_of(operands[1]), Fraction):
        return operands[0], lambda y: al.add(
            number(edge), al.scale(fn.relu(al.scale(al.sub(y, number(edge)), turn)), turn)
        )
    if (slope := _leak(wire)) is not None:
        return operands[1], lambda y: al.sub(fn.relu(y), al.scale(fn.relu(al.scale(y, -1)), slope))
    if len(operands) == 2 and op in (ops.Contract(), ops.Map("add")):
        combine, allowed = (al.mul, NONNEGATIVE) if isinstance(op, ops.Contract) else (al.add, FINITE)
        for x, other in (operands, operands[::-1]):
            if _holds_extreme(normaliser, x.wire) and normaliser.signs.read(other) <= allowed:
                return x, lambda y: combine(y, normaliser.read(other, point, False))  # noqa: B023
    return None


def _leak(wire: Wire) -> Fraction | None:
    """The slope `c > 0`, if a wire is `where(0 < y, y, c · y)`."""
    if wire.op != ops.Map("where"):
        return None
    test, y, low = wire.operands
    if test.wire.op not in (ops.Map("lt"), ops.Map("le")) or low.wire.op != ops.Contract():
        return None
    if not low.wire.is_pointwise:
        return None
    zero, compared = (test.over(x) for x in test.wire.operands)
    others = [low.over(x) for x in low.wire.operands if low.over(x) != y]
    slope = value_of(others[0]) if len(others) == 1 and len(low.wire.operands) == 2 else None
    return slope if value_of(zero) == 0 and compared == y and isinstance(slope, Fraction) and slope > 0 else None


def _holds_extreme(normaliser: Normaliser, wire: Wire) -> bool:
    while wire not in normaliser.cuts and isinstance(wire.op, ops.Map) and wire.op.name in _INCREASING:
        wire = wire.inputs[0]
    return wire not in normaliser.cuts and bool(extreme(wire))
