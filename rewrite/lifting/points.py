"""Terms that positions alone decide, worked out in numpy at every position."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np

from hypergraph import index as ix
from hypergraph.index import Floor, Ix, Symbol
from rewrite.lifting import terms as t
from rewrite.lifting.errors import Unreadable, spend
from rewrite.lifting.terms import Datum, Term

Values = np.ndarray[Any, Any]

MOST_POINTS = 1 << 24


class Table:
    """Integers that were worked out beforehand. A position outside the table reads its nearest entry."""

    def __init__(self, name: str, data: Values) -> None:
        self.name, self.data, self.limits = name, data, (int(data.min()), int(data.max()))

    def at(self, *position: Ix) -> Ix:
        return self.limits[0] if self.limits[0] == self.limits[1] else t.node("table", "int", (), position, self).ix

    def __str__(self) -> str:
        return self.name


def grid(variables: Sequence[Symbol]) -> dict[Symbol, Values]:
    shape = [t.extent(v) for v in variables]
    if math.prod(shape) > MOST_POINTS:
        raise Unreadable(f"its indices are not affine, and have more than {MOST_POINTS:,} positions to go through")
    return dict(zip(variables, np.indices(shape, sparse=True), strict=True))


def tabulate(term: Term, variables: Sequence[Symbol]) -> Values:
    """An axis for each variable."""
    return np.broadcast_to(values(term, grid(variables)), [t.extent(v) for v in variables])


@lru_cache(256)
def truths(condition: Term, variables: tuple[Symbol, ...]) -> Values:
    """As `tabulate`, remembered. A mask is met again under each term that it guards."""
    return tabulate(condition, variables)


def values(root: Term, at: Mapping[Symbol, Any]) -> Any:
    """An integer or a condition. A condition that depends on data counts as true."""

    points = math.prod(np.broadcast_shapes(*map(np.shape, at.values())))

    def atom(a: ix.Atom) -> Any:
        if isinstance(a, Floor):
            return index(a.top) // index(a.bottom)
        if isinstance(a, Datum):
            return term(a.term)
        assert isinstance(a, Symbol)
        return at[a]

    @cache
    def index(x: Ix) -> Any:
        return sum((c * math.prod(map(atom, monomial)) for monomial, c in ix.terms_of(x)), np.int64(0))

    @cache
    def term(x: Term) -> Any:
        spend(1 + points // 20_000)
        if x.op in ("and", "or"):
            return reduce(np.logical_and if x.op == "and" else np.logical_or, map(term, x.args))
        if x.kind == "bool" and not x.static:
            return True
        if x.bound:
            v, rest = x.bound[0], t.reduce(x.op, x.bound[1:], x.args[0])
            fold = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}[x.op]
            return reduce(fold, (values(rest, {**at, v: k}) for k in range(t.extent(v))))
        match x.op, [*map(index, x.index), *map(term, x.args)]:
            case "constant", _ if x.kind == "bool":
                return x.value
            case "index", [a]:
                return a
            case "holds", [a]:
                return a >= 0
            case "not", [a]:
                return np.logical_not(a)
            case "where" | "maximum" | "minimum", operands if x.kind == "int":
                return getattr(np, x.op)(*operands)
            case "bitwise", operands:
                return getattr(np, x.attribute)(*operands)
            case "quotient" | "remainder", [a, b]:
                divisor = np.where(b == 0, 1, b)
                remainder = np.fmod(a, divisor)
                return remainder if x.op == "remainder" else (a - remainder) // divisor
            case "table", position:
                data = x.attribute.data
                return data[tuple(np.clip(p, 0, n - 1) for p, n in zip(position, data.shape, strict=True))]
        raise Unreadable("it computes a position or a mask in floating point")

    return term(root)
