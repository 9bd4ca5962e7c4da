"""What a kernel leaves open, as leaves of a graph: memory that nothing wrote, a race, the choice of an autotuner.

Each is a weight that no model has, so a proof has to hold whatever its value. Its name says what happened.
"""

from __future__ import annotations

from collections.abc import Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import Ix
from hypergraph.wire import Array, Wire

UNDEFINED = "undefined: "
BREACH = "memory: "
"""Starts the assumption that a breach is harmless, so that a proof file repeats it."""
UNWRITTEN = "it uses entries of a torch.empty that nothing wrote"


def undefined(cause: str, shape: Sequence[Ix], dtype: str) -> Array:
    return b.weight(UNDEFINED + cause, shape, dtype)


def cause_of(wire: Wire) -> str | None:
    is_undefined = isinstance(wire.op, ops.Weight) and wire.op.name.startswith(UNDEFINED)
    return wire.op.label.removeprefix(UNDEFINED) if is_undefined else None
