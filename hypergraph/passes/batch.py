"""Running part of a graph for many values at once, along a new first axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hypergraph.broadcast import reapply
from hypergraph.errors import RewriteError
from hypergraph.index import Ix, Symbol, axis, positions, substitute
from hypergraph.wire import Array, Wire, walk


class Unbatchable(RewriteError):
    """An edge that would have to run for each value takes whole arrays."""

    def __init__(self, wire: Wire) -> None:
        super().__init__(f"{wire.op.label} cannot run for many values at once")
        self.wire = wire


def batched(
    arrays: Sequence[Array], count: Ix, given: Mapping[Wire, Array], counter: Symbol | None = None
) -> list[Array]:
    """The arrays with a new first axis of `count` positions.

    `given` has some wires with that axis already. The loop symbol `counter` runs along it too.
    """
    image = dict(given)

    def lifted(x: Array) -> Array:
        shape = (count, *x.shape)
        along, *at = positions(shape)
        values: dict[Symbol, Ix] = {axis(k, n): p for k, (n, p) in enumerate(zip(x.shape, at, strict=True))}
        if counter is not None:
            values[counter] = along
        index = tuple(substitute(part, values) for part in x.index)
        return image[x.wire].reindex(shape, (along, *index)) if x.wire in image else Array(x.wire, index, shape)

    for wire in walk((x.wire for x in arrays), given.__contains__):
        varies = counter in wire.free or any(source in image for source in wire.inputs)
        if varies and wire not in given:
            if not wire.op.broadcasts:
                raise Unbatchable(wire)
            image[wire] = reapply(wire, [lifted(x) for x in wire.operands])
    return [lifted(x) for x in arrays]
