"""Following a graph forwards, from a wire to those that read it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from hypergraph.wire import Wire


def users(
    wires: Iterable[Wire], needs: Callable[[Wire], Sequence[Wire]] = lambda w: w.inputs
) -> dict[Wire, list[Wire]]:
    """For each of the wires and their inputs, those of the wires that read it, once for each operand."""
    found: dict[Wire, list[Wire]] = {}
    for wire in wires:
        found.setdefault(wire, [])
        for source in needs(wire):
            found.setdefault(source, []).append(wire)
    return found


def downstream(
    wires: Iterable[Wire], sources: Iterable[Wire], needs: Callable[[Wire], Sequence[Wire]] = lambda w: w.inputs
) -> set[Wire]:
    """The sources, and those of some wires, given inputs first, that depend on them."""
    found = set(sources)
    for wire in wires:
        if not found.isdisjoint(needs(wire)):
            found.add(wire)
    return found
