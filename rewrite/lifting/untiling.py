"""Turning a reduction over tiles and lanes into one over the axis that they cover.

Each step is a change of variables that is one to one, or a split of a range, so it is valid for any body. The
indices only say which step is worth taking.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hypergraph import index as ix
from hypergraph.index import Floor, Ix, Symbol
from rewrite.lifting import points
from rewrite.lifting import terms as t
from rewrite.lifting.terms import Term


def untiled(op: str, variables: Sequence[Symbol], body: Term, avoid: Iterable[Symbol], source: str) -> Term | None:
    """The reduction after one step, or None if it is as plain as it gets."""
    taken = {*avoid, *variables, *body.symbols}
    if (nested := _nested(op, variables, body, taken)) is not None:
        return t.reduce(op, (*variables, *nested[0]), nested[1], source)
    if body.op == t.REDUCTIONS[op] and any(_nested(op, variables, x, taken) for x in body.args):
        first, second = (t.reduce(op, variables, x, source) for x in body.args)
        return t.combine(op, first, second, source)
    addresses = _addresses(body, variables)
    for high, low in itertools.permutations(variables, 2):
        count = t.extent(low)
        if any(_slope(x, high) == count * _slope(x, low) != 0 for x in addresses):
            both = t.fresh(low.name, t.extent(high) * count, taken)
            others = [v for v in variables if v not in (high, low)]
            merged = t.substitute(body, {high: both // count, low: both % count})
            return t.reduce(op, (*others, *t.variables_of([both])), merged, source)
    for v in variables:
        others = [u for u in variables if u is not v]
        if (only := _pinned(v, body, t.identity(op, body.kind))) is not None:
            value = t.where(t.within(only, t.extent(v)), t.substitute(body, {v: only}), t.identity(op, body.kind))
            return t.reduce(op, others, value, source)
        if (moved := _shifted(op, v, body, addresses, taken)) is not None:
            return t.reduce(op, (*others, *moved[0]), moved[1], source)
    return None


def cuts(v: Symbol, body: Term) -> list[int]:
    """The values of a variable at which a mask on it alone changes."""
    tests = [x for x in _using(body, [v]) if x.op == "holds" and x.symbols == {v} and x.static]
    found = {k for x in tests if (k := _threshold(x.index[0], v)) is not None and 0 < k < t.extent(v)}
    for test in tests if not found and t.extent(v) <= points.MOST_POINTS else ():
        changes = np.flatnonzero(np.diff(points.tabulate(test, [v]))) + 1
        found.update(map(int, changes) if len(changes) <= 2 else ())
    return sorted(found)


def edges(v: Symbol, body: Term) -> list[int]:
    """The values of a variable at which a read enters or leaves its tensor."""
    reads = (x for x in _using(body, [v]) if x.op == "read")
    limits = (y for x in reads for p, n in zip(x.index, x.attribute.shape, strict=True) for y in (p, n - 1 - p))
    return sorted({k for y in limits if (k := _threshold(y, v)) is not None and 0 < k < t.extent(v)})


def pieces(v: Symbol, at: Sequence[int], body: Term, avoid: Iterable[Symbol]) -> list[tuple[Ix, Term]]:
    """The range of a variable, cut at some values: a position in each piece, and the body there."""
    ends = [0, *at, t.extent(v)]
    positions = [t.fresh(v.name, stop - start, set(avoid) - {v}) for start, stop in itertools.pairwise(ends)]
    return [(p, t.substitute(body, {v: start + p})) for start, p in zip(ends, positions, strict=False)]


def _threshold(x: Ix, v: Symbol) -> int | None:
    """The first value of the variable at which `x >= 0` has changed, if `x` is linear."""
    match ix.linear_in(x, v):
        case (int(slope), int(rest)) if slope:
            return -(rest // slope) if slope > 0 else rest // -slope + 1
    return None


def _using(body: Term, variables: Sequence[Symbol]) -> Iterator[Term]:
    return t.subterms(body, lambda x: not x.symbols.isdisjoint(variables))


def _addresses(body: Term, variables: Sequence[Symbol]) -> list[Ix]:
    """Where the body reads, with the numerators in those indices."""
    indices = [x for term in _using(body, variables) if term.op in ("read", "gather") for x in term.index]
    return [*indices, *(a.top for x in indices for a in ix.atoms_of(x) if isinstance(a, Floor))]


def _slope(x: Ix, v: Symbol) -> int:
    return dict(ix.terms_of(x)).get((v,), 0)


def _nested(op: str, outer: Sequence[Symbol], body: Term, taken: set[Symbol]) -> tuple[tuple[Symbol, ...], Term] | None:
    """The variables and the body of a reduction inside, if it runs along an axis that the outer one does too."""
    if body.op == op:
        variables, inner = t.opened(body, taken)
        shared = (x for x in _addresses(inner, variables) if any(_slope(x, v) for v in variables))
        return (variables, inner) if any(_slope(x, v) for x in shared for v in outer) else None
    if body.op == "where" and body.args[2] is t.identity(op, body.kind):
        found = _nested(op, outer, body.args[1], taken)
        return found and (found[0], t.where(body.args[0], found[1], body.args[2], body.source))
    for factor, other in itertools.permutations(body.args) if body.op == "mul" else ():
        distributes = op == "sum" or (op != "prod" and other.value is not None and 0 < float(other.value) < np.inf)
        if distributes and (found := _nested(op, outer, factor, taken)) is not None:
            return found[0], t.mul(found[1], other, body.source)
    return None


def _pinned(v: Symbol, body: Term, identity: Term) -> Ix | None:
    """The one value of a variable at which the body is not masked."""
    guarded = body.op == "where" and body.args[2] is identity
    tests = [x.index[0] for x in t.conjuncts(body.args[0]) if x.op == "holds" and x.static] if guarded else []
    lines = (ix.linear_in(x, v) for x in tests if -x in tests)
    return next((-line[1] for line in lines if line and line[0] == 1), None)


def _shifted(
    op: str, v: Symbol, body: Term, addresses: Sequence[Ix], taken: set[Symbol]
) -> tuple[tuple[Symbol, ...], Term] | None:
    """A variable that counts from the start of the result's own tile is made to count from the start of the axis."""
    origins = {_tile_origin(x) for x in addresses if _slope(x, v) == 1 and ix.linear_in(x, v)}
    if len(origins) != 1 or (origin := origins.pop()) == 0 or not ix.symbols_of(origin) <= body.symbols:
        return None
    if not all(map(np.isfinite, ix.bounds(origin))):
        return None
    low, high = map(int, ix.bounds(origin))
    position = t.fresh(v.name, high - low + t.extent(v), taken)
    old = position + low - origin
    moved = t.where(t.within(old, t.extent(v)), t.substitute(body, {v: old}), t.identity(op, body.kind))
    return t.variables_of([position]), moved


def _tile_origin(x: Ix) -> Ix:
    """The terms of an index that say where a tile starts, such as `64 * (i // 64)` or a maximum of that and 0."""
    if not t.is_static(x):
        return 0
    atoms = [(m[0], c) for m, c in ix.terms_of(x) if len(m) == 1]
    return sum((c * a.ix for a, c in atoms if isinstance(a, t.Datum) or (isinstance(a, Floor) and c > 1)), 0)
