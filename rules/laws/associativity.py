"""Associativity: the order of contractions, and the grouping and splitting of sums."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import exact, ops
from hypergraph.broadcast import apply
from hypergraph.definitions import along
from hypergraph.index import Ix, positions
from hypergraph.passes.axes import inlined, keep, plain_axis, spread, used
from hypergraph.wire import Array
from rules.declare import Match, Pattern, rule
from rules.equations import Sides, law, unless, when
from rules.properties import Property as Is

_MAX_OPERANDS = 5
_BLOCK = 64


class Grouping(NamedTuple):
    """A way to bracket a sum of products: `first` is multiplied and summed over `summed` before it meets `rest`."""

    first: list[Array]
    rest: list[Array]
    summed: list[int]


def _three_matrices(i: int, j: int, k: int, n: int) -> Array:
    return b.matmul(b.matmul(b.argument(0, (i + 8, j)), b.argument(1, (j, k + 8))), b.argument(2, (k + 8, 2)))


@rule("associativity", Pattern("contract", (Pattern("contract"),), when=Is.FINITE), _three_matrices)
def contraction_order(m: Match) -> Iterator[Array]:
    """`(a·b)·c = a·(b·c)`, for any products and sums. A factor that lacks an axis leaves the sum over it."""
    return regrouped(m, lambda _, groupings: groupings)


def regrouped(m: Match, choose: Callable[[Match, list[Grouping]], Iterable[Grouping]]) -> Iterator[Array]:
    """A contraction of a contraction, in those other bracketings that are chosen."""
    inner = inlined(m.read)
    shape, rank = inner[0].shape, m.root.batch_rank
    factors = _folded(inner + [spread(x, range(x.rank), shape) for x in m.others])
    if len(factors) > _MAX_OPERANDS:
        return
    if len(factors) <= 2:
        yield b.contract(factors, len(shape) - rank)
    groupings = []
    for count in range(1, len(factors)):
        for chosen in itertools.combinations(range(len(factors)), count):
            first = [factors[k] for k in chosen]
            rest = [x for k, x in enumerate(factors) if k not in chosen]
            summed = sorted(k for k in used(*first) - used(*rest) if k >= rank)
            if first != inner and (summed or count > 1) and _stays_in_range(rest, rank):
                groupings.append(Grouping(first, rest, summed))
    for first, rest, summed in choose(m, groupings):
        kept = sorted(used(*first) - set(summed))
        part = spread(b.contract([keep(x, kept + summed) for x in first], len(summed)), kept, shape)
        left = [k for k in range(len(shape)) if k not in summed]
        yield b.contract([keep(x, left) for x in (part, *rest)], len(left) - rank)


def _stays_in_range(rest: Sequence[Array], rank: int) -> bool:
    """float16 ends at 65,504, and a scale or a normaliser may be what keeps a sum below that. So none is put off."""
    return rest[0].dtype != "float16" or all(max(used(x), default=-1) >= rank for x in rest)


def _folded(factors: list[Array]) -> list[Array]:
    """The same product, with its constants multiplied together."""
    values = {k: v for k, x in enumerate(factors) if (v := b.value_of(x)) is not None and not isinstance(v, float)}
    rest = [x for k, x in enumerate(factors) if k not in values]
    if len(values) < 2 or not rest:
        return factors
    value = functools.reduce(exact.times, values.values())
    return rest if value == 1 else [*rest, b.constant(value, rest[0].dtype, rest[0].shape)]


@law("associativity")
def regroup_sum(x: Array, y: Array, z: Array) -> Sides:
    left = b.add(b.add(x, y), z)
    # In `1 / ((x + 1) + 1e-8)`, the epsilon must not meet the 1 first.
    conditions = [when(left, Is.FINITE), unless(left, Is.SINGULAR | Is.CANCELLING), unless(b.add(x, y), Is.CANCELLING)]
    return left, b.add(x, b.add(y, z)), *conditions


@rule(
    "associativity",
    Pattern("sum", (Pattern("concat"),)),
    lambda i, j, k, n: b.matmul(b.concat([b.argument(0, (i, j)), b.argument(1, (i, k))], 1), b.argument(2, (j + k, n))),
)
def split_reduction(m: Match) -> Iterator[Array]:
    """`[a b]·c = a·c₁ + b·c₂`: a sum along a concatenation is a sum of sums."""
    k = plain_axis(m.read, -1)
    if k is not None and k >= m.root.batch_rank:
        yield b.add(*(b.contract(operands, m.read.rank - m.root.batch_rank) for operands in pieces(m, k)))


@rule(
    "associativity",
    Pattern("detach", (Pattern("max", (Pattern("concat"),)),)),
    lambda i, j, k, n: b.pointwise(
        "detach", b.reduce("max", b.concat([b.argument(0, (i, j)), b.argument(1, (i, k))], 1), [1])
    ),
    terminates=True,
)
def split_maximum(m: Match) -> Iterator[Array]:
    """`max [a b] = maximum(max a, max b)`, where no gradient follows, as the two sides share one out differently."""
    peak = m.read.wire
    inner = Match(peak, (0,), m.context)
    k = plain_axis(inner.read, -1) if isinstance(inner.read.wire.op, ops.Concat) else None
    if k is not None and k >= peak.batch_rank:
        parts = [apply(peak.op, operands, peak.batch_rank) for operands in pieces(inner, k)]
        yield m.read.over(b.pointwise("detach", b.pointwise("maximum", *parts)))


def _causal_product(i: int, j: int, k: int, n: int) -> Array:
    length = _BLOCK * (3 + n % 2)
    scores = b.matmul(b.argument(0, (length, i)), b.argument(1, (i, length)))
    row, column = positions(scores.shape)
    return b.matmul(b.where(b.holds(scores.shape, row - column - j % 2), scores, 0), b.argument(2, (length, k)))


@rule("associativity", Pattern("sum", (Pattern("where"),)), _causal_product, terminates=True)
def split_triangle(m: Match) -> Iterator[Array]:
    """`Σⱼ [j ≤ i] a[i]·b[j]` is a sum within the block of `i`, plus `a[i]` times a running sum of the blocks before."""
    (mask, x, fill), batch_rank, at = inlined(m.read), m.root.batch_rank, positions(m.read.shape)
    if b.value_of(x) == 0:
        mask, x, fill = b.pointwise("not", mask), fill, x
    n, j = x.shape[-1], x.rank - 1
    if mask.wire is not b.HOLDS or b.value_of(fill) != 0 or j != batch_rank or not isinstance(x.wire.op, ops.Contract):
        return
    i, lag = next(((k, c) for k in range(batch_rank) for c in (0, 1) if mask.index[0] == at[k] - at[j] - c), (None, 0))
    if i is None or x.shape[i] != n or not isinstance(n, int) or n % _BLOCK or n <= 2 * _BLOCK:
        return
    factors = inlined(x)
    while len(inner := [y for y in factors if y.uses(i) and y.uses(j)]) == 1 and inner[0].wire.op == x.wire.op:
        deeper = inlined(inner[0])
        factors = deeper + [spread(y, range(y.rank), deeper[0].shape) for y in factors if y != inner[0]]
    others = [spread(y, range(y.rank), factors[0].shape) for y in m.others]
    if inner or i in used(*others) or not m.context.all_finite(factors + others):
        return

    def blocked(y: Array) -> tuple[Array, list[int]]:
        """Each axis is labelled by its number, and −1 numbers the blocks."""
        axes = sorted(used(y), key=lambda k: k not in (i, j))
        y = keep(y, axes)
        return (y.reshape((n // _BLOCK, _BLOCK, *y.shape[1:])), [-1, *axes]) if {i, j} & {*axes} else (y, axes)

    early, late = ([blocked(y) for y in factors + others if y.uses(j) == side] for side in (True, False))
    if not early or not any(i in labels for _, labels in late):
        return
    kept = [-1, *sorted({k for _, labels in early for k in labels} - {-1, j})]
    states = b.pad(b.einsum(early, kept).narrow(0, 0, n // _BLOCK - 1), 0, 1, 0)
    pairs = [-1, *sorted(used(x))]
    scores = b.einsum([*map(blocked, factors)], pairs)
    row, column = (positions(scores.shape)[pairs.index(k)] for k in (i, j))
    near = [(b.where(b.holds(scores.shape, row - column - lag), scores, 0), pairs), *map(blocked, others)]
    axes = [i, *sorted(used(x, *m.others) - {i, j})]
    total = b.add(*(b.einsum(part, [-1, *axes]) for part in (near, [*late, (along("cumsum", states, 0), kept)])))
    yield spread(total.reshape([x.shape[k] for k in axes]), axes, m.root.shape)


def pieces(m: Match, k: int) -> Iterator[list[Array]]:
    """The root's operands for each part of the concatenation that it reads along axis `k`."""
    start: Ix = 0
    for part in m.read.wire.operands:
        length = part.shape[-1]
        window = m.read.narrow(k, 0, length)
        yield [window.over(part) if x == m.read else x.narrow(k, start, length) for x in m.root.operands]
        start = start + length
