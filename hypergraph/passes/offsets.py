"""Arrays whose entry at `(i, j)` depends only on `j − i`, as a relative position bias does."""

from __future__ import annotations

from hypergraph.broadcast import apply
from hypergraph.index import axis, linear_in, positions
from hypergraph.passes.axes import inlined
from hypergraph.wire import Array

_MOST_EDGES = 200


def on_a_line(x: Array, row: int, column: int) -> Array | None:
    """The same array, read from edges that have one entry for each offset. None unless it depends on that alone."""
    rows = x.shape[row]
    offsets = rows + x.shape[column] - 1
    known: dict[Array, Array | None] = {}

    def line(y: Array) -> Array | None:
        """`y` with the offsets along its `column` axis, and one position along its `row` axis."""
        if y not in known:
            known[y] = derive(y) if len(known) < _MOST_EDGES else None
        return known[y]

    def derive(y: Array) -> Array | None:
        shape = tuple({row: 1, column: offsets}.get(k, n) for k, n in enumerate(y.shape))
        slopes = [[linear_in(part, axis(k, y.shape[k])) for k in (row, column)] for part in y.index]
        if all(down and across and isinstance(down[0], int) and down[0] == -across[0] for down, across in slopes):
            at = positions(shape)
            return y.reindex(shape, (*at[:column], at[column] - (rows - 1), *at[column + 1 :]))
        wire = y.wire
        if not wire.operands or len(wire.shape) > wire.batch_rank or not wire.op.broadcasts:
            return None
        operands = [line(z) for z in inlined(y)]
        return None if None in operands else apply(wire.op, [z for z in operands if z], y.rank)

    found = line(x) if x.uses(row) and x.uses(column) else None
    if found is None:
        return None
    at = list(positions(x.shape))
    at[row], at[column] = 0, at[column] - at[row] + rows - 1
    return found.reindex(x.shape, at)
