"""What belongs inside a scan, and what comes before it."""

from __future__ import annotations

from functools import lru_cache

from hypergraph import ops
from hypergraph.wire import Wire, ordered


def prerequisites(wire: Wire) -> tuple[Wire, ...]:
    """What has to be there before an edge starts. For a scan, that includes all that is the same at every step."""
    return _before_scan(wire.sibling(0)) if isinstance(wire.op, ops.Scan) else wire.inputs


@lru_cache(1 << 10)
def _before_scan(wire: Wire) -> tuple[Wire, ...]:
    loop = wire.op
    assert isinstance(loop, ops.Scan)
    own = loop.symbols
    reached = ordered(wire.inputs[loop.carries :], lambda w: () if own.isdisjoint(w.free) else prerequisites(w))
    return (*wire.inputs[: loop.carries], *(w for w in reached if own.isdisjoint(w.free)))
