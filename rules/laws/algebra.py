"""Ordinary algebra. Each law is limited to where it adds no cancellation and no overflow in floats."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from hypergraph import build as b
from hypergraph import ops
from hypergraph.build import add, mul
from hypergraph.index import positions
from hypergraph.passes.axes import inlined, keep, plain_axis, spread, used
from hypergraph.wire import Array
from rules.declare import Match, Pattern, rule
from rules.equations import Sides, law, total, unless, when
from rules.properties import Property as Is

exp, log, relu, sigmoid, silu, absolute = (partial(b.pointwise, f) for f in "exp log relu sigmoid silu abs".split())


@law("algebra")
def distribute(x: Array, y: Array, *rest: Array) -> Sides:
    left = total(add(x, y), *rest)
    return left, add(total(x, *rest), total(y, *rest)), when(left, Is.FINITE), unless(add(x, y), Is.CANCELLING)


@law("algebra")
def collect(x: Array, u: Array, v: Array) -> Sides:
    left = add(total(x, u), total(x, v))
    return left, total(x, add(u, v)), when(left, Is.FINITE)


@law("algebra")
def scale_shift(x: Array, shift: Array, scale: Array) -> Sides:
    left, right = mul(add(x, shift), scale), add(mul(x, scale), mul(shift, scale))
    fixed = [when(shift, Is.FIXED), when(scale, Is.FIXED)]
    return left, right, *fixed, when(left, Is.FINITE), unless(left, Is.SINGULAR), unless(add(x, shift), Is.CANCELLING)


@law("algebra")
def product_of_exponentials(x: Array, y: Array) -> Sides:
    return mul(exp(x), exp(y)), exp(add(x, y)), when(x, Is.FINITE), when(y, Is.FINITE)


@law("algebra")
def log_of_exponential(x: Array) -> Sides:
    return log(exp(x)), x, when(x, Is.FINITE)


@law("algebra")
def gated_by_sigmoid(x: Array) -> Sides:
    return mul(x, sigmoid(x)), silu(x), when(x, Is.FINITE)


@law("algebra")
def rectified_twice(x: Array) -> Sides:
    return relu(relu(x)), relu(x)


@law("algebra")
def rectified_positive(x: Array) -> Sides:
    return relu(x), x, when(x, Is.POSITIVE)


@law("algebra")
def absolute_positive(x: Array) -> Sides:
    return absolute(x), x, when(x, Is.POSITIVE)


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
    if e is None or e < m.root.batch_rank or b.value_of(base) != 0 or not distinct:
        return
    shape = (*m.read.shape[:e], index.shape[-1], *m.read.shape[e + 1 :])
    at = (*m.read.index[:-1], positions(shape)[e])
    index, source = index.reindex(shape, at), source.reindex(shape, at)
    others = [
        b.take_along(x, index, e) if x.uses(e) else spread(x.select(e, 0), _but(e, x.rank), shape) for x in m.others
    ]
    yield b.contract([source, *others], len(shape) - m.root.batch_rank)


def _one_hot(i: int, j: int, k: int, n: int) -> Array:
    chosen = b.top_positions(b.argument(0, (i, j + 2)), 2, 1)
    hot = b.cast(b.pointwise("eq", chosen.insert(-1), b.arange(j + 2)), "float32")
    gates = b.einsum([(hot, "tke"), (b.argument(1, (i, 2)), "tk")], "te")
    return b.add(gates, b.einsum([(hot, "tke"), (b.argument(2, (j + 2, j + 2)), "ed")], "tkd").select(1, 0))


@rule("algebra", Pattern("sum", (Pattern("cast"),), when=Is.FINITE), _one_hot, terminates=True)
def one_hot(m: Match) -> Iterator[Array]:
    """`Σₑ [index = e]·y[e] = y[index]`, and `Σₖ [index[k] = e]·g[k] = scatter(0, index, g)[e]`."""
    test, batch_rank, at = m.read, m.root.batch_rank, positions(m.read.shape)
    while isinstance(test.wire.op, ops.Cast):
        (test,) = inlined(test)
    if test.wire.op != ops.Map("eq"):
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
    index = b.where(valid, index, 0)
    factors = [b.cast(valid, m.root.dtype)] if b.value_of(valid) is None or not m.others else []
    if e >= batch_rank and any(x.uses(e) for x in m.others):
        picked = [b.gather(x.move(e, -1), [keep(index, rest)]) if x.uses(e) else keep(x, rest) for x in m.others]
        yield b.contract([*picked, *(keep(x, rest) for x in factors)], test.rank - batch_rank - 1)
    elif e < batch_rank == test.rank - 1 and e not in used(*m.others):
        parts = [keep(x, rest) for x in (*m.others, *factors)]
        zeros = b.constant(0, m.root.dtype, (*parts[0].shape[:-1], count))
        yield b.scatter(zeros, keep(index, rest), b.mul(*parts), -1, add=True).move(-1, e)


def _picked_once(i: int, j: int, k: int, n: int) -> Array:
    is_picked = b.pointwise("eq", b.top_positions(b.argument(0, (i, j + 2)), 1, 1), b.arange(j + 2))
    return b.reduce("sum", b.where(is_picked, b.argument(1, (i, 1)), 0), [1])


@rule("algebra", Pattern("sum", (Pattern("where"),)), _picked_once, terminates=True)
def picked_once(m: Match) -> Iterator[Array]:
    """`Σₑ where(index = e, g, 0) = g`, where the index is in range. The gradient of a gather has such a sum."""
    (test, shown, hidden), e = inlined(m.read), m.root.batch_rank
    if m.others or m.read.rank != e + 1 or test.wire.op != ops.Map("eq") or b.value_of(hidden) != 0 or shown.uses(e):
        return
    index, counter = sorted(inlined(test), key=lambda x: x.wire is b.POSITION)
    if counter.wire is b.POSITION and counter.index[0] == positions(test.shape)[e] and not index.uses(e):
        index = index.select(e, 0)
        valid = b.pointwise("and", b.pointwise("le", 0, index), b.pointwise("lt", index, test.shape[e]))
        yield b.where(valid, shown.select(e, 0), 0)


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
        yield b.cast(b.contract(operands, wide.rank - m.root.batch_rank), m.root.dtype)
