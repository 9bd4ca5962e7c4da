"""Symmetry: the order of operands and of axes carries no meaning."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from hypergraph import build as b
from hypergraph.broadcast import reapply
from hypergraph.passes.axes import axes_of
from hypergraph.wire import Array, Wire
from rules.declare import Match, Pattern, rule


def _twice(i: int, j: int, k: int, n: int) -> Array:
    x, y = b.argument(0, (i, j)), b.argument(1, (j, k))
    return b.mul(b.matmul(x, y), b.matmul(y.move(0, 1), x.move(0, 1)).move(0, 1))


@rule("symmetry", Pattern(peers=True), _twice, terminates=True)
def swap(m: Match) -> Iterator[Array]:
    """`a·b = (bᵀ·aᵀ)ᵀ`: edges that differ only in the order of operands or axes are one edge."""
    for peer, _ in m.peers:
        if peer is m.root:
            return
        if peer.op == m.root.op and peer.batch_rank == m.root.batch_rank and set(peer.inputs) == set(m.root.inputs):
            theirs, their_order = _arranged(peer, peer.operands)
            for operands in itertools.permutations(m.root.operands) if _swaps(m.root) else [m.root.operands]:
                ours, our_order = _arranged(m.root, operands)
                if ours == theirs:
                    batch = [their_order[our_order.index(k)] for k in range(peer.batch_rank)]
                    yield peer.array.permute([*batch, *range(peer.batch_rank, len(peer.shape))])
                    return


def _swaps(wire: Wire) -> bool:
    return wire.op.commutes and len(wire.operands) <= 4


def _arranged(wire: Wire, operands: tuple[Array, ...]) -> tuple[list[Array], list[int]]:
    """The operands with their axes in the order of first use, and that order."""
    movable = operands[0].rank if wire.op.reduces else wire.batch_rank
    seen = [*(k for x in operands for k in axes_of(x.index, x.shape)), *range(movable)]
    order = sorted(dict.fromkeys(k for k in seen if k < movable), key=lambda k: k >= wire.batch_rank)
    return [x.permute([*order, *range(movable, x.rank)]) for x in operands], order


@rule(
    "symmetry",
    Pattern("edge", (Pattern("copy"),)),
    lambda i, j, k, n: b.pointwise("exp", b.materialise(b.argument(0, (i, j)).move(0, 1)).array),
    terminates=True,
)
def compose_reindexings(m: Match) -> Iterator[Array]:
    """`f(η(θ(x))) = f((θ∘η)(x))`: an edge reads straight through a copy."""
    if m.root.op.label != "copy":
        yield reapply(m.root, m.with_read(m.read.over(m.read.wire.operands[0])))
