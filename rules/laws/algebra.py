"""Ordinary algebra. Each rule is limited to where it adds no cancellation and no overflow in floats."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import positions
from hypergraph.passes.axes import inlined, keep, plain_axis, spread, used
from hypergraph.wire import Array
from rules.declare import Match, Pattern, rule
from rules.equations import equation
from rules.laws.associativity import subtracts


@rule(
    "algebra",
    Pattern("sum", (Pattern("add"),)),
    lambda i, j, k, n: b.matmul(b.argument(0, (i, j)), b.add(b.argument(1, (j, k)), b.argument(2, (j, k)))),
)
def distribute(m: Match) -> Iterator[Array]:
    """`x·(a + b) = x·a + x·b`. Differences of activations stay, as spreading them would cancel digits."""
    terms = inlined(m.read)
    cancels = any(map(subtracts, terms)) and not m.context.is_fixed(m.read.wire)
    if not cancels and m.read.wire not in [x.wire for x in m.others] and m.context.all_finite(terms + m.others):
        yield b.add(*(_summed(m.with_read(x), m.root.degree) for x in terms))


def _summed(factors: list[Array], degree: int) -> Array:
    """A contraction in which an axis that one factor alone has is summed there first."""
    shape = factors[0].shape
    for k, x in enumerate(factors):
        private = sorted(a for a in used(x) - used(*factors[:k], *factors[k + 1 :]) if a >= degree)
        if private and len(factors) > 1:
            kept = [a for a in range(len(shape)) if a not in private]
            first = b.contract([keep(x, kept + private)], len(private))
            return _summed([first if j == k else keep(y, kept) for j, y in enumerate(factors)], degree)
    return b.contract(factors, len(shape) - degree)


@rule(
    "algebra",
    Pattern("product", (Pattern("add"),)),
    lambda i, j, k, n: b.mul(b.add(b.argument(0, (i, j)), b.weight("shift", (j,))), b.weight("scale", (j,))),
)
def scale_shift(m: Match) -> Iterator[Array]:
    """`(x + a)·s = x·s + a·s`, where `a` and `s` are frozen weights."""
    terms, fixed = inlined(m.read), m.context.is_fixed
    frozen = m.context.freeze and all(fixed(x.wire) for x in m.others) and sum(not fixed(x.wire) for x in terms) == 1
    if frozen and m.context.all_finite(terms + m.others):
        yield b.add(*(b.mul(x, *m.others) for x in terms))


def _shared_factor(i: int, j: int, k: int, n: int) -> Array:
    x = b.argument(0, (i, j))
    return b.add(b.matmul(x, b.argument(1, (j, k))), b.matmul(x, b.argument(2, (j, k))))


@rule("algebra", Pattern("add", (Pattern("contract"), Pattern("contract"))), _shared_factor)
def collect(m: Match) -> Iterator[Array]:
    """`x·a + x·b = x·(a + b)`."""
    first, second = (inlined(m.root.operands[k]) for k in m.slots)
    if m.slots[0] < m.slots[1] and len(first) == len(second) == 2 and m.context.all_finite(first + second):
        for (x, a), (y, c) in itertools.product((first, first[::-1]), (second, second[::-1])):
            if x == y:
                yield b.add(b.contract([x, b.add(a, c)], x.rank - m.root.degree), *m.others)


def _gated(i: int, j: int, k: int, n: int) -> Array:
    scores = b.argument(0, (i, j + 2))
    chosen = b.top_positions(scores, 2, 1)
    gates = b.scatter(b.constant(0, "float32", scores.shape), chosen, b.take_along(scores, chosen, 1), 1)
    return b.einsum([(gates, "te"), (b.argument(1, (i, j + 2, k)), "ted")], "td")


@rule("algebra", Pattern("sum", (Pattern("scatter"),)), _gated, terminates=True)
def sparse_axis(m: Match) -> Iterator[Array]:
    """`Σₑ scatter(0, index, g)[e]·y[e] = Σₖ g[k]·y[index[k]]`: only the entries that were written count."""
    wire, e = m.read.wire, plain_axis(m.read, -1)
    base, index, source = wire.operands
    distinct = wire.op == ops.Scatter(add=True) or isinstance(index.wire.op, ops.TopK) or index.shape[-1] == 1
    if e is None or e < m.root.degree or b.value_of(base) != 0 or not distinct:
        return
    shape = (*m.read.shape[:e], index.shape[-1], *m.read.shape[e + 1 :])
    at = (*m.read.index[:-1], positions(shape)[e])
    index, source = index.reindex(shape, at), source.reindex(shape, at)
    others = [
        b.take_along(x, index, e) if x.uses(e) else spread(x.select(e, 0), _but(e, x.rank), shape) for x in m.others
    ]
    yield b.contract([source, *others], len(shape) - m.root.degree)


def _one_hot(i: int, j: int, k: int, n: int) -> Array:
    chosen = b.top_positions(b.argument(0, (i, j + 2)), 2, 1)
    hot = b.cast(b.pointwise("eq", chosen.insert(-1), b.arange(j + 2)), "float32")
    gates = b.einsum([(hot, "tke"), (b.argument(1, (i, 2)), "tk")], "te")
    return b.add(gates, b.einsum([(hot, "tke"), (b.argument(2, (j + 2, j + 2)), "ed")], "tkd").select(1, 0))


@rule("algebra", Pattern("sum", (Pattern("cast"),)), _one_hot, terminates=True)
def one_hot(m: Match) -> Iterator[Array]:
    """`Σₑ [index = e]·y[e] = y[index]`, and `Σₖ [index[k] = e]·g[k] = scatter(0, index, g)[e]`."""
    test, degree, at = m.read, m.root.degree, positions(m.read.shape)
    while isinstance(test.wire.op, ops.Cast):
        (test,) = inlined(test)
    if test.wire.op != ops.Map("eq") or not m.context.all_finite(m.others):
        return
    index, counter = sorted(inlined(test), key=lambda x: x.wire is b.POSITION)
    if counter.wire is not b.POSITION or counter.index[0] not in at or index.wire is b.POSITION:
        return
    e = at.index(counter.index[0])
    count, rest = test.shape[e], _but(e, test.rank)
    if index.uses(e):
        return
    valid = b.pointwise("and", b.pointwise("le", 0, index), b.pointwise("lt", index, count))
    if isinstance(index.wire.op, ops.TopK) and index.wire.operands[0].shape[-1] == count:
        valid = b.constant(1, "bool", index.shape)
    index, factors = (
        b.where(valid, index, 0),
        [b.cast(valid, m.root.dtype)] * (b.value_of(valid) is None or not m.others),
    )
    if e >= degree and any(x.uses(e) for x in m.others):
        picked = [b.gather(x.move(e, -1), [keep(index, rest)]) if x.uses(e) else keep(x, rest) for x in m.others]
        yield b.contract([*picked, *(keep(x, rest) for x in factors)], test.rank - degree - 1)
    elif e < degree == test.rank - 1 and e not in used(*m.others):
        parts = [keep(x, rest) for x in (*m.others, *factors)]
        zeros = b.constant(0, m.root.dtype, (*parts[0].shape[:-1], count))
        yield b.scatter(zeros, keep(index, rest), b.mul(*parts), -1, add=True).move(-1, e)


def _but(k: int, rank: int) -> list[int]:
    return [j for j in range(rank) if j != k]


@rule(
    "algebra",
    Pattern("sum", (Pattern("cast"),)),
    lambda i, j, k, n: b.matmul(b.cast(b.argument(0, (i, j)), "bfloat16"), b.argument(1, (j, k), "bfloat16")),
    terminates=True,
)
def round_late(m: Match) -> Iterator[Array]:
    """`round(x)·y = round(x·y)`: a product may be taken in float32, and rounded to 16 bits afterwards."""
    (wide,) = inlined(m.read)
    if wide.dtype == "float32" and m.root.dtype in ("float16", "bfloat16"):
        operands = [b.cast(x, "float32") for x in m.with_read(wide)]
        yield b.cast(b.contract(operands, wide.rank - m.root.degree), m.root.dtype)


@equation
def product_of_exponentials(x: Array, y: Array) -> tuple[Array, Array]:
    """`exp(x)·exp(y) = exp(x + y)`."""
    return b.mul(b.pointwise("exp", x), b.pointwise("exp", y)), b.pointwise("exp", b.add(x, y))


@equation
def log_of_exponential(x: Array) -> tuple[Array, Array]:
    """`log(exp(x)) = x`."""
    return b.pointwise("log", b.pointwise("exp", x)), x


@equation
def gated_by_sigmoid(x: Array) -> tuple[Array, Array]:
    """`x·sigmoid(x) = silu(x)`."""
    return b.mul(x, b.pointwise("sigmoid", x)), b.pointwise("silu", x)


_EXPONENTIALS, _LOGARITHM, _SIGMOID = (
    e.as_rule() for e in (product_of_exponentials, log_of_exponential, gated_by_sigmoid)
)
