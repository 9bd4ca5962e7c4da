"""Yoneda sliding: a reindexing of batch axes passes through an edge, in either direction, unless it is random."""

from __future__ import annotations

from collections.abc import Iterator

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import apply, reapply
from hypergraph.index import Ix, nonnegative, positions
from hypergraph.ops import POINTWISE
from hypergraph.passes.axes import axes_of, inlined, keep, plain_axis, slid, spread, used
from hypergraph.wire import Array, Wire
from rules.declare import Match, Pattern, rule
from rules.properties import Property as Is


@rule(
    "Yoneda sliding",
    Pattern("edge", (Pattern("slides", when=Is.NARROWED, unless=Is.RANDOM | Is.DELICATE),)),
    lambda i, j, k, n: b.pointwise("exp", b.matmul(b.argument(0, (i + 2, j)), b.argument(1, (j, k))).narrow(0, 1, i)),
    terminates=True,
)
def slide_slice(m: Match) -> Iterator[Array]:
    """`f(x)[η] = f(x[η])`, where `η` reindexes only axes along which `f` is repeated."""
    yield Wire(m.root.op, [slid(x) if x == m.read else x for x in m.root.operands], m.root.batch_rank).array


@rule(
    "Yoneda sliding",
    Pattern("map", arity=1),
    lambda i, j, k, n: b.pointwise("tanh", b.argument(0, (i + j + 4,)).reindex((i + 2, j + 2), lambda p, q: [p + q])),
    terminates=True,
)
def slide_window(m: Match) -> Iterator[Array]:
    """`f(x[η]) = f(x)[η]`, for a pointwise `f` that is finite everywhere."""
    x, name = m.root.operands[0], m.root.op.label
    # The entries that the windows skip must not bring an infinity or a NaN into the gradient.
    if name != "copy" and not POINTWISE[name].partial and not isinstance(x.wire.op, ops.Position):
        yield x.over(reapply(m.root, [x.wire.array]))


def _picked_rows(i: int, j: int, k: int, n: int) -> Array:
    rows = b.pointwise("tanh", b.matmul(b.argument(0, (i + 2, j)), b.argument(1, (j, k))))
    return b.take_along(rows, b.top_positions(b.argument(2, (i + 2, 1)), 2, 0), 0)


@rule(
    "Yoneda sliding",
    Pattern("gather", (Pattern("slides", slot=0, unless=Is.RANDOM | Is.DELICATE),)),
    _picked_rows,
    terminates=True,
)
def slide_gather(m: Match) -> Iterator[Array]:
    """`f(x)[index] = f(x[index])`, where the data picks among positions along which `f` is repeated."""
    source, indices, batch_rank = m.root.operands[0], m.root.operands[1:], m.root.batch_rank
    wire = source.wire
    if any(k >= batch_rank for k in axes_of(source.index[wire.batch_rank :], source.shape)):
        return
    batch = axes_of(source.index[: wire.batch_rank], source.shape)
    axes = sorted({k for k in batch if k < batch_rank} | {k for x in indices for k in axes_of(x.index, x.shape)})
    picked = list(range(batch_rank, source.rank))
    operands = []
    for y in inlined(keep(Array(wire, source.index[: wire.batch_rank], source.shape), axes + picked)):
        y = b.to_back(y, range(len(axes), len(axes) + len(picked)))
        lead = y.shape[: y.rank - len(picked)]
        if any(y.uses(k) for k in range(len(lead), y.rank)):
            operands.append(b.gather(y, [spread(keep(x, axes), range(len(axes)), lead) for x in indices]))
        else:
            operands.append(keep(y, range(len(lead))))
    inner = source.index[wire.batch_rank :]
    yield apply(wire.op, operands, len(axes)).reindex(
        m.root.shape, [*(positions(m.root.shape)[k] for k in axes), *inner]
    )


def _repeated_rows(i: int, j: int, k: int, n: int) -> Array:
    choice = b.top_positions(b.argument(0, (i + n, i)), 1, 1)
    return b.matmul(b.take_along(b.argument(1, (i, j)), choice, 0), b.argument(2, (j, k)))


@rule("Yoneda sliding", Pattern("sum", (Pattern("gather"),)), _repeated_rows, terminates=True)
def gather_late(m: Match) -> Iterator[Array]:
    """`f(x[index]) = f(x)[index]`, where the data picks the rows of a product."""
    (source, *indices), batch_rank, rank = inlined(m.read), m.root.batch_rank, m.read.rank
    rows = used(*indices)
    if len(indices) > 1 or not rows or max(rows) >= batch_rank or rows & used(source, *m.others):
        return
    rest = [k for k in range(rank) if k not in rows]
    operands = [keep(source, [rank, *rest]), *(keep(x, rest).insert(0, source.shape[-1]) for x in m.others)]
    every, batch = b.contract(operands, rank - batch_rank), [k for k in rest if k < batch_rank]
    table = spread(every, [batch_rank, *batch], (*m.root.shape, source.shape[-1]))
    yield b.gather(table, [keep(indices[0], range(batch_rank))])


@rule(
    "Yoneda sliding",
    Pattern("edge", (Pattern("concat"),)),
    lambda i, j, k, n: b.pointwise("exp", b.concat([b.argument(0, (i, j)), b.argument(1, (i, k))], 1).narrow(1, j, k)),
    terminates=True,
)
def select_part(m: Match) -> Iterator[Array]:
    """`[a b][η] = b[η′]`, where `η` stays within one part."""
    x = m.read
    position: Ix = x.index[-1]
    for part in x.wire.operands if plain_axis(x, -1) is None else ():
        if nonnegative(position) and nonnegative(part.shape[-1] - 1 - position):
            inside = part.reindex(x.shape, (*x.index[:-1], position))
            yield Wire(m.root.op, m.with_read(inside), m.root.batch_rank).array
        position = position - part.shape[-1]
