"""Recognising a formula in one variable as strictly monotone, by the signs of its slope on each side of zero."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from hypergraph import ops
from hypergraph.evaluate import Values
from hypergraph.ops import POINTWISE
from hypergraph.wire import Array, Wire

Signs: TypeAlias = frozenset[int]
Constant: TypeAlias = Callable[[Array], Values | None]

_ANY, _ZERO, _UP, _DOWN = frozenset([-1, 0, 1]), frozenset([0]), frozenset([1]), frozenset([-1])
_DEPTH = 6
_RISING = {"exp", "expm1", "tanh", "sigmoid", "erf", "softplus", "elu", "copy", "detach"}
_POSITIVE = {"exp", "sigmoid", "softplus"}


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
    wire = x.wire
    entrywise = isinstance(wire.op, ops.Map | ops.Contract) and wire.operands[0].rank == wire.degree
    return [x.over(operand) for operand in wire.operands] if entrywise else []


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
        return _branch(operands[1 + (test == _ZERO)], source, side, constant, depth - 1)
    value, slope, limit = _apply(name, [_branch(y, source, side, constant, depth - 1) for y in operands])
    if not np.isfinite(limit).all():
        raise _Unclear
    # A function that starts at zero or beyond and moves away keeps its sign.
    return _Branch(value & _sum(_signs(limit), _product(slope, frozenset([side]))), slope, limit)


def _apply(name: str, xs: list[_Branch]) -> _Branch:
    x = xs[0]
    if name == "contract":
        return functools.reduce(_times, xs)
    limit = np.asarray(POINTWISE[name].numpy(*(y.limit for y in xs)), np.float64)
    if name == "add":
        values, slopes = [y.value for y in xs], [y.slope for y in xs]
        return _Branch(functools.reduce(_sum, values), functools.reduce(_sum, slopes), limit)
    if name in _RISING:
        return _Branch(_UP if name in _POSITIVE else x.value, x.slope, limit)
    if name in ("lt", "le", "maximum", "minimum", "clamp_min", "clamp_max") and len(xs) == 2:
        gap = _sum(xs[1].value, _product(x.value, _DOWN))
        if len(gap) == 1 and name in ("lt", "le"):
            holds = gap == _UP or (gap == _ZERO and name == "le")
            return _Branch(_UP if holds else _ZERO, _ZERO, np.array(float(holds)))
        if len(gap) == 1:
            return xs[(gap == _UP) == (name in ("maximum", "clamp_min"))]
    if len(x.value) == 1:
        factor = {"abs": x.value, "relu": _UP if x.value == _UP else _ZERO}.get(name)
        if factor is not None:
            return _Branch(_product(x.value, factor), _product(x.slope, factor), limit)
        if name == "sign":
            return _Branch(x.value, _ZERO, np.array(float(min(x.value))))
        if (name == "recip" and x.value != _ZERO) or (name in ("sqrt", "rsqrt", "log", "log1p") and x.value == _UP):
            slope = _product(x.slope, _DOWN if name in ("recip", "rsqrt") else _UP)
            return _Branch(_ANY if name == "log" else x.value, slope, limit)
    raise _Unclear


def _times(a: _Branch, b: _Branch) -> _Branch:
    slope = _sum(_product(a.slope, b.value), _product(a.value, b.slope))
    return _Branch(_product(a.value, b.value), slope, a.limit * b.limit)


def _signs(values: Values) -> Signs:
    return frozenset(map(int, np.unique(np.sign(values))))


def _sum(a: Signs, b: Signs) -> Signs:
    return frozenset[int]().union(*(_ANY if x * y < 0 else [x or y] for x, y in itertools.product(a, b)))


def _product(a: Signs, b: Signs) -> Signs:
    return frozenset(x * y for x, y in itertools.product(a, b))
