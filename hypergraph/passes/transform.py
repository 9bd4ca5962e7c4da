"""Remaking a graph from its leaves up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from hypergraph.broadcast import reapply
from hypergraph.index import Ix, Symbol, axis, positions, substitute
from hypergraph.wire import Array, Wire, walk

Change: TypeAlias = Callable[[Wire, list[Array]], Array | None]
"""Sees a wire with its new operands, and may give an array to take its place."""


def transform(wires: Iterable[Wire], change: Change, given: Mapping[Wire, Array] | None = None) -> dict[Wire, Array]:
    """The image of each of some wires, which come inputs first. Those that are `given` have theirs already."""
    image = dict(given or {})
    for wire in wires:
        if wire not in image:
            operands = [moved(x, image) for x in wire.operands]
            same = tuple(operands) == wire.operands
            image[wire] = change(wire, operands) or (wire.array if same else reapply(wire, operands))
    return image


def moved(x: Array, image: Mapping[Wire, Array]) -> Array:
    """An array, read from the image of its wire if that has one."""
    source = image.get(x.wire)
    unchanged = source is None or (source.wire is x.wire and source.is_whole)
    return x if source is None or unchanged else x.over(source)


def substituted(arrays: Sequence[Array], change: Mapping[Wire, Array]) -> list[Array]:
    """The arrays, with some wires swapped for arrays of their types."""
    image = transform(walk((x.wire for x in arrays), change.__contains__), lambda wire, operands: None, change)
    return [moved(x, image) for x in arrays]


def resized(x: Array, values: Mapping[Symbol, Ix]) -> Array:
    """An array with these values for the sizes and loop symbols in its reindexing. Its wire is left as it is."""
    shape = tuple(substitute(n, values) for n in x.shape)
    axes = {axis(k, n): p for k, (n, p) in enumerate(zip(x.shape, positions(shape), strict=True))}
    everything = {**values, **axes}
    return Array(x.wire, tuple(substitute(part, everything) for part in x.index), shape)
