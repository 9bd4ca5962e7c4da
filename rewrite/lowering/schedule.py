"""The order in which wires are computed, and what belongs inside a scan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

from hypergraph import ops
from hypergraph.index import Symbol, symbols_of
from hypergraph.wire import Wire


def own_symbols(loop: ops.Scan) -> frozenset[Symbol]:
    return frozenset([loop.start, *symbols_of(loop.length)])


def ordered(roots: Iterable[Wire], needs: Callable[[Wire], Sequence[Wire]]) -> Iterator[Wire]:
    """Each wire once, after those that it needs."""
    seen: set[Wire] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        wire, ready = stack.pop()
        if ready:
            yield wire
        elif wire not in seen:
            seen.add(wire)
            stack += [(wire, True), *((w, False) for w in reversed(needs(wire)))]


def prerequisites(wire: Wire) -> tuple[Wire, ...]:
    """What has to be there before an edge starts. For a scan, that includes all that is the same at every step."""
    return _before_scan(wire.sibling(0)) if isinstance(wire.op, ops.Scan) else wire.inputs


@lru_cache(1 << 10)
def _before_scan(wire: Wire) -> tuple[Wire, ...]:
    loop = wire.op
    assert isinstance(loop, ops.Scan)
    own = own_symbols(loop)
    reached = ordered(wire.inputs[loop.carries :], lambda w: () if own.isdisjoint(w.free) else prerequisites(w))
    return (*wire.inputs[: loop.carries], *(w for w in reached if own.isdisjoint(w.free)))
