"""Bifunctoriality: edges that run side by side are one edge on arrays laid side by side, and back."""

from __future__ import annotations

from collections.abc import Iterator

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import apply
from hypergraph.index import Ix, positions, product
from hypergraph.passes.axes import axes_of, keep, plain_axis, spread, used
from hypergraph.wire import Array, Wire, walk
from rules.declare import Match, Pattern, rule
from rules.laws.associativity import pieces


def _two_products(i: int, j: int, k: int, n: int) -> Array:
    x = b.argument(0, (i, j))
    return b.concat([b.matmul(x, b.weight("a", (j, k))), b.matmul(x, b.weight("b", (j, n)))], 1)


@rule("bifunctoriality", Pattern("sum", peers=True), _two_products)
def merge_parallel(m: Match) -> Iterator[Array]:
    """`(x·a, x·b) = x·[a b]`: products of one array with several weights are one product."""
    parts = {wire: found for wire, slot in m.peers if (found := _as_product(wire, slot, m)) is not None}
    if m.root not in parts:
        return
    x, _, rows, columns = parts[m.root]
    group = {wire: matrix for wire, (y, matrix, own, _) in parts.items() if y == x and len(own) == len(rows)}
    # A product that is a slice of another, as the halves of a rotary embedding are, would be computed twice.
    covered = {w for y in group.values() if _is_entire(y) for w in _weights(y)}
    group = {wire: y for wire, y in group.items() if _is_entire(y) or not _weights(y) <= covered}
    if len(group) < 2 or m.root not in group:
        return
    joined = b.concat(list(group.values()), 0)
    labels = list(range(x.rank))
    merged = b.einsum([(x, labels), (joined, [-1, *labels[len(rows) :]])], [*labels[: len(rows)], -1])
    start: Ix = sum((matrix.shape[0] for matrix in list(group.values())[: list(group).index(m.root)]), 0)
    part = merged.narrow(-1, start, group[m.root].shape[0]).reshape([m.root.shape[k] for k in rows + columns])
    yield spread(part, rows + columns, m.root.shape)


def _weights(x: Array) -> set[Wire]:
    return {w for w in walk([x.wire]) if isinstance(w.op, ops.Weight)}


def _is_entire(matrix: Array) -> bool:
    return any(product(w.shape) == product(matrix.shape) for w in _weights(matrix))


def _as_product(wire: Wire, slot: int, m: Match) -> tuple[Array, Array, list[int], list[int]] | None:
    """`x[rows, summed]`, `weight[column, summed]`, and the edge's axes for the rows and for the columns."""
    if len(wire.operands) != 2:
        return None
    x, matrix = wire.operands[slot], wire.operands[1 - slot]
    order = axes_of(x.index, x.shape)
    rows, summed = [k for k in order if k < wire.batch_rank], [k for k in order if k >= wire.batch_rank]
    columns = sorted(used(matrix) - set(summed))
    if m.context.is_fixed(x.wire) or not m.context.is_fixed(matrix.wire) or sorted(order + columns) != [*range(x.rank)]:
        return None
    if any(k >= wire.batch_rank for k in columns):
        return None
    flat = keep(matrix, columns + summed).reshape([product(x.shape[k] for k in columns), *(x.shape[k] for k in summed)])
    return keep(x, rows + summed), flat, rows, columns


@rule(
    "bifunctoriality",
    Pattern("add", (Pattern("sum"), Pattern("sum"))),
    lambda i, j, k, n: b.add(
        b.matmul(b.argument(0, (i, j)), b.weight("a", (j, n))), b.matmul(b.argument(1, (i, k)), b.weight("b", (k, n)))
    ),
)
def merge_summed(m: Match) -> Iterator[Array]:
    """`x·a + y·b = [x y]·[a; b]`: a sum of products with weights is one product."""
    if m.others or m.slots[0] > m.slots[1] or any(len(w.operands) != 2 for w in m.root.inputs):
        return
    sides: list[list[Array]] = [[], []]
    for term in m.root.operands:
        targets = term.wire.operands[0].shape[term.wire.batch_rank :]
        pair = sorted(term.wire.operands, key=lambda y: m.context.is_fixed(y.wire))
        if [m.context.is_fixed(y.wire) for y in pair] != [False, True]:
            return
        for side, y in zip(sides, pair, strict=True):
            flat = y.reshape((*term.wire.shape, product(targets)))
            shape = (*term.shape, flat.shape[-1])
            side.append(flat.reindex(shape, (*term.index, positions(shape)[-1])))
    if all(used(side[0]) == used(side[1]) or used(side[0]) ^ used(side[1]) == {m.root.batch_rank} for side in sides):
        yield b.contract([b.concat(side, -1) for side in sides], 1)


@rule(
    "bifunctoriality",
    Pattern("sum", (Pattern("concat"),)),
    lambda i, j, k, n: b.matmul(b.concat([b.argument(0, (i, j)), b.argument(1, (k, j))], 0), b.argument(2, (j, n))),
)
def split_parallel(m: Match) -> Iterator[Array]:
    """`[a; b]·c = [a·c; b·c]`: an edge that is repeated along a concatenation runs on each part."""
    k = plain_axis(m.read, -1)
    if k is not None and k < m.root.batch_rank:
        yield b.concat([apply(m.root.op, operands, m.root.batch_rank) for operands in pieces(m, k)], k)


@rule(
    "bifunctoriality",
    Pattern("pointwise", (Pattern("concat"),)),
    lambda i, j, k, n: b.mul(b.concat([b.argument(0, (i, j)), b.argument(1, (i, k))], 1), b.argument(2, (i, 1))),
    terminates=True,
)
def split_pointwise(m: Match) -> Iterator[Array]:
    """`f([a b]) = [f(a) f(b)]`: a pointwise edge along a concatenation runs on each part."""
    k = plain_axis(m.read, -1)
    if k is not None and m.root.op.label != "copy":
        yield b.concat([apply(m.root.op, operands, m.root.batch_rank) for operands in pieces(m, k)], k)
