"""Recognising a formula in one variable as strictly monotone, by the signs of its slope on each side of zero."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from hypergraph import ops
from hypergraph.evaluate import Values
from hypergraph.ops import POINTWISE
from hypergraph.passes.axes import inlined
from hypergraph.signs import ANY, FINITE, Signs, product_signs, sum_signs
from hypergraph.wire import Array, Wire

Constant: TypeAlias = Callable[[Array], Values | None]

_ZERO, _UP, _DOWN = frozenset([0]), frozenset([1]), frozenset([-1])
_DEPTH = 6


class _Branch(NamedTuple):
    """A continuous function on an open half-line: the signs of its values and slopes, and its limit at zero."""

    value: Signs
    slope: Signs
    limit: Values


class _Unclear(Exception):
    pass


def monotone_in(wire: Wire, constant: Constant) -> Iterator[Array]:
    """The arrays that a wire reads more than once, entry by entry, and in which it is strictly monotone."""
    inner = list(_inner(wire.array, _DEPTH))
    for source, uses in collections.Counter(inner).items():
        if uses > 1 and source.dtype == wire.dtype and constant(source) is None:
            try:
                with np.errstate(all="ignore"):
                    below, at, above = (_branch(wire.array, source, side, constant, _DEPTH) for side in (-1, 0, 1))
            except _Unclear:
                continue
            joined = np.all((below.limit == at.limit) & (at.limit == above.limit))
            if joined and below.slope == above.slope and above.slope in (_UP, _DOWN):
                yield source


def _operands(x: Array) -> list[Array]:
    """Those of an entrywise edge, read as `x` reads its result."""
    return inlined(x) if x.wire.is_pointwise and not isinstance(x.wire.op, ops.Cast) else []


def _inner(x: Array, depth: int) -> Iterator[Array]:
    for operand in _operands(x) if depth else ():
        yield operand
        yield from _inner(operand, depth - 1)


def _branch(x: Array, source: Array, side: int, constant: Constant, depth: int) -> _Branch:
    if x == source:
        return _Branch(frozenset([side]), frozenset([abs(side)]), np.zeros(()))
    if (values := constant(x)) is not None:
        if not np.isfinite(values).all():
            raise _Unclear
        return _Branch(_signs(values), _ZERO, values)
    operands, name = _operands(x), x.wire.op.label
    if not operands or not depth:
        raise _Unclear
    if name == "where":
        test = _branch(operands[0], source, side, constant, depth - 1).value
        if len(test) > 1:
            raise _Unclear
        return _branch(operands[2 if test == _ZERO else 1], source, side, constant, depth - 1)
    value, slope, limit = _apply(name, [_branch(y, source, side, constant, depth - 1) for y in operands])
    if not np.isfinite(limit).all():
        raise _Unclear
    # A function that starts at zero or beyond and moves away keeps its sign.
    return _Branch(value & sum_signs(_signs(limit), product_signs(slope, frozenset([side]))), slope, limit)


def _apply(name: str, xs: list[_Branch]) -> _Branch:
    x = xs[0]
    if name == "contract":
        return functools.reduce(_times, xs)
    function = POINTWISE[name]
    limit = np.asarray(function.numpy(*(y.limit for y in xs)), np.float64)
    if name == "add":
        values, slopes = [y.value for y in xs], [y.slope for y in xs]
        return _Branch(functools.reduce(sum_signs, values), functools.reduce(sum_signs, slopes), limit)
    if function.slope and _stays_inside(function, x.value):
        value = frozenset[int]().union(*(function.signs[sign + 2] for sign in x.value))
        return _Branch(value & FINITE, product_signs(x.slope, frozenset([function.slope])), limit)
    if (function.extreme or name in ("lt", "le")) and len(xs) == 2:
        gap = sum_signs(xs[1].value, product_signs(x.value, _DOWN))
        if len(gap) == 1 and name in ("lt", "le"):
            holds = gap == _UP or (gap == _ZERO and name == "le")
            return _Branch(_UP if holds else _ZERO, _ZERO, np.array(float(holds)))
        if len(gap) == 1:
            return xs[1] if gap == {function.extreme} else xs[0]
    if len(x.value) == 1:
        factor = {"abs": x.value, "relu": _UP if x.value == _UP else _ZERO}.get(name)
        if factor is not None:
            return _Branch(product_signs(x.value, factor), product_signs(x.slope, factor), limit)
        if name == "sign":
            return _Branch(x.value, _ZERO, np.array(float(min(x.value))))
    raise _Unclear


def _stays_inside(function: ops.Pointwise, signs: Signs) -> bool:
    """Whether a function is finite on operands of these signs, and has no pole between them."""
    finite = all(function.signs[sign + 2] <= FINITE for sign in signs)
    return finite and (function.domain == ANY or (len(signs) == 1 and signs <= function.domain - _ZERO))


def _times(a: _Branch, b: _Branch) -> _Branch:
    slope = sum_signs(product_signs(a.slope, b.value), product_signs(a.value, b.slope))
    return _Branch(product_signs(a.value, b.value), slope, a.limit * b.limit)


def _signs(values: Values) -> Signs:
    return frozenset(map(int, np.unique(np.sign(values))))
