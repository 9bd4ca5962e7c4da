"""The transpose of a read: from the gradient of `wire[f(p)]` to the gradient of `wire`.

Where `u = f(p)` can be solved for some of `p`, the result is again a read, under a mask and summed over the rest of
`p`. Otherwise it is a scatter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph.broadcast import finest
from hypergraph.index import Ix, axis, interval, linear_in, nonnegative, positions, product, substitute, symbols_of
from hypergraph.passes.axes import axes_of, keep, summed, used
from hypergraph.wire import Array


class _Term(NamedTuple):
    axis: int
    slope: Ix


def compacted(x: Array, factors: Sequence[Array]) -> tuple[Array, Array]:
    """`x` without the axes along which it repeats, and the product of the factors, summed over those."""
    x = finest(x)
    factors = [y.reshape(x.shape) for y in factors]
    varying = sorted(used(x))
    order = [*varying, *(k for k in range(x.rank) if k not in varying)]
    return keep(x, varying), summed([y.permute(order) if order else y for y in factors], len(varying))


def transposed(x: Array, factors: Sequence[Array]) -> Array:
    """The gradient of the wire that `x` reads, if that of `x` is the product of the factors."""
    if 0 in x.shape:
        return b.constant(0, x.dtype, x.wire.shape)
    if x.is_whole:
        return b.mul(*factors)
    x, gradient = compacted(x, factors)
    for k in range(x.rank):
        slopes = (line[0] for part in x.index if (line := linear_in(part, axis(k, x.shape[k]))))
        if any(isinstance(slope, int) and slope < 0 for slope in slopes):
            x, gradient = (y.narrow(k, y.shape[k] - 1, y.shape[k], -1) for y in (x, gradient))
    return _solved(x, gradient) or _scattered(x, gradient)


def _solved(x: Array, gradient: Array) -> Array | None:
    """None unless every index is affine."""
    digits: list[list[_Term]] = []
    seen: set[int] = set()
    for part in x.index:
        terms = _terms(part, x)
        if terms is None:
            return None
        digits.append(_apart([term for term in terms if term.axis not in seen], x))
        seen.update(term.axis for term in terms)
    free = sorted(seen - {term.axis for terms in digits for term in terms})
    rank = len(x.index)
    shape = (*x.wire.shape, *(x.shape[k] for k in free))
    at = positions(shape)
    point: dict[int, Ix] = dict(zip(free, at[rank:], strict=True))
    # Each of these is at least zero where the entry was read.
    bounds: list[Ix] = []
    for u, part, terms in zip(at, x.index, digits, strict=False):
        known = {axis(k, x.shape[k]): point.get(k, 0) for k in axes_of((part,), x.shape)}
        rest = u - substitute(part, known)
        for term in terms:
            point[term.axis], rest = rest // term.slope, rest % term.slope
        bounds += [rest, -rest]
    for k, extent in enumerate(x.shape):
        if nonnegative(point[k]) and nonnegative(extent - 1 - point[k]):
            continue
        before, after = -interval(point[k])[0], interval(point[k] - extent + 1)[1]
        if isinstance(before, int) and isinstance(after, int):
            # Zeros on both sides keep a slice's gradient a plain concatenation.
            gradient, point[k] = b.pad(gradient, k, max(before, 0), max(after, 0)), point[k] + max(before, 0)
        else:
            bounds += [point[k], extent - 1 - point[k]]
            point[k] %= extent
    result = gradient.reindex(shape, [point[k] for k in range(x.rank)])
    masks = [b.holds(shape, bound) for bound in bounds if not nonnegative(bound)]
    if masks:
        result = b.where(b.pointwise("and", *masks) if len(masks) > 1 else masks[0], result, 0)
    return b.contract([result], len(free))


def _terms(part: Ix, x: Array) -> list[_Term] | None:
    """The axes of an affine index, each with its slope, which is positive."""
    terms = []
    for k in axes_of((part,), x.shape):
        line = linear_in(part, axis(k, x.shape[k]))
        if line is None or not nonnegative(line[0] - 1) or any(s.kind == "axis" for s in symbols_of(line[0])):
            return None
        terms.append(_Term(k, line[0]))
    return terms


def _apart(terms: list[_Term], x: Array) -> list[_Term]:
    """Terms that are like the digits of a number, largest slope first. Of two that overlap, the longer axis stays."""
    chosen: list[_Term] = []
    for term in sorted(terms, key=lambda term: -interval(x.shape[term.axis])[1]):
        trial = sorted([*chosen, term], key=lambda term: interval(term.slope)[::-1], reverse=True)
        spans = [term.slope * (x.shape[term.axis] - 1) for term in trial]
        if all(nonnegative(term.slope - 1 - sum(spans[k + 1 :], 0)) for k, term in enumerate(trial)):
            chosen = trial
    return chosen


def _scattered(x: Array, gradient: Array) -> Array:
    """Axes of the wire that are read as they are stay apart, and the others are flattened for one scatter."""
    at, sizes = positions(x.shape), x.wire.shape
    plain = {}
    for number, part in enumerate(x.index):
        others = axes_of(x.index[:number] + x.index[number + 1 :], x.shape)
        if part != 0 and part in at and x.shape[at.index(part)] == sizes[number] and at.index(part) not in others:
            plain[number] = at.index(part)
    mixed = [number for number in range(len(sizes)) if number not in plain]
    flat: Ix = 0
    for number in mixed:
        flat = flat * sizes[number] + x.index[number]
    rest = [k for k in range(x.rank) if k not in plain.values()]
    lead = tuple(sizes[number] for number in plain)
    rows = (*lead, product(x.shape[k] for k in rest))
    index, values = (y.permute([*plain.values(), *rest]).reshape(rows) for y in (b.position(x.shape, flat), gradient))
    zeros = b.constant(0, gradient.dtype, (*lead, product(sizes[number] for number in mixed)))
    result = b.scatter(zeros, index, values, -1, add=True).reshape((*lead, *(sizes[number] for number in mixed)))
    order = [*plain, *mixed]
    return result.permute([order.index(number) for number in range(len(sizes))])
