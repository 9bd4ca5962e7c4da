"""Folds, written out."""

from __future__ import annotations

from hypergraph import build as b
from hypergraph.passes.loop import Loop
from hypergraph.wire import Wire
from rules.laws.folds.common import Rewritten, by_induction
from rules.proof import REACHED, Induction
from rules.stepping import written_out


def unrolled(scan: Wire) -> Rewritten:
    """A fold of a fixed length is its steps, written out."""
    loop = Loop.of(scan)
    claims = written_out(loop)
    wires = tuple(map(b.materialise, claims))
    return by_induction(Induction("folds: unrolling", scan, REACHED, (None,) * loop.op.carries, wires, unroll=True))
