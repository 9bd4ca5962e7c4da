"""Scans that skip steps. A guarded step keeps its carries as they are unless one of its positions is needed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from hypergraph import build as b
from hypergraph import ops
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire


def guarded(op: ops.Scan, needed: Array, carries: Sequence[Array], following: Sequence[Array]) -> list[Array]:
    """The next values of a loop that skips steps. `needed` has a boolean for each position, and is made outside it."""
    wanted = b.reduce("max", needed.narrow(0, op.start.ix, op.length), [0])
    return [b.where(wanted, new, old) for new, old in zip(following, carries, strict=True)]


@lru_cache(256)
def unguarded(scan: Wire) -> tuple[Array, Wire] | None:
    """If a scan skips steps: which positions are needed, and the scan that takes every step."""
    loop = Loop.of(scan)
    choices = [x.wire for x in loop.following if x.is_whole and x.wire.op == ops.Map("where")]
    if loop.outputs or not choices or len(choices) < len(loop.following):
        return None
    wanted = choices[0].inputs[0]
    if wanted.op != ops.Reduce("max") or wanted.shape or wanted.targets != (loop.op.length,):
        return None
    (tile,) = wanted.operands
    if len(tile.wire.shape) != 1 or not loop.op.symbols.isdisjoint(tile.wire.free):
        return None
    needed, following = tile.wire.array, tuple(choice.operands[1] for choice in choices)
    if guarded(loop.op, needed, loop.carries, following) != list(loop.following):
        return None
    return needed, loop._replace(following=following).wire
